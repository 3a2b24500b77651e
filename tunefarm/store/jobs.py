"""Jobs and their tasks."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from sqlalchemy import Connection, Row, delete, func, insert, select, update
from sqlalchemy.dialects import sqlite

from tunefarm.core.device import Device
from tunefarm.core.errors import JobConflict, UnknownJob
from tunefarm.core.model import ModelSpec
from tunefarm.core.model_timing import ModelTiming
from tunefarm.core.records import ACTIVE_STATES, Job, JobState
from tunefarm.core.settings import JobSettings
from tunefarm.core.tuning import Schedule, Task
from tunefarm.store.database import Database
from tunefarm.store.devices import add_device, decode_device
from tunefarm.store.events import log_event, note_once
from tunefarm.store.schema import REMOVED, jobs, plans, results, tasks
from tunefarm.store.standings import trials_by_task


def _with_tuples(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}


def _job(database: Database, row: Row[Any]) -> Job:
    model = _with_tuples(row.model)
    model["input_shapes"] = _with_tuples(model["input_shapes"])
    return Job(
        id=row.id,
        name=row.name,
        state=JobState(row.state),
        reason=row.reason,
        folder=database.folder / row.folder,
        model=ModelSpec(**model),
        settings=JobSettings.model_validate(row.settings),
        trials_budget=row.trials_budget,
        device=decode_device(row.target) if row.target else None,
        created_at=row.created_at,
        heartbeat_at=row.heartbeat_at,
        elapsed_s=row.elapsed_s,
        revisions=row.revisions,
        timing=ModelTiming(row.model_ms, **_with_tuples(row.timing or {})) if row.model_ms else None,
        wrong_output=row.wrong_output,
        rank_correlation=row.rank_correlation,
        crashes=row.crashes,
    )


def name_taken(name: str) -> JobConflict:
    return JobConflict(f"There is already a job named {name}. Choose another --name, or go on with `tunefarm resume`.")


def _put_tasks(connection: Connection, job_id: int, listed: Sequence[Task], first: int = 0) -> None:
    for position, task in enumerate(listed, first):
        stated = {"workload": task.workload, "name": task.name, "flops": task.flops, "definition": task.definition}
        placed = {"position": position, "weight": task.calls}
        statement = sqlite.insert(tasks).values(job_id=job_id, **stated, **placed)
        connection.execute(statement.on_conflict_do_update(tasks.primary_key, set_=placed))


def add_job(
    database: Database,
    name: str,
    folder: str,
    model: ModelSpec,
    settings: JobSettings,
    job_tasks: Sequence[Task],
    state: JobState = JobState.QUEUED,
    device: Device | None = None,
    revisions: Mapping[str, int] | None = None,
) -> Job:
    with database.writing() as connection:
        if connection.execute(select(jobs.c.id).where(jobs.c.name == name)).first():
            raise name_taken(name)
        if device:
            add_device(connection, device)
        values = {
            "name": name,
            "state": state,
            "folder": folder,
            "model": asdict(model),
            "settings": settings.stored(),
            "trials_budget": settings.budget(sum(task.calls > 0 for task in job_tasks)),
            "device": device and device.key,
            "target": device and asdict(device),
            "created_at": time.time(),
            "revisions": dict(revisions or {}),
        }
        job_id = connection.execute(insert(jobs).values(values)).lastrowid
        _put_tasks(connection, job_id, job_tasks)
        log_event(database, job_id, state, "Submitted.")
        return find_job(database, job_id)


def list_jobs(database: Database, states: Collection[JobState] = tuple(JobState)) -> list[Job]:
    with database.reading() as connection:
        rows = connection.execute(select(jobs).where(jobs.c.state.in_(states)).order_by(jobs.c.id))
        return [_job(database, row) for row in rows]


def find_job(database: Database, name_or_id: str | int) -> Job:
    text = str(name_or_id).encode(errors="replace").decode()
    match = jobs.c.id == int(text) if text.isdecimal() and len(text) < 18 else jobs.c.name == text
    with database.reading() as connection:
        if row := connection.execute(select(jobs).where(match, jobs.c.state != REMOVED)).first():
            return _job(database, row)
        listed = select(jobs.c.name).where(jobs.c.state != REMOVED)
        names = connection.execute(listed.order_by(jobs.c.id.desc()).limit(10)).scalars().all()
    known = f"The latest are: {', '.join(names)}." if names else "It holds no jobs; is --results right?"
    raise UnknownJob(f"There is no job {text!r} in {database.folder}. {known}")


def job_state(database: Database, job_id: int) -> JobState:
    with database.reading() as connection:
        return JobState(connection.execute(select(jobs.c.state).where(jobs.c.id == job_id)).scalar_one())


def job_tasks(database: Database, job_id: int, spare: bool = False) -> list[Task]:
    """With `spare`, also those that have no calls: merges that it did not take, and the layers of those it did."""
    query = select(*tasks.c["workload", "name", "weight", "flops", "definition"]).where(tasks.c.job_id == job_id)
    with database.reading() as connection:
        return [Task(*row) for row in connection.execute(query.order_by(tasks.c.position)) if spare or row.weight]


def add_spare_tasks(database: Database, job_id: int, spare: Sequence[Task]) -> None:
    """So that they can have trials."""
    with database.writing() as connection:
        last = connection.execute(select(func.max(tasks.c.position)).where(tasks.c.job_id == job_id)).scalar_one()
        _put_tasks(connection, job_id, [replace(task, calls=0) for task in spare], last + 1)


def set_tasks(database: Database, job_id: int, called: Sequence[Task], plan: str) -> None:
    """The job's other tasks become spare. A budget that is stated for each task follows their number."""
    with database.writing() as connection:
        moved_back = {"weight": 0, "position": tasks.c.position + len(called)}
        connection.execute(update(tasks).where(tasks.c.job_id == job_id).values(moved_back))
        _put_tasks(connection, job_id, called)
        set_plan(database, job_id, plan)
        settings = find_job(database, job_id).settings
        _update(database, job_id, trials_budget=budget_for(connection, job_id, settings))


def budget_for(connection: Connection, job_id: int, settings: JobSettings) -> int:
    """With what it has spent on tasks that are now spare, if the budget is stated for each task."""
    called = connection.execute(select(tasks.c.workload).where(tasks.c.job_id == job_id, tasks.c.weight > 0))
    workloads = set(called.scalars())
    spent = sum(count for workload, count in trials_by_task(connection, job_id).items() if workload not in workloads)
    by_task = settings.trials is None and settings.trials_per_task
    return settings.budget(len(workloads)) + (spent if by_task else 0)


def job_plan(database: Database, job_id: int) -> str | None:
    """Only the compiler reads it. A job of format 1 has none."""
    with database.reading() as connection:
        return connection.execute(select(plans.c.plan).where(plans.c.job_id == job_id)).scalar()


def set_plan(database: Database, job_id: int, plan: str) -> None:
    """It must call the job's tasks as they stand."""
    with database.writing() as connection:
        connection.execute(insert(plans).prefix_with("OR REPLACE").values(job_id=job_id, plan=plan))


def set_state(
    database: Database,
    job_id: int,
    state: JobState,
    reason: str = "",
    only_from: Collection[JobState] = ACTIVE_STATES,
    details: str = "",
) -> bool:
    """False, with nothing changed, when the job is in none of `only_from`: so a user's pause outlasts any race.

    `details` follow the reason in the event.
    """
    with database.writing() as connection:
        row = connection.execute(select(jobs.c.state, jobs.c.reason).where(jobs.c.id == job_id)).one()
        if row.state not in only_from:
            return False
        if (row.state, row.reason) != (state, reason):
            _update(database, job_id, state=state, reason=reason)
            log_event(database, job_id, state, f"{reason}\n{details}".strip() or f"{state.capitalize()}.")
        return True


def _update(database: Database, job_id: int, **values: Any) -> None:
    with database.writing() as connection:
        connection.execute(update(jobs).where(jobs.c.id == job_id).values(values))


def set_device(database: Database, job_id: int, device: Device) -> None:
    with database.writing() as connection:
        add_device(connection, device)
        _update(database, job_id, device=device.key, target=asdict(device))


def reopen(database: Database, job_id: int, settings: JobSettings, trials_budget: int) -> None:
    """Readies a job for more work under these settings. Its result stands, and its state is the caller's to change."""
    with database.writing() as connection:
        _update(database, job_id, settings=settings.model_dump(mode="json"), trials_budget=trials_budget, crashes=0)
        connection.execute(update(tasks).where(tasks.c.job_id == job_id).values(stopped=None))


def leave_device(database: Database, job_id: int) -> None:
    """The job's next board decides its device. Its result, which holds for no other, goes."""
    with database.writing() as connection:
        _update(database, job_id, device=None, target=None, model_ms=None, timing=None)
        connection.execute(delete(results).where(results.c.job_id == job_id))


def heartbeat(database: Database, job_id: int, elapsed_s: float, rank_correlation: float | None) -> None:
    known = {} if rank_correlation is None else {"rank_correlation": rank_correlation}
    _update(database, job_id, heartbeat_at=time.time(), elapsed_s=elapsed_s, **known)


def set_revisions(database: Database, job_id: int, revisions: Mapping[str, int]) -> None:
    _update(database, job_id, revisions=dict(revisions))


def set_defaults(database: Database, job_id: int, defaults: Mapping[str, Schedule]) -> None:
    """By workload: the schedules that the job's results are compared with, whichever job measured them."""
    with database.writing() as connection:
        for workload, schedule in defaults.items():
            this = (tasks.c.job_id == job_id, tasks.c.workload == workload)
            connection.execute(update(tasks).where(*this).values(default_hash=schedule.hash))


def set_wrong_output(database: Database, job_id: int, message: str) -> None:
    _update(database, job_id, wrong_output=message)


def count_crash(database: Database, job_id: int) -> int:
    with database.writing() as connection:
        _update(database, job_id, crashes=jobs.c.crashes + 1)
        return int(connection.execute(select(jobs.c.crashes).where(jobs.c.id == job_id)).scalar_one())


def stop_task(database: Database, job_id: int, task: Task, reason: str) -> None:
    this = (tasks.c.job_id == job_id, tasks.c.workload == task.workload, tasks.c.stopped.is_(None))
    with database.writing() as connection:
        if connection.execute(update(tasks).where(*this).values(stopped=reason)).rowcount:
            # A resume reopens every task, and most then stop for the same reason.
            note_once(database, job_id, f"{task.name}: {reason}", "task_stopped")
