"""The schedules of one task: every variant's members that its estimate does not rule out."""

import math
import random
from collections.abc import Sequence
from functools import lru_cache

from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.spaces.cpu import cpu_variants
from tunefarm.compiler.spaces.features import Knobs, Variant, candidate_features, task_features
from tunefarm.compiler.spaces.gpu import gpu_variants
from tunefarm.core.device import Device
from tunefarm.core.tuning import Schedule, Space, Task

_SLOWEST_KEPT = 1.6
"""A member is kept while its estimate is within this factor of its variant's best."""
_FEWEST_KEPT = 8
_STARTERS = 4
"""For the most promising variant; each further one gets one fewer, and none gets less than one."""


def _distance(one: Knobs, other: Knobs) -> float:
    return sum(abs(math.log2((value + 0.5) / (other[name] + 0.5))) for name, value in one.items() if name in other)


class _Members:
    """Of one variant, the most promising first."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        ranked = sorted(
            ((variant.traits(knobs).cycles, knobs) for knobs in variant.members()), key=lambda pair: pair[0]
        )
        self.best_cycles = ranked[0][0] if ranked else math.inf
        kept = max(_FEWEST_KEPT, sum(cycles <= self.best_cycles * _SLOWEST_KEPT for cycles, _ in ranked))
        self.schedules = [Schedule(variant.name, knobs) for _, knobs in ranked[:kept]]
        self._names = list(ranked[0][1]) if ranked else []
        self._by_values = {tuple(schedule.knobs.values()): schedule for schedule in self.schedules}
        self._choices = [sorted(set(values)) for values in zip(*self._by_values, strict=True)]

    def nearest(self, knobs: Knobs) -> Schedule:
        exact = self._by_values.get(tuple(knobs.get(name, -1) for name in self._names))
        return exact or min(self.schedules, key=lambda schedule: _distance(schedule.knobs, knobs))

    def neighbours(self, knobs: Knobs) -> list[Schedule]:
        values, found = tuple(knobs[name] for name in self._names), []
        for place, choices in enumerate(self._choices):
            for choice in choices:
                other = self._by_values.get((*values[:place], choice, *values[place + 1 :]))
                if other and choice != values[place]:
                    found.append(other)
        return found

    def varied(self, count: int) -> list[Schedule]:
        """Promising members that differ from one another in at least two decisions, as far as there are any."""
        chosen: list[Schedule] = []
        for least in (2, 1):
            for schedule in self.schedules:
                differences = (
                    sum(other.knobs[name] != schedule.knobs[name] for name in self._names) for other in chosen
                )
                if len(chosen) < count and all(difference >= least for difference in differences):
                    chosen.append(schedule)
        return chosen


class _TaskSpace:
    def __init__(self, task: Task, device: Device) -> None:
        definition = definition_of(task)
        variants = gpu_variants(definition, device.gpu) if device.gpu else cpu_variants(definition, device.cpu)
        ranked = sorted(map(_Members, variants), key=lambda members: members.best_cycles)
        self._ranked = [members for members in ranked if members.schedules]
        self._by_name = {members.variant.name: members for members in self._ranked}
        self._best_cycles = ranked[0].best_cycles
        self._chances = [self._best_cycles / members.best_cycles for members in self._ranked]
        self._flops, self._task_features = task.flops, task_features(definition, task.flops, device)

    def default(self) -> Schedule:
        return self._ranked[0].schedules[0]

    def starters(self) -> Sequence[Schedule]:
        each = [members.varied(max(1, _STARTERS - rank)) for rank, members in enumerate(self._ranked)]
        return [listed[turn] for turn in range(_STARTERS) for listed in each if turn < len(listed)]

    def sample(self, rng: random.Random) -> Schedule:
        return rng.choice(rng.choices(self._ranked, self._chances)[0].schedules)

    def neighbours(self, schedule: Schedule) -> Sequence[Schedule]:
        own = self._by_name[schedule.variant]
        others = [members.nearest(schedule.knobs) for members in self._ranked if members is not own]
        return [*own.neighbours(schedule.knobs), *others]

    def adapt(self, schedule: Schedule) -> Schedule | None:
        members = self._by_name.get(schedule.variant)
        return members.nearest(schedule.knobs) if members else None

    def features(self, schedule: Schedule) -> Sequence[float]:
        traits = self._by_name[schedule.variant].variant.traits(schedule.knobs)
        own = candidate_features(schedule.variant, traits, self._flops, self._best_cycles)
        return list(map(float, self._task_features + own))


@lru_cache(maxsize=512)
def space_for(task: Task, device: Device) -> Space:
    return _TaskSpace(task, device)
