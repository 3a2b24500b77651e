"""Checking a new plan's tasks, reading a job's plan in a builder, and planning again for other weights."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tunefarm.compiler.graph.counterparts import counterparts
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.merges import with_merges
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.partition import partition
from tunefarm.compiler.graph.plan import Plan, read_plan
from tunefarm.compiler.graph.scalars import changed_scalars, scalars_of
from tunefarm.compiler.graph.storage import precision_of
from tunefarm.compiler.rounding.policies import POLICIES, SurveyInputs
from tunefarm.core.tuning import Task
from tunefarm.farm.builders.calls import JobModel, Replanned, check_generic
from tunefarm.farm.builders.local import EXPORT_TIMEOUT_S, BuilderCrashed, LocalBuilders
from tunefarm.farm.builders.samples import kept_samples, survey_inputs
from tunefarm.models import load_model


def check_generic_tasks(tasks: Sequence[Task]) -> None:
    """Most are TVM's definitions and not ours, and a job with no board would export them unchecked."""
    origins = {task: origin for task in tasks if (origin := definition_of(task).origin)}
    if not origins:
        return
    with LocalBuilders(1, EXPORT_TIMEOUT_S) as builders:
        for task, origin in origins.items():
            try:
                builders.submit(check_generic, task).result()
            except BuilderCrashed as error:
                raise origin.refusal("the compiler crashed on it, or ran out of time") from error


class PlannedModel:
    """The model that `source` describes, to be run by `tasks`."""

    def __init__(self, source: JobModel, tasks: Sequence[Task]) -> None:
        self._source = source
        self._stored = read_plan(source.plan)
        self._workloads = {task.workload for task in tasks}
        spec = replace(source.spec, weights=source.weights or source.spec.weights)
        self.model = load_model(spec, base=source.folder)
        self.network = Network(self.model.onnx, widen=self._stored.widened)
        self.precision = precision_of(tasks)
        self.kept = self._stored.kept

    def plan(self) -> Plan:
        """With a call for each run of a task."""
        return self._stored.taking(self._workloads)

    def replanned(self) -> Replanned | None:
        """None if the job's own plan serves.

        A retrained file may name its values differently, or differ in a constant that is compiled in. Other weights
        or another preprocessing may take more layers out of float16's range.
        """
        found = POLICIES[self.precision].resurvey(self.model, self.network, self._survey_inputs, self.kept)
        if not (found or self._source.weights):
            return None
        kept = found.kept if found else self.kept
        notes = found.kept_notes if found else ()
        tasks, plan = with_merges(*partition(self.network, self.precision, kept), self._has)
        if all(map(self._has, tasks)):
            return Replanned(tasks, plan.to_json(), notes)
        return self._like_own(kept, notes)

    def _like_own(self, kept: Collection[str], notes: Sequence[str]) -> Replanned | None:
        """Cut as the job's own model was, with the same merges. A scalar that has changed becomes an argument."""
        own = Network(load_model(self._source.spec, base=self._source.folder).onnx, self.network.widened)
        own_scalars = scalars_of(self._stored, own)
        layers, plan = partition(self.network, self.precision, kept, own_scalars | changed_scalars(own, self.network))
        if plan == partition(own, self.precision, self.kept, own_scalars)[1]:
            # At most the rules for cutting have changed since the job was made.
            return None
        pairs = counterparts(with_merges(layers, plan, bool)[1], self.network, self._stored, own)
        inherited = {new: old for new, old in pairs if old in self._workloads and new not in self._workloads}
        tasks, plan = with_merges(layers, plan, lambda task: self._has(task) or task.workload in inherited)
        return Replanned(tasks, plan.to_json(), notes, inherited)

    def _survey_inputs(self) -> SurveyInputs:
        return survey_inputs(self.model, self.network, kept_samples(self._source.folder))

    def _has(self, task: Task) -> bool:
        return task.workload in self._workloads
