"""A job's whole search: which task gets the next trials, and what it tries."""

import random
from collections.abc import Sequence

from tunefarm.core.tuning import Resources, Space, Task
from tunefarm.search.cost_model import CostModel, Example, rank_correlation
from tunefarm.search.progress import Limits, TaskProgress
from tunefarm.search.proposals import Proposal, Proposer, Tactics

BATCH = 4


class Search:
    def __init__(
        self, spaces: Sequence[tuple[Task, Space]], limits: Limits, seed: int, tactics: Tactics | None = None
    ) -> None:
        self.tasks = {task.workload: TaskProgress(task, space) for task, space in spaces}
        self.model = CostModel(len(spaces), seed)
        self.limits = limits
        self._seed = seed
        self._tactics = tactics or Tactics()

    @property
    def spent(self) -> int:
        return sum(progress.spent for progress in self.tasks.values())

    def propose(self, count: int) -> list[Proposal]:
        """Up to `count`, within the limits."""
        proposals: list[Proposal] = []
        while len(proposals) < count:
            used = sum(progress.spent + progress.pending for progress in self.tasks.values())
            open_tasks = [progress for progress in self.tasks.values() if progress.allowance(self.limits)]
            if used >= self.limits.trials or not open_tasks:
                break
            progress = max(open_tasks, key=TaskProgress.promise_ms)
            size = min(BATCH, count - len(proposals), self.limits.trials - used, progress.allowance(self.limits))
            if self._tactics.cost_model:
                self.model.refit_if_stale()
            # Seeded by position, so that a resumed job does not draw the samples that it drew at its start.
            rng = random.Random(f"{self._seed} {progress.task.workload} {len(progress.seen)}")
            batch = Proposer(progress, self.model, self._tactics, rng).batch(size)
            progress.exhausted = len(batch) < size
            proposals += batch
        return proposals

    def observe(
        self,
        proposal: Proposal,
        latency_ms: float | None,
        failure: str = "",
        spends: bool = True,
        resources: Resources | None = None,
    ) -> None:
        """`spends` is true for what `propose` gave, and false for a measurement outside the budget."""
        task, schedule = proposal.task, proposal.schedule
        progress = self.tasks[task.workload]
        if spends:
            del progress.awaited[schedule.hash]
        progress.seen.add(schedule.hash)
        progress.note(latency_ms, failure, spends)
        progress.remember(schedule, latency_ms)
        if latency_ms:
            progress.rank(schedule, latency_ms)
            if proposal.predicted_ms:
                progress.forecasts.append((proposal.predicted_ms, latency_ms))
        self.model.add(Example(task.workload, proposal.features, latency_ms, resources))

    def withdraw(self, proposal: Proposal) -> None:
        """For a proposal that will not be measured, since its code already has been. It spends nothing."""
        del self.tasks[proposal.task.workload].awaited[proposal.schedule.hash]

    def rank_correlation(self) -> float | None:
        """Every prediction in it was made before the model had seen that trial."""
        return rank_correlation([progress.forecasts for progress in self.tasks.values()])
