"""A job's progress at a glance."""

from pathlib import Path

from sqlalchemy import Connection, select

from tunefarm.core.records import Job, JobState, JobStatus, TaskStatus, TrialKind
from tunefarm.store.database import Database
from tunefarm.store.ownership import is_owned
from tunefarm.store.schema import boards, tasks, trials
from tunefarm.store.standings import baseline, gain_since, leaders, trials_by_task

_ORPHANED = "Its process has ended. `tunefarm resume` or a daemon goes on from the last stored trial."


def _first_recent_id(connection: Connection, job: Job, done: int) -> int | None:
    """Where the last quarter of the job's trials begins."""
    if done < 4:
        return None
    searched = select(trials.c.id).where(trials.c.job_id == job.id, trials.c.kind == TrialKind.SEARCH)
    return connection.execute(searched.order_by(trials.c.id.desc()).offset(done // 4 - 1).limit(1)).scalar()


def _tasks(connection: Connection, job: Job) -> tuple[TaskStatus, ...]:
    counts = trials_by_task(connection, job.id)
    recent_id = _first_recent_id(connection, job, sum(counts.values()))
    columns = tasks.c["name", "workload", "weight", "flops", "stopped"]
    found = []
    for row in connection.execute(select(*columns).where(tasks.c.job_id == job.id).order_by(tasks.c.position)).all():
        default, best = baseline(connection, job, row.workload), leaders(connection, job, row.workload, 1)
        found.append(
            TaskStatus(
                **row._asdict(),
                trials=counts.get(row.workload, 0),
                baseline_ms=default.latency_ms if default else None,
                best_ms=best[0].latency_ms if best else None,
                recent_gain=gain_since(connection, job, row.workload, recent_id) if recent_id else None,
            )
        )
    return tuple(found)


def _model_total(parts: tuple[TaskStatus, ...], values: list[float | None]) -> float | None:
    if not values or None in values:
        return None
    return sum(task.weight * (value or 0) for task, value in zip(parts, values, strict=True))


def _remaining_s(job: Job, done: int) -> float | None:
    estimates = [job.elapsed_s / done * (job.trials_budget - done)] if done else []
    if job.settings.time_limit:
        estimates.append(job.settings.time_limit - job.elapsed_s)
    return max(0.0, min(estimates)) if estimates else None


def job_status(database: Database, job: Job) -> JobStatus:
    with database.reading() as connection:
        parts = _tasks(connection, job)
        leased = select(boards.c.name).where(boards.c.job_id == job.id, boards.c.state == "working")
        board_names = tuple(connection.execute(leased.order_by(boards.c.name)).scalars())
    state, reason = job.state, job.reason
    if state in (JobState.RUNNING, JobState.WAITING) and not is_owned(job.folder):
        state, reason = JobState.QUEUED, _ORPHANED
    done = sum(task.trials for task in parts)
    latency_ms = _model_total(parts, [task.best_ms for task in parts])
    earlier_ms = _model_total(parts, [task.best_ms and task.best_ms / (1 - (task.recent_gain or 0)) for task in parts])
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
        model_ms=job.model_ms,
        recent_gain=1 - latency_ms / earlier_ms if latency_ms and earlier_ms and done >= 4 else None,
        rank_correlation=job.rank_correlation,
        elapsed_s=job.elapsed_s,
        remaining_s=_remaining_s(job, done) if state == JobState.RUNNING else None,
        boards=board_names if state == JobState.RUNNING else (),
        tasks=parts,
    )
