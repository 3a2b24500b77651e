"""A job's model and plan as a builder reads them, and a new plan where other weights or preprocessing need one."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tunefarm.compiler.graph.halves import precision_of
from tunefarm.compiler.graph.merges import with_merges
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.partition import partition
from tunefarm.compiler.graph.plan import Plan, read_plan
from tunefarm.compiler.rounding.survey import Survey, stays_in_range, survey
from tunefarm.core.tuning import Task
from tunefarm.farm.builders.calls import JobModel, Replanned
from tunefarm.farm.builders.samples import kept_samples, survey_inputs
from tunefarm.models import load_model


class PlannedModel:
    """The model that `source` describes, to be run by `tasks`."""

    def __init__(self, source: JobModel, tasks: Sequence[Task]) -> None:
        self._source = source
        self._stored = read_plan(source.plan) if source.plan else None
        self._workloads = {task.workload for task in tasks}
        spec = replace(source.spec, weights=source.weights or source.spec.weights)
        self.model = load_model(spec, base=source.folder)
        self.network = Network(self.model.onnx, widen=bool(self._stored and self._stored.widened))
        self.precision = precision_of(tasks)
        self.kept = self._stored.kept if self._stored else ()

    def plan(self) -> Plan:
        """With a call for each run of a task. A job of database format 1 stored none, and is cut again."""
        return (self._stored or self._cut(self.network, self.kept)[1]).taking(self._workloads)

    def replanned(self) -> Replanned | None:
        """None if the job's own plan serves.

        A retrained file may name its values differently, or differ in a constant that is compiled in. Other weights
        or another preprocessing may take more layers out of float16's range.
        """
        found = self._new_survey()
        if not (found or self._source.weights):
            return None
        tasks, plan = self._cut(self.network, found.kept if found else self.kept)
        is_tuned = all(task.workload in self._workloads for task in tasks)
        if not (found or is_tuned) and self._stored and self._is_cut_like_own(plan):
            return None
        return Replanned(tasks, plan.to_json(), found.kept_notes if found else ())

    def _new_survey(self) -> Survey | None:
        if self.precision != "float16" or not self.model.has_weights:
            return None
        inputs = survey_inputs(self.model, self.network, kept_samples(self._source.folder))
        if stays_in_range(self.network, inputs, self.kept):
            return None
        return survey(self.model, self.network, inputs, self.kept)

    def _cut(self, network: Network, kept: Collection[str]) -> tuple[list[Task], Plan]:
        layers, plan = partition(network, self.precision, kept, first_rules=not self._stored)
        return with_merges(layers, plan, lambda task: task.workload in self._workloads)

    def _is_cut_like_own(self, plan: Plan) -> bool:
        """If so, only the rules for cutting have changed since the job was made, and its stored plan still fits."""
        own = load_model(self._source.spec, base=self._source.folder)
        return plan == self._cut(Network(own.onnx, self.network.widened), self.kept)[1]
