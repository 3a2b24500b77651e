"""The schedules of one task on one device. Legality decides which apply; the estimate only orders them."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TypeVar

from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.variants.features import candidate_features, task_features
from tunefarm.compiler.variants.registry import variants_for
from tunefarm.compiler.variants.variant import Choices, Knobs, Traits, Variant
from tunefarm.core.device import Device
from tunefarm.core.tuning import Schedule, Task

T = TypeVar("T")

_PROMISING = 1.6
"""Members estimated within this factor of their variant's best are proposed before any of the others."""
_FEWEST_PROMISING = 8
_STARTERS = 4
"""For the most promising variant; each further one gets one fewer, and none gets less than one."""


def _distance(one: Knobs, other: Knobs) -> float:
    return sum(abs(math.log2((value + 0.5) / (other[name] + 0.5))) for name, value in one.items() if name in other)


def _ever_smaller(ranked: Iterable[tuple[Traits, T]]) -> list[tuple[Traits, T]]:
    found: list[tuple[Traits, T]] = []
    for traits, member in ranked:
        if not found or traits.added_weights < found[-1][0].added_weights:
            found.append((traits, member))
    return found


class _Members:
    """Of one variant, the most promising first."""

    def __init__(self, variant: Variant, choices: Choices) -> None:
        self.variant, self.choices = variant, choices
        members = map(variant.completed, choices.members())
        estimated = sorted(((choices.estimate(knobs), knobs) for knobs in members), key=lambda pair: pair[0].cycles)
        self.ranked = [(traits.cycles, knobs) for traits, knobs in estimated]
        self.ever_smaller = _ever_smaller(estimated)
        self.best_cycles = self.ranked[0][0] if self.ranked else math.inf
        count = max(_FEWEST_PROMISING, sum(cycles <= self.best_cycles * _PROMISING for cycles, _ in self.ranked))
        self._promising = {self._values(knobs): variant.schedule(knobs) for _, knobs in self.ranked[:count]}
        self.schedules = list(self._promising.values())
        self._settings = [sorted(set(values)) for values in zip(*self._promising, strict=True)]

    def _values(self, knobs: Knobs) -> tuple[int, ...]:
        completed = self.variant.completed(knobs)
        return tuple(completed.get(name, -1) for name in self.variant.knobs)

    def nearest(self, knobs: Knobs) -> Schedule:
        completed = self.variant.completed
        wanted = completed(knobs)
        exact = self._promising.get(self._values(knobs))
        return exact or min(self.schedules, key=lambda schedule: _distance(completed(schedule.knobs), wanted))

    def neighbours(self, knobs: Knobs) -> list[Schedule]:
        values, found = self._values(knobs), []
        for place, settings in enumerate(self._settings):
            for setting in settings:
                other = self._promising.get((*values[:place], setting, *values[place + 1 :]))
                if other and setting != values[place]:
                    found.append(other)
        return found

    def varied(self, count: int) -> list[Schedule]:
        """Promising members that differ from one another in at least two knobs, as far as there are any."""
        chosen: list[tuple[int, ...]] = []
        for least in (2, 1):
            for values in self._promising:
                differences = (sum(a != b for a, b in zip(values, other, strict=True)) for other in chosen)
                if len(chosen) < count and all(difference >= least for difference in differences):
                    chosen.append(values)
        return [self._promising[values] for values in chosen]


class TaskSpace:
    """A `Space`, which also knows the sizes of its schedules' weights."""

    def __init__(self, task: Task, device: Device) -> None:
        definition = definition_of(task)
        self._by_name = {
            variant.name: _Members(variant, variant.choices(definition, definition.operator, device))
            for variant in variants_for(definition, device)
        }
        ranked = sorted(self._by_name.values(), key=lambda members: members.best_cycles)
        self._ranked = [members for members in ranked if members.schedules]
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

    def everything(self) -> Iterator[Schedule]:
        listed = [(cycles, members.variant, knobs) for members in self._ranked for cycles, knobs in members.ranked]
        return (variant.schedule(knobs) for _, variant, knobs in sorted(listed, key=lambda entry: entry[0]))

    def applies(self, schedule: Schedule) -> bool:
        members = self._by_name.get(schedule.variant)
        if members is None or schedule.revision != members.variant.revision:
            return False
        knobs = members.variant.completed(schedule.knobs)
        return members.variant.in_range(knobs) and members.choices.is_legal(knobs)

    def adapt(self, schedule: Schedule) -> Schedule | None:
        members = self._by_name.get(schedule.variant)
        return members.nearest(schedule.knobs) if members and members.schedules else None

    def ever_smaller(self) -> list[Schedule]:
        """The default, then the best estimated of those with smaller weights, and so on."""
        listed = [(traits, one.variant.schedule(knobs)) for one in self._ranked for traits, knobs in one.ever_smaller]
        return [schedule for _, schedule in _ever_smaller(sorted(listed, key=lambda pair: pair[0].cycles))]

    def estimate(self, schedule: Schedule) -> Traits:
        members = self._by_name[schedule.variant]
        return members.choices.estimate(members.variant.completed(schedule.knobs))

    def features(self, schedule: Schedule) -> Sequence[float]:
        own = candidate_features(schedule.variant, self.estimate(schedule), self._flops, self._best_cycles)
        return list(map(float, self._task_features + own))


@lru_cache(maxsize=512)
def space_for(task: Task, device: Device) -> TaskSpace:
    return TaskSpace(task, device)
