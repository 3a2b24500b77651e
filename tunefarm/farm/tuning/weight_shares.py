"""Keeping the search to schedules that can be exported, once the bound on the weights rules out the fastest."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from tunefarm.core.records import Standing, TrialKind
from tunefarm.core.tuning import Schedule, Task
from tunefarm.farm.tuning.fitting import Fitting
from tunefarm.farm.tuning.trial import Trials
from tunefarm.farm.tuning.weights import Option, WeightBound, schedule_bytes
from tunefarm.search.progress import LEADERS, TaskProgress
from tunefarm.search.proposals import Proposal
from tunefarm.search.search import Search
from tunefarm.store import standings

_ANOTHER_SIZE = 1.25
"""Padding changes a size by less than this factor, and another algorithm by more."""


class WeightShares:
    """A task's share is its size in the fastest measured plan that fits, and the room that this plan leaves."""

    def __init__(self, trials: Trials, search: Search) -> None:
        self._trials, self._device = trials, trials.device
        self._tasks = {progress.task: progress for progress in search.tasks.values()}
        bound = WeightBound(list(self._tasks), trials.device, trials.job.settings.max_weights)
        self._fitting = Fitting(trials.database, trials.job, bound)
        self._sizes: dict[tuple[str, str], int] = {}
        self._shared = False

    def are_due(self) -> bool:
        """Whether the defaults or the leaders have outgrown the bound, and the search does not know yet."""
        if self._shared:
            return False
        defaults = [self._size(task, one.space.default()) for task, one in self._tasks.items()]
        leaders = [self._size(task, one.leaders[0][1]) for task, one in self._tasks.items() if one.leaders]
        return min(map(self._fitting.bound.spare_bytes, (defaults, leaders))) < 0

    def confine_search(self) -> None:
        """Each size is measured first, outside the budget. Nothing may be on its way to a board."""
        trials, self._shared = self._trials, True
        for task, progress in self._tasks.items():
            for schedule in self._one_of_each_size(progress) if trials.job.trials_budget else ():
                if schedule.hash not in progress.seen:
                    progress.seen.add(schedule.hash)
                    trials.start(Proposal(task, schedule, progress.space.features(schedule)), TrialKind.RECHECK)
        trials.pipeline.drain()
        for task, share_bytes in self._shares(self._firsts()).items():
            progress = self._tasks[task]
            leaders = [(one.latency_ms, one.schedule) for one in self._leaders(task, share_bytes)]
            progress.confine(partial(self._is_within, task, share_bytes), leaders)

    def leaders(self) -> dict[Task, list[Standing]]:
        """The fastest trials within each task's share. Empty where the fastest of all fit."""
        if self._fitting.fits(firsts := self._firsts()):
            return {}
        return {task: self._leaders(task, size) for task, size in self._shares(firsts).items()}

    def _firsts(self) -> dict[Task, Option]:
        with self._trials.database.reading() as connection:
            found = {task: standings.leaders(connection, self._trials.job, task.workload, 1) for task in self._tasks}
        return self._fitting.firsts({task: next(iter(listed), None) for task, listed in found.items()})

    def _shares(self, firsts: dict[Task, Option]) -> dict[Task, int]:
        plan = self._fitting.fastest(firsts)
        spare_bytes = max(0, self._fitting.bound.spare_bytes(one.size_bytes for one in plan.values()))
        return {task: one.size_bytes + spare_bytes for task, one in plan.items()}

    def _leaders(self, task: Task, share_bytes: int) -> list[Standing]:
        within = (one.standing for one in self._fitting.measured(task) if one.size_bytes <= share_bytes)
        return list({one.trial_id: one for one in islice(filter(None, within), LEADERS)}.values())

    def _one_of_each_size(self, progress: TaskProgress) -> Iterator[Schedule]:
        sizes: list[int] = []
        for schedule in progress.space.starters():
            size = self._size(progress.task, schedule)
            if all(max(size, other) > _ANOTHER_SIZE * min(size, other) for other in sizes):
                sizes.append(size)
                yield schedule

    def _is_within(self, task: Task, share_bytes: int, schedule: Schedule) -> bool:
        applies = self._tasks[task].space.applies(schedule)
        return applies and schedule_bytes(task, schedule, self._device) <= share_bytes

    def _size(self, task: Task, schedule: Schedule) -> int:
        if (key := (task.workload, schedule.hash)) not in self._sizes:
            self._sizes[key] = schedule_bytes(task, schedule, self._device)
        return self._sizes[key]
