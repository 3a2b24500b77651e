"""The schedules of one task on one device. Legality decides which apply; the estimate only orders them."""

import itertools
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache

from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.variants.features import candidate_features, task_features
from tunefarm.compiler.variants.members import ever_smaller, members_of
from tunefarm.compiler.variants.registry import variants_for
from tunefarm.compiler.variants.variant import Traits
from tunefarm.core.device import Device
from tunefarm.core.tuning import Schedule, Task

_STARTERS = 4
"""For the most promising variant; each further one gets one fewer, and none gets less than one."""


class TaskSpace:
    """A `Space`, which also knows the sizes of its schedules' weights."""

    def __init__(self, task: Task, device: Device) -> None:
        definition = definition_of(task)
        self._by_name = {
            variant.name: members_of(variant, variant.choices(definition, definition.operator, device))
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
        return rng.choices(self._ranked, self._chances)[0].sample(rng)

    def neighbours(self, schedule: Schedule) -> Sequence[Schedule]:
        own = self._by_name[schedule.variant]
        others = [members.nearest(schedule.knobs) for members in self._ranked if members is not own]
        return [*own.neighbours(schedule.knobs), *others]

    def everything(self) -> Iterator[Schedule]:
        listed = [(cycles, members.variant, knobs) for members in self._ranked for cycles, knobs in members.ranked]
        ranked = (variant.schedule(knobs) for _, variant, knobs in sorted(listed, key=lambda entry: entry[0]))
        return itertools.chain(ranked, *(members.unranked() for members in self._ranked))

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
        return [schedule for _, schedule in ever_smaller(sorted(listed, key=lambda pair: pair[0].cycles))]

    def estimate(self, schedule: Schedule) -> Traits:
        members = self._by_name[schedule.variant]
        return members.choices.estimate(members.variant.completed(schedule.knobs))

    def features(self, schedule: Schedule) -> Sequence[float]:
        own = candidate_features(schedule.variant, self.estimate(schedule), self._flops, self._best_cycles)
        return list(map(float, own + self._task_features))


@lru_cache(maxsize=512)
def space_for(task: Task, device: Device) -> TaskSpace:
    return TaskSpace(task, device)
