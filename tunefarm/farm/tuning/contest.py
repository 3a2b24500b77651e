"""Contests inside the whole model, where a kernel finds the caches and the threads as its neighbours left them.

One run of a model times every call, so one pair of models carries a challenger for each task at once.
"""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tunefarm.compiler.graph.plan import Plan
from tunefarm.core.pairs import Verdict, gain_of, sample_of, verdict
from tunefarm.core.tuning import Task
from tunefarm.farm.tuning import timing
from tunefarm.farm.tuning.pairing import Kernels, Sample, WholeModels

_NOISY = 0.1
"""Of a model's time. If the open challengers might still save so much, the board has decided little."""


@dataclass(frozen=True)
class Change:
    """Where a challenger's calls are in its model, and where those that they replace are in the incumbent."""

    old_places: Sequence[int]
    new_places: Sequence[int]


@dataclass(frozen=True)
class Result:
    samples: Sequence[float]
    share: float
    """Of the incumbent model's time, which the replaced calls take."""
    old_ms: Sequence[float]
    new_ms: Sequence[float]
    """For each sample, of all the calls together."""
    board: str

    @property
    def wins(self) -> bool:
        return verdict(self.samples) == Verdict.WINS

    @property
    def gain(self) -> float:
        return gain_of(self.samples).ratio

    @property
    def saved_ms(self) -> float:
        return statistics.median(self.old_ms) * (1 - 1 / self.gain)


def change_of(tasks: Iterable[Task], plan: Plan, incumbent: Iterable[Task], challenger: Iterable[Task]) -> Change:
    """A task of both models replaces itself, and a merge its layers."""
    workloads = {task.workload for task in tasks}
    old, new = (plan.taking({task.workload for task in side}).calls for side in (incumbent, challenger))
    merged = [merge for merge in plan.merges if merge.call.workload in workloads]
    replaced = {plan.calls[place] for merge in merged for place in merge.replaced}
    return Change(
        [place for place, call in enumerate(old) if call.workload in workloads or call in replaced],
        [place for place, call in enumerate(new) if call.workload in workloads],
    )


def result_of(change: Change, samples: Sequence[Sample]) -> Result:
    old_ms = [sample.times_ms[0][:, change.old_places].sum(axis=1) for sample in samples]
    new_ms = [sample.times_ms[1][:, change.new_places].sum(axis=1) for sample in samples]
    old_medians_ms = [float(np.median(turns)) for turns in old_ms]
    model_ms = statistics.median(np.median(sample.times_ms[0].sum(axis=1)) for sample in samples)
    return Result(
        samples=list(map(sample_of, old_ms, new_ms)),
        share=statistics.median(old_medians_ms) / model_ms if model_ms else 0,
        old_ms=old_medians_ms,
        new_ms=[float(np.median(turns)) for turns in new_ms],
        board=samples[-1].board,
    )


def contest(
    models: WholeModels, plan: Plan, incumbent: Kernels, challenger: Kernels, groups: Iterable[Iterable[Task]]
) -> list[Result]:
    """A result for each group of the tasks in which the challenger differs. A group wins or loses as one."""
    changes = [change_of(tasks, plan, incumbent, challenger) for tasks in groups]
    return timed_changes(models, [incumbent, challenger], [plan, plan], changes)


def timed_changes(
    models: WholeModels, sides: Sequence[Kernels], plans: Sequence[Plan], changes: Sequence[Change]
) -> list[Result]:
    """The `sides` are the incumbent and the challenger, each with its plan."""

    def results(samples: Sequence[Sample]) -> list[Result]:
        return [result_of(change, samples) for change in changes]

    def enough(samples: Sequence[Sample], spent_s: float) -> bool:
        return timing.enough_of_contest([(one.share, one.samples) for one in results(samples)], spent_s)

    return results(models.sample(sides, enough, plans, each_call=True))


def noise_note(results: Iterable[Result]) -> str:
    """Empty unless the board was too noisy to decide much."""
    if timing.undecided_share((one.share, one.samples) for one in results) < _NOISY:
        return ""
    return " The board was too noisy to decide the others. Stop its other work, and resume with more trials."
