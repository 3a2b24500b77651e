"""Pausing, cancelling and resuming. These only change the store; the job's process follows it."""

from collections.abc import Sequence
from typing import Any

from tunefarm.core.config import check
from tunefarm.core.errors import InputError, JobConflict
from tunefarm.core.records import ACTIVE_STATES, Job, JobState
from tunefarm.core.settings import JobSettings
from tunefarm.core.tuning import Schedule
from tunefarm.farm.tuning.weights import check_bound
from tunefarm.store import history, jobs, standings
from tunefarm.store.database import Database
from tunefarm.store.ownership import owning
from tunefarm.store.results import later_news

_CARRIED_OVER = 4


def pause(database: Database, job: Job) -> None:
    if (
        not jobs.set_state(database, job.id, JobState.PAUSED)
        and (state := jobs.job_state(database, job.id)) != "paused"
    ):
        raise JobConflict(f"Job {job.name} is {state}, so there is nothing to pause.")


def cancel(database: Database, job: Job) -> None:
    unfinished = (*ACTIVE_STATES, JobState.PAUSED, JobState.FAILED, JobState.CANCELLED)
    if not jobs.set_state(database, job.id, JobState.CANCELLED, only_from=unfinished):
        raise JobConflict(f"Job {job.name} is done, so there is nothing to cancel.")


def resume(
    database: Database,
    job: Job,
    changes: dict[str, Any],
    retarget: bool = False,
    foreground: bool = False,
    suggestions: Sequence[tuple[str, Schedule]] = (),
) -> Job:
    """Queues the job, whatever its state. A finished job stays done unless there is something new for it.

    `suggestions` are (workload, schedule) pairs to measure outside the budget.
    """
    if lost := job.lost_file():
        raise InputError(lost)
    with owning(job):
        job = jobs.find_job(database, job.id)
        if changes.get("precision", job.settings.precision) != job.settings.precision:
            raise InputError(
                f"Job {job.name} is in {job.settings.precision}, and its trials hold for no other precision. "
                f"Submit a new job with --precision {changes['precision']}."
            )
        moved = {"key": None, "server_address": None} if changes.keys() & {"key", "server_address"} else {}
        settings = check(JobSettings, {**job.settings.model_dump(), **moved, **changes}, f"Job {job.name}")
        tasks = jobs.job_tasks(database, job.id)
        with database.reading() as connection:
            asked = settings.model_dump() != job.settings.model_dump() or retarget or suggestions
            if job.state == JobState.DONE and not (asked or later_news(connection, job)):
                return job
            done = sum(standings.trials_by_task(connection, job.id).values())
            best = [(task, standings.leaders(connection, job, task.workload, _CARRIED_OVER)) for task in tasks]
            budget = jobs.budget_for(connection, job.id, settings)
        if budget < done:
            raise InputError(
                f"Job {job.name} already has {done} trials, and --trials is the total. Give {done} or more."
            )
        if settings.board and not (settings.key or settings.server_address):
            raise InputError(f"Job {job.name} is for a {settings.board}. Name one with --key or --server-address.")
        if "max_weights" in changes:
            check_bound(tasks, None if retarget else job.device, settings.max_weights)
        carried = [(task.workload, one.schedule) for task, leaders in best for one in leaders] if retarget else []
        history.suggest(database, job.id, [*carried, *suggestions])
        # A job that has measured nothing has at most a profile for its device; a real board describes itself.
        if retarget or not any(leaders for _, leaders in best):
            jobs.set_device(database, job.id, None)
        jobs.reopen(database, job.id, settings, budget)
        if foreground:
            jobs.heartbeat(database, job.id, job.elapsed_s, None)
        jobs.set_state(database, job.id, JobState.QUEUED, only_from=tuple(JobState))
        return jobs.find_job(database, job.id)
