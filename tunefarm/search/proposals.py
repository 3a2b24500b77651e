"""Choosing a task's next candidates. Hundreds are drafted from their knobs alone, and only a few are built."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tunefarm.core.tuning import Schedule, Task
from tunefarm.search.cost_model import CostModel
from tunefarm.search.improvement import Improvement
from tunefarm.search.progress import TaskProgress

_DRAFTS = 192
_CLIMBERS = 3
_CLIMBS = 2
_LEAST_MEASURED = 8
"""Until a task has so many results of its own, only the cost model, which learns from all tasks, has a say."""
_COST_MODEL_EVERY = 4

_Order = Callable[[Sequence[Schedule]], Iterator[Schedule]]


@dataclass(frozen=True)
class Tactics:
    """Everything is on in a job. The benchmarks turn parts off to show what each one adds."""

    cost_model: bool = True
    uncertainty: bool = True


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
        self._scores: dict[str, float] = {}

    def batch(self, count: int) -> list[Proposal]:
        """Fewer than `count` only when the space has run out. Marks what it returns as seen and awaited."""
        progress = self._progress
        timed = [latency_ms for _, latency_ms in progress.measured]
        is_informed = self._tactics.uncertainty and len(timed) >= _LEAST_MEASURED and any(timed)
        hints, rest = iter(progress.hints), self._rest()
        predicted_fastest = self._climbed(self._by_prediction, _CLIMBS if self._model else 0)
        most_promising = self._climbed(self._by_improvement, _CLIMBS) if is_informed else predicted_fastest
        chosen: list[Schedule] = []
        for turn in range(progress.spent + progress.pending, progress.spent + progress.pending + count):
            drafts = predicted_fastest if self._model and turn % _COST_MODEL_EVERY == 0 else most_promising
            offered = itertools.chain(hints, drafts, rest)
            schedule = next(filter(self._is_open, offered), None)
            if schedule is None:
                break
            progress.seen.add(schedule.hash)
            progress.awaited[schedule.hash] = schedule
            chosen.append(schedule)
        features = [self._space.features(schedule) for schedule in chosen]
        predicted = self._model.predict_ms(progress.task.workload, features) if self._model else [None] * len(chosen)
        return [Proposal(progress.task, *parts) for parts in zip(chosen, features, predicted, strict=True)]

    def _is_open(self, schedule: Schedule) -> bool:
        return schedule.hash not in self._progress.seen and self._progress.allows(schedule)

    def _fresh(self, schedules: Iterable[Schedule]) -> list[Schedule]:
        return list(filter(self._is_open, {one.hash: one for one in schedules}.values()))

    def _by_prediction(self, schedules: Sequence[Schedule]) -> Iterator[Schedule]:
        """At random, with no model."""
        new = [one for one in schedules if one.hash not in self._scores]
        if self._model:
            scores = self._model.predict_ms(self._progress.task.workload, [self._space.features(one) for one in new])
        else:
            scores = [self._rng.random() for _ in new]
        self._scores.update(zip((one.hash for one in new), scores, strict=True))
        ranked = sorted(schedules, key=lambda one: self._scores[one.hash])
        # Trees give whole families of schedules one score, and a batch of twins would teach nothing.
        firsts = (next(twins) for _, twins in itertools.groupby(ranked, lambda one: self._scores[one.hash]))
        return itertools.chain(firsts, ranked)

    def _by_improvement(self, schedules: Sequence[Schedule]) -> Iterator[Schedule]:
        return Improvement(self._progress.measured, list(self._progress.awaited.values()), schedules).best_first()

    @cached_property
    def _drafts(self) -> list[Schedule]:
        drafts = [self._space.sample(self._rng) for _ in range(_DRAFTS)]
        if self._tactics.cost_model or self._tactics.uncertainty:
            drafts += [one for _, leader in self._progress.leaders for one in self._space.neighbours(leader)]
        return drafts

    def _climbed(self, order: _Order, climbs: int) -> Iterator[Schedule]:
        """The drafts, and the neighbours of the best of them, and so on."""
        pool = self._fresh(self._drafts)
        for _ in range(climbs):
            tops = itertools.islice(order(pool), _CLIMBERS)
            pool = self._fresh([*pool, *(one for top in tops for one in self._space.neighbours(top))])
        yield from order(pool)

    def _rest(self) -> Iterator[Schedule]:
        """For when sampling finds nothing new."""
        yield from self._space.everything()
