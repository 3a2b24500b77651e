"""A job's progress at a glance."""

import math
from dataclasses import asdict
from pathlib import Path

from sqlalchemy import Connection, select

from tunefarm.core.records import Job, JobState, JobStatus, TaskStatus
from tunefarm.store.database import Database
from tunefarm.store.measurements import kept_measurement
from tunefarm.store.ownership import is_owned
from tunefarm.store.results import later_news, task_results
from tunefarm.store.schema import boards, tasks
from tunefarm.store.standings import trials_by_task

_FEWEST_TO_FORECAST, _FEWEST_A_TASK = 100, 16
_ORPHANED = "Its process has ended. `tunefarm resume` or a daemon goes on from the last stored trial."


def _tasks(connection: Connection, job: Job) -> tuple[TaskStatus, ...]:
    counts, results = trials_by_task(connection, job.id), task_results(connection, job)
    columns = tasks.c["name", "workload", "weight", "flops", "stopped"]
    found = []
    for row in connection.execute(select(*columns).where(tasks.c.job_id == job.id).order_by(tasks.c.position)).all():
        if not (row.weight or row.workload in counts):
            continue
        result = results[row.workload]
        found.append(
            TaskStatus(
                **row._asdict(),
                trials=counts.get(row.workload, 0),
                baseline_ms=result.default.latency_ms if result.default else None,
                best_ms=result.best.latency_ms if result.best else None,
                recent_gain=result.recent_gain,
            )
        )
    return tuple(found)


def _model_total(parts: tuple[TaskStatus, ...], values: list[float | None]) -> float | None:
    if not values or None in values:
        return None
    return sum(task.weight * (value or 0) for task, value in zip(parts, values, strict=True))


def _expected_gain(recent_gain: float | None, done: int, tasks: int) -> float | None:
    """Takes each doubling of the trials to gain as much as the one before, going by the last quarter."""
    if recent_gain is None or done < max(_FEWEST_TO_FORECAST, _FEWEST_A_TASK * tasks):
        return None
    return 1 - math.pow(1 - recent_gain, math.log(2) / math.log(4 / 3))


def _remaining_s(database: Database, job: Job, done: int) -> float | None:
    last = kept_measurement(database, job.id, "last_phase") or {"takes_s": 0.0, "began_s": None}
    if last["began_s"] is not None:
        return max(0.0, float(last["began_s"] + last["takes_s"] - job.elapsed_s))
    estimates = [job.elapsed_s / done * (job.trials_budget - done)] if done else []
    if job.settings.time_limit:
        estimates.append(job.settings.time_limit - job.elapsed_s)
    return max(0.0, min(estimates)) + last["takes_s"] if estimates else None


def job_status(database: Database, job: Job) -> JobStatus:
    with database.reading() as connection:
        parts = _tasks(connection, job)
        leased = select(boards.c.name).where(boards.c.job_id == job.id, boards.c.state == "working")
        board_names = tuple(connection.execute(leased.order_by(boards.c.name)).scalars())
        news = later_news(connection, job) if job.state == JobState.DONE else None
    state, reason = job.state, news or job.reason
    if state in (JobState.RUNNING, JobState.WAITING) and not is_owned(job.folder):
        state, reason = JobState.QUEUED, _ORPHANED
    done = sum(task.trials for task in parts)
    latency_ms = _model_total(parts, [task.best_ms for task in parts])
    earlier_ms = _model_total(parts, [task.best_ms and task.best_ms / (1 - (task.recent_gain or 0)) for task in parts])
    recent_gain = 1 - latency_ms / earlier_ms if latency_ms and earlier_ms and done >= 4 else None
    return JobStatus(
        id=job.id,
        name=job.name,
        model=Path(job.model.source).name,
        state=state,
        reason=reason,
        key=job.settings.key,
        device=job.device.label if job.device else None,
        simulated=bool(job.device and job.device.simulated),
        trials_done=done,
        trials_budget=job.trials_budget,
        baseline_ms=_model_total(parts, [task.baseline_ms for task in parts]),
        latency_ms=latency_ms,
        recent_gain=recent_gain,
        expected_gain=_expected_gain(recent_gain, done, len(parts)),
        rank_correlation=job.rank_correlation,
        elapsed_s=job.elapsed_s,
        remaining_s=_remaining_s(database, job, done) if state == JobState.RUNNING else None,
        boards=board_names if state == JobState.RUNNING else (),
        tasks=parts,
        precision=job.settings.precision,
        **(asdict(job.timing) if job.timing else {"model_ms": None}),
    )
