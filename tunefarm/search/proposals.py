"""Choosing a task's next candidates. Hundreds are drafted from their knobs alone, and only a few are built."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tunefarm.core.tuning import Schedule, Task
from tunefarm.search.cost_model import CostModel
from tunefarm.search.progress import TaskProgress

_DRAFTS = 192
_CLIMBERS = 3
_CLIMBS = 2
_WILD_EVERY = 12


@dataclass(frozen=True)
class Tactics:
    """Everything is on in a job. The benchmarks turn parts off to show what each one adds."""

    cost_model: bool = True
    starters: bool = True
    descent: bool = True
    siblings: bool = True


@dataclass(frozen=True)
class Proposal:
    task: Task
    schedule: Schedule
    features: Sequence[float]
    predicted_ms: float | None = None


class Proposer:
    """Makes one batch for one task."""

    def __init__(self, progress: TaskProgress, model: CostModel, tactics: Tactics, rng: random.Random) -> None:
        self._progress, self._space = progress, progress.space
        self._model = model if model.trained and tactics.cost_model else None
        self._tactics, self._rng = tactics, rng

    def batch(self, count: int, siblings: Sequence[Schedule], finishing: bool) -> list[Proposal]:
        """Fewer than `count` only when the space has run out. Marks what it returns as seen."""
        progress = self._progress
        openers, near, wild = self._openers(siblings), self._near_leaders(), self._samples()
        far, rest = self._drafted(siblings), self._rest()
        chosen: list[Schedule] = []
        for turn in range(progress.spent + progress.pending, progress.spent + progress.pending + count):
            if turn % _WILD_EVERY == _WILD_EVERY - 1 and not finishing:
                # Now and then one that the model had no say in, so that it learns where it is wrong.
                sources = [openers, wild, far, near]
            else:
                sources = [openers, near, far] if finishing or turn % 2 else [openers, far, near]
            schedule = next((one for one in itertools.chain(*sources, rest) if one.hash not in progress.seen), None)
            if schedule is None:
                break
            progress.seen.add(schedule.hash)
            progress.variants.add(schedule.variant)
            chosen.append(schedule)
        features = [self._space.features(schedule) for schedule in chosen]
        predicted = self._model.predict_ms(features, progress.task.flops) if self._model else [None] * len(chosen)
        return [Proposal(progress.task, *parts) for parts in zip(chosen, features, predicted, strict=True)]

    def _fresh(self, schedules: Iterable[Schedule | None]) -> list[Schedule]:
        return list({one.hash: one for one in schedules if one and one.hash not in self._progress.seen}.values())

    def _scored(self, schedules: Iterable[Schedule | None]) -> list[tuple[float, Schedule]]:
        fresh = self._fresh(schedules)
        if self._model:
            scores = self._model.predict_ms([self._space.features(one) for one in fresh], self._progress.task.flops)
        else:
            scores = [self._rng.random() for _ in fresh]
        return sorted(zip(scores, fresh, strict=True), key=lambda entry: entry[0])

    def _openers(self, siblings: Sequence[Schedule]) -> Iterator[Schedule]:
        """Measured whatever the model thinks: the history's hints, and one fair try of each variant."""
        yield from self._progress.hints
        if not self._tactics.starters:
            return
        starters = self._space.starters()
        if not self._model:
            yield from starters
            return
        tried = self._progress.variants
        untried = [one for one in (*starters, *map(self._space.adapt, siblings)) if one and one.variant not in tried]
        for _, schedule in self._scored(untried):
            if schedule.variant not in tried:
                yield schedule

    def _samples(self) -> Iterator[Schedule]:
        return (self._space.sample(self._rng) for _ in range(_DRAFTS))

    def _near_leaders(self) -> Iterator[Schedule]:
        """Descent: the best schedule's neighbours first, and the runners-up's when those are used up."""
        if self._tactics.descent:
            for _, leader in self._progress.leaders:
                yield from (schedule for _, schedule in self._scored(self._space.neighbours(leader)))

    def _drafted(self, siblings: Sequence[Schedule]) -> Iterator[Schedule]:
        starters = self._space.starters() if self._tactics.starters else ()
        pool = self._scored([*self._samples(), *starters, *map(self._space.adapt, siblings)])
        for _ in range(_CLIMBS if self._model else 0):
            known = {schedule.hash for _, schedule in pool}
            around = [one for _, top in pool[:_CLIMBERS] for one in self._space.neighbours(top)]
            pool = sorted(pool + self._scored(one for one in around if one.hash not in known), key=lambda e: e[0])
        # Trees give whole families of schedules one score, and a batch of twins would teach nothing.
        firsts = dict(reversed(pool))
        yield from (firsts[score] for score in sorted(firsts))
        yield from (schedule for _, schedule in pool)

    def _rest(self) -> Iterator[Schedule]:
        """For when sampling finds nothing new."""
        yield from self._space.everything()
