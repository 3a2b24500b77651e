"""Pausing, cancelling and resuming. These only change the store; the job's process follows it."""

from collections.abc import Mapping, Sequence
from typing import Any

from tunefarm.core.errors import InputError, JobConflict
from tunefarm.core.records import ACTIVE_STATES, Job, JobState, JobStatus
from tunefarm.core.settings import JobSettings
from tunefarm.core.tuning import Schedule
from tunefarm.farm.jobs.job_file import changed_settings
from tunefarm.farm.jobs.limits import binding_limit
from tunefarm.farm.tuning.weights import check_bound
from tunefarm.store import history, jobs, standings
from tunefarm.store.database import Database
from tunefarm.store.events import log_event
from tunefarm.store.ownership import owning
from tunefarm.store.receipts import Receipt, note_request
from tunefarm.store.results import later_news
from tunefarm.store.status import job_status

Suggestions = Sequence[tuple[str, Schedule]]

_CARRIED_OVER = 4
_BUDGET_SETTINGS = {"trials", "trials_per_task", "early_stopping", "until_converged", "time_limit"}


def pause(database: Database, job: Job, receipt: Receipt | None = None) -> None:
    with database.writing():
        jobs.set_state(database, job.id, JobState.PAUSED)
        if (state := jobs.job_state(database, job.id)) != JobState.PAUSED:
            raise JobConflict(f"Job {job.name} is {state}, so there is nothing to pause.")
        note_request(database, receipt, job.id)


def cancel(database: Database, job: Job, receipt: Receipt | None = None) -> None:
    unfinished = (*ACTIVE_STATES, JobState.PAUSED, JobState.FAILED, JobState.CANCELLED)
    with database.writing():
        if not jobs.set_state(database, job.id, JobState.CANCELLED, only_from=unfinished):
            raise JobConflict(f"Job {job.name} is done, so there is nothing to cancel.")
        note_request(database, receipt, job.id)


def _check_settings(job: Job, settings: JobSettings, budget: int, done: int) -> None:
    if settings.precision != job.settings.precision:
        raise InputError(
            f"Job {job.name} is in {job.settings.precision}, and its trials hold for no other precision. "
            f"Submit a new job with --precision {settings.precision}."
        )
    if settings.max_loss != job.settings.max_loss:
        raise InputError(f"Job {job.name} has chosen its int8 layers. Submit a new job with this --max-loss.")
    if budget < done:
        trials = f"{done} trial{'s' * (done != 1)}"
        raise InputError(f"Job {job.name} already has {trials}, and --trials is the total. Give {done} or more.")
    if settings.board and not (settings.key or settings.server_address):
        raise InputError(f"Job {job.name} is for a {settings.board}. Name one with --key or --server-address.")


def _check_limits(job: Job, status: JobStatus, settings: JobSettings, budget: int, only_adds: bool) -> str | None:
    """A note if another limit keeps the job from its budget; an error if a resume that `only_adds` can add none."""
    wanted = budget - status.trials_done
    limit = binding_limit(status, job.settings, settings, wanted) if wanted > 0 else None
    if limit is None:
        return None
    if limit.room == 0 and only_adds:
        raise JobConflict(
            f"No trial can be added to job {job.name}, which has reached its {limit.settings}. "
            f"Raise that too, or lift it with {limit.flags}."
        )
    last = status.trials_done + limit.room
    return f"With {limit.settings}, it ends by trial {last} of {budget}. {limit.flags} lifts that."


def _queue(
    database: Database, job: Job, settings: JobSettings, budget: int, retarget: bool, suggestions: Suggestions
) -> None:
    tasks = jobs.job_tasks(database, job.id)
    with database.reading() as connection:
        best = [
            (task.workload, one.schedule)
            for task in tasks
            for one in standings.leaders(connection, job, task.workload, _CARRIED_OVER)
        ]
    history.suggest(database, job.id, [*best, *suggestions] if retarget else suggestions)
    # A job that has measured nothing has at most a profile for its device; a real board describes itself.
    if retarget or not best:
        jobs.leave_device(database, job.id)
    jobs.reopen(database, job.id, settings, budget)
    jobs.set_state(database, job.id, JobState.QUEUED, only_from=tuple(JobState))


def resume(
    database: Database,
    job: Job,
    changes: Mapping[str, Any],
    retarget: bool = False,
    foreground: bool = False,
    suggestions: Suggestions = (),
    receipt: Receipt | None = None,
) -> Job:
    """Queues the job, whatever its state. A finished job stays done unless there is something new for it.

    `suggestions` are (workload, schedule) pairs to measure outside the budget.
    """
    if lost := job.lost_file():
        raise InputError(lost)
    with owning(job):
        job = jobs.find_job(database, job.id)
        settings = changed_settings(job.settings, changes)
        changed = {name for name, value in settings if value != getattr(job.settings, name)}
        status = job_status(database, job)
        with database.reading() as connection:
            has_work = job.state != JobState.DONE or retarget or suggestions or later_news(connection, job)
            budget = jobs.budget_for(connection, job.id, settings)
        if has_work or changed:
            _check_settings(job, settings, budget, status.trials_done)
        if "max_weights" in changes:
            check_bound(jobs.job_tasks(database, job.id), None if retarget else job.device, settings.max_weights)
        only_adds = bool(changed) and changed <= _BUDGET_SETTINGS and not has_work
        adds = any(getattr(settings, name) for name in changes.keys() & {"trials", "trials_per_task"})
        note = _check_limits(job, status, settings, budget, only_adds) if adds else None
        with database.writing():
            if has_work or changed:
                _queue(database, job, settings, budget, retarget, suggestions)
                if foreground:
                    jobs.heartbeat(database, job.id, job.elapsed_s, None)
            if note:
                log_event(database, job.id, "note", note)
            note_request(database, receipt, job.id)
        return jobs.find_job(database, job.id)
