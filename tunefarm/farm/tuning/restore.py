"""Rebuilding a job's search from the store: its own trials, and what other jobs have learnt."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial

from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.variants.registry import revisions
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.records import Job, TrialKind
from tunefarm.core.tuning import Schedule, Space, Task
from tunefarm.farm.tuning.weights import WeightBound, is_within
from tunefarm.search.cost_model import Example
from tunefarm.search.progress import LEADERS, Limits, TaskProgress
from tunefarm.search.search import Search
from tunefarm.store import history, jobs, standings
from tunefarm.store.database import Database

_HINTS = 3
_BORROWED_TASKS = 40
_ROWS_PER_BORROWED_TASK = 48


def adopt_revisions(database: Database, job: Job) -> Job:
    """Moves a job to today's variants. Its leaders whose loops have changed are to be measured again."""
    today, tasks = revisions(), jobs.job_tasks(database, job.id)
    if job.revisions == today:
        return job
    with database.reading() as connection:
        leaders = [(task, standings.leaders(connection, job, task.workload, LEADERS)) for task in tasks]
    schedules = [(task.workload, leader.schedule) for task, listed in leaders for leader in listed]
    history.suggest(database, job.id, [pair for pair in schedules if pair[1].revision != today.get(pair[1].variant)])
    jobs.set_revisions(database, job.id, today)
    return replace(job, revisions=today)


def restore(database: Database, job: Job) -> Search:
    """The search of the tasks that the job runs."""
    assert job.device is not None
    tasks = jobs.job_tasks(database, job.id)
    bound = WeightBound(tasks, job.device, job.settings.max_weights)
    caps = bound.caps(bound.defaults())
    with database.reading() as connection:
        spent = Counter(standings.trials_by_task(connection, job.id))
    on_spare_tasks = spent.total() - sum(spent[task.workload] for task in tasks)
    limits = Limits(job.trials_budget - on_spare_tasks, job.settings.trials_per_task, job.settings.early_stopping)
    search = Search([(task, space_for(task, job.device)) for task in tasks], limits, job.settings.seed)
    for workload, progress in search.tasks.items():
        progress.allows = partial(is_within, progress.task, job.device, caps[progress.task])
        progress.hints = _one_of_each_variant(progress.space)
        _replay(database, job, progress)
        # Trials on a device that the job has since left, or of an older revision, were paid for too.
        progress.spent = spent[workload]
        _teach(database, job, search, progress.task, search.model.rows_per_task)
    if job.settings.history:
        _borrow(database, job, search)
    return search


def _one_of_each_variant(space: Space) -> list[Schedule]:
    """Estimates compare algorithms least well, so each gets a try."""
    return list({one.variant: one for one in reversed(space.starters())}.values())[::-1]


def _replay(database: Database, job: Job, progress: TaskProgress) -> None:
    workload = progress.task.workload
    for past in history.past_trials(database, job, workload):
        own = past.job_id == job.id
        progress.seen.add(past.schedule_hash)
        progress.note(past.latency_ms, f"{past.outcome}: {past.error}", spends=own and past.kind == TrialKind.SEARCH)
        if past.code_hash:
            progress.code_hashes.add(past.code_hash)
        if own and past.latency_ms and past.predicted_ms:
            progress.forecasts.append((past.predicted_ms, past.latency_ms))
    with database.reading() as connection:
        leaders = standings.leaders(connection, job, workload, LEADERS)
    progress.best_ms = leaders[0].latency_ms if leaders else math.inf
    for leader in leaders:
        if progress.allows(leader.schedule):
            progress.rank(leader.schedule, leader.latency_ms)


def _teach(database: Database, job: Job, search: Search, task: Task, rows: int) -> None:
    assert job.device is not None
    space = space_for(task, job.device)
    for schedule, latency_ms, resources in history.lessons(database, job, task.workload, rows):
        if space.applies(schedule):
            search.model.add(Example(task.workload, space.features(schedule), latency_ms, resources))
            if progress := search.tasks.get(task.workload):
                progress.remember(schedule, latency_ms)


def _borrow(database: Database, job: Job, search: Search) -> None:
    """Winners of other devices, revisions and layers become hints; this device's other layers also train the model."""
    champions = [
        one for one in history.champions(database, job) if definition_of(one.task).precision == job.settings.precision
    ]
    for workload, progress in search.tasks.items():
        if progress.spent or len(progress.seen) > 1:
            continue
        size = progress.task.flops + 1
        ranked = sorted(
            champions, key=lambda one: (one.task.workload != workload, abs(math.log((one.task.flops + 1) / size)))
        )
        adapted = (progress.space.adapt(one.schedule) for one in ranked[: 8 * _HINTS])
        progress.hints[:0] = list({one.hash: one for one in adapted if one}.values())[:_HINTS]
    others = {one.task.workload: one.task for one in champions if one.same_device}
    for task in [task for task in others.values() if task.workload not in search.tasks][:_BORROWED_TASKS]:
        _teach(database, job, search, task, _ROWS_PER_BORROWED_TASK)
