"""Checking a new plan's tasks, reading a job's plan in a builder, and planning again for other weights."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from tunefarm.compiler.graph.counterparts import counterparts
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.merges import with_merges
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.partition import partition
from tunefarm.compiler.graph.plan import Plan, read_plan
from tunefarm.compiler.graph.scalars import changed_scalars, scalars_of
from tunefarm.compiler.graph.storage import precision_of
from tunefarm.compiler.rounding.policies import POLICIES
from tunefarm.core.model import Model, ModelSpec
from tunefarm.core.tuning import Task
from tunefarm.farm.builders.calls import JobModel, Replanned, check_generic
from tunefarm.farm.builders.int8_models import int8_model
from tunefarm.farm.builders.local import EXPORT_TIMEOUT_S, BuilderCrashed, LocalBuilders
from tunefarm.farm.builders.samples import survey_inputs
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


def _operators(network: Network) -> list[str]:
    return [node.op for node in network.nodes]


class PlannedModel:
    """The model that `source` describes, to be run by `tasks`."""

    def __init__(self, source: JobModel, tasks: Sequence[Task]) -> None:
        self._source = source
        self._stored = read_plan(source.plan)
        self._workloads = {task.workload for task in tasks}
        spec = replace(source.spec, weights=source.weights or source.spec.weights)
        anew = source.recalibration
        self.precision = precision_of(tasks)
        self.kept = tuple(sorted(anew.kept)) if anew else self._stored.kept
        self.model = self._loaded(spec, self.kept, anew.calibration if anew else None)
        self.network = Network(self.model.onnx, widen=self._stored.widened)

    def _loaded(self, spec: ModelSpec, kept: Collection[str], calibration: bytes | None = None) -> Model:
        model = load_model(spec, base=self._source.folder)
        return int8_model(model, self._source.folder, kept, calibration) if self.precision == "int8" else model

    def plan(self) -> Plan:
        """With a call for each run of a task."""
        return self._stored.taking(self._workloads)

    def replanned(self) -> Replanned | None:
        """None if the job's own plan serves.

        A retrained file may name its values differently, or differ in a constant that is compiled in. Other weights
        or another preprocessing may keep more layers in float32.
        """
        inputs = partial(survey_inputs, self.model, self.network, self._source.folder)
        found = POLICIES[self.precision].resurvey(self.model, self.network, inputs, self.kept)
        if not (found or self._source.weights or self._source.recalibration):
            return None
        kept = found.kept if found else self.kept
        notes = found.kept_notes if found else ()
        tasks, plan = with_merges(*partition(self.network, self.precision, kept), self._has)
        if all(map(self._has, tasks)):
            return Replanned(tasks, plan.to_json(), notes)
        own = Network(self._loaded(self._source.spec, self._stored.kept).onnx, self.network.widened)
        if self.precision == "int8" and _operators(own) != _operators(self.network):
            # The two are compared node by node, and a quantised graph's nodes depend on what is kept.
            return Replanned(tasks, plan.to_json(), notes)
        return self._like_own(own, kept, notes)

    def _like_own(self, own: Network, kept: Collection[str], notes: Sequence[str]) -> Replanned | None:
        """Cut as the job's own model was, with the same merges. A scalar that has changed becomes an argument."""
        own_scalars = scalars_of(self._stored, own)
        layers, plan = partition(self.network, self.precision, kept, own_scalars | changed_scalars(own, self.network))
        if plan == partition(own, self.precision, self._stored.kept, own_scalars)[1]:
            # At most the rules for cutting have changed since the job was made.
            return None
        pairs = counterparts(with_merges(layers, plan, bool)[1], self.network, self._stored, own)
        inherited = {new: old for new, old in pairs if old in self._workloads and new not in self._workloads}
        tasks, plan = with_merges(layers, plan, lambda task: self._has(task) or task.workload in inherited)
        return Replanned(tasks, plan.to_json(), notes, inherited)

    def _has(self, task: Task) -> bool:
        return task.workload in self._workloads
