"""Rebuilding a job's search from the store: its own trials, and what other jobs have learnt."""

import math
from collections import Counter
from dataclasses import dataclass, field

from tunefarm.compiler.spaces import FEATURE_VERSION, space_for
from tunefarm.core.records import Job, TrialKind
from tunefarm.search.cost_model import Example
from tunefarm.search.progress import LEADERS, Limits, TaskProgress
from tunefarm.search.proposals import Tactics
from tunefarm.search.search import Search
from tunefarm.store import history, standings
from tunefarm.store.database import Database
from tunefarm.store.jobs import job_tasks

_HINTS = 3
_BORROWED_TASKS = 40
_ROWS_PER_BORROWED_TASK = 48


@dataclass
class Restored:
    search: Search
    baselines_ms: dict[str, float | None] = field(default_factory=dict)
    """For each task whose default schedule this job has measured; None where it failed."""
    code_hashes: set[str] = field(default_factory=set)


def restore(database: Database, job: Job, tactics: Tactics | None = None) -> Restored:
    assert job.device is not None
    spaces = [(task, space_for(task, job.device)) for task in job_tasks(database, job.id)]
    limits = Limits(job.trials_budget, job.settings.trials_per_task, job.settings.early_stopping)
    restored = Restored(Search(spaces, limits, job.settings.seed, tactics))
    search = restored.search
    with database.reading() as connection:
        spent = Counter(standings.trials_by_task(connection, job.id))
    for workload, progress in search.tasks.items():
        _replay(database, job, progress, restored)
        # Trials on a device that the job has since left were paid for too.
        progress.spent = spent[workload]
        for lesson in history.lessons(database, job, workload, FEATURE_VERSION, search.model.rows_per_task):
            search.model.add(Example(*lesson))
    if job.settings.history:
        _borrow(database, job, search)
    return restored


def _replay(database: Database, job: Job, progress: TaskProgress, restored: Restored) -> None:
    workload = progress.task.workload
    for step in history.past_trials(database, job, workload):
        own = step.job_id == job.id
        progress.seen.add(step.schedule_hash)
        progress.variants.add(step.variant)
        progress.note(step.latency_ms, f"{step.outcome}: {step.error}", spends=own and step.kind == TrialKind.SEARCH)
        if step.code_hash:
            restored.code_hashes.add(step.code_hash)
        if own and step.kind == TrialKind.DEFAULT:
            restored.baselines_ms[workload] = step.latency_ms
        if own and step.latency_ms and step.predicted_ms:
            progress.forecasts.append((step.predicted_ms, step.latency_ms))
    with database.reading() as connection:
        leaders = standings.leaders(connection, job, workload, LEADERS)
    if leaders:
        progress.best_ms = leaders[0].latency_ms
    for standing in leaders:
        if progress.space.adapt(standing.schedule) == standing.schedule:
            progress.rank(standing.schedule, standing.latency_ms)


def _borrow(database: Database, job: Job, search: Search) -> None:
    """Other devices' winners and similar layers' become hints; this device's other layers also train the model."""
    champions = history.champions(database, job)
    for workload, progress in search.tasks.items():
        if progress.spent or len(progress.seen) > 1:
            continue
        size = progress.task.flops + 1
        ranked = sorted(champions, key=lambda one: (one.workload != workload, abs(math.log((one.flops + 1) / size))))
        adapted = (progress.space.adapt(one.schedule) for one in ranked[: 8 * _HINTS])
        progress.hints = list({one.hash: one for one in adapted if one}.values())[:_HINTS]
    foreign = dict.fromkeys(one.workload for one in champions if one.same_device and one.workload not in search.tasks)
    for workload in list(foreign)[:_BORROWED_TASKS]:
        for lesson in history.lessons(database, job, workload, FEATURE_VERSION, _ROWS_PER_BORROWED_TASK):
            search.model.add(Example(*lesson))
