"""Each task's best and default kernel: as the standings have them while a job runs, and as they were when it ended."""

from collections.abc import Mapping
from dataclasses import asdict

from sqlalchemy import Connection, delete, func, insert, select, update

from tunefarm.core.model_timing import ModelTiming
from tunefarm.core.records import ACTIVE_STATES, Job, JobState, Standing, TaskResult, TrialKind
from tunefarm.store import standings
from tunefarm.store.database import Database
from tunefarm.store.schema import events, jobs, results, tasks, trials

NOTABLE_GAIN = 0.02
"""Smaller gains are about the size of the noise in a timing."""


def _first_recent_id(connection: Connection, job: Job) -> int | None:
    """Where the last quarter of the job's trials begins."""
    done = sum(standings.trials_by_task(connection, job.id).values())
    if done < 4:
        return None
    searched = select(trials.c.id).where(trials.c.job_id == job.id, trials.c.kind == TrialKind.SEARCH)
    return connection.execute(searched.order_by(trials.c.id.desc()).offset(done // 4 - 1).limit(1)).scalar()


def _default_beside(best: Standing | None, default: Standing | None) -> Standing | None:
    is_best = best and default and (best.schedule == default.schedule or (best.code_hash or 0) == default.code_hash)
    return best if is_best else default


def _live(connection: Connection, job: Job, workload: str, recent_id: int | None) -> TaskResult:
    best = next(iter(standings.leaders(connection, job, workload, 1)), None)
    default = _default_beside(best, standings.default(connection, job, workload))
    return TaskResult(best, default, standings.gain_since(connection, job, workload, recent_id) if recent_id else None)


def result_stands(connection: Connection, job: Job) -> bool:
    """Whether the job's kernels are those that its last finished run timed.

    They are again when a later run stops short, unless that run has merged the layers in another way.
    """
    if job.state == JobState.DONE:
        return True
    if job.state in ACTIVE_STATES:
        return False
    timed = select(results.c.workload).where(results.c.job_id == job.id)
    called = select(tasks.c.workload).where(tasks.c.job_id == job.id, tasks.c.weight > 0)
    return set(connection.execute(timed).scalars()) == set(connection.execute(called).scalars())


def _final(connection: Connection, job: Job) -> dict[str, TaskResult]:
    if not result_stands(connection, job):
        return {}

    def as_it_stood(trial_id: int, latency_ms: float) -> Standing:
        row = connection.execute(select(*standings.STANDING_COLUMNS).where(trials.c.id == trial_id)).one()
        return standings.standing_of(row, latency_ms)

    return {
        row.workload: TaskResult(
            as_it_stood(row.best_id, row.best_ms),
            as_it_stood(row.default_id, row.default_ms) if row.default_id else None,
            row.recent_gain,
        )
        for row in connection.execute(select(results).where(results.c.job_id == job.id)).all()
    }


def task_results(connection: Connection, job: Job) -> dict[str, TaskResult]:
    """By workload."""
    final, recent_id = _final(connection, job), _first_recent_id(connection, job)
    workloads = connection.execute(select(tasks.c.workload).where(tasks.c.job_id == job.id)).scalars().all()
    return {workload: final.get(workload) or _live(connection, job, workload, recent_id) for workload in workloads}


def later_news(connection: Connection, job: Job) -> str | None:
    """What has been found since the job last finished, if that is a reason to resume it."""
    calls = dict(connection.execute(select(tasks.c.workload, tasks.c.weight).where(tasks.c.job_id == job.id)).all())
    ended_at = job.heartbeat_at
    if job.state != JobState.DONE:
        endings = (events.c.job_id == job.id, events.c.kind == JobState.DONE)
        ended_at = connection.execute(select(func.max(events.c.at)).where(*endings)).scalar()
    own_ms = best_ms = 0.0
    for workload, result in _final(connection, job).items():
        own = result.best and standings.standing(connection, result.best.trial_id)
        if own is None:
            return "One of its kernels has since given a wrong result. Resume it, to choose another."
        best = next(iter(standings.leaders(connection, job, workload, 1)), own)
        # The job knew of an earlier leader, and passed it over for how it did in the whole model.
        measured_at = connection.execute(select(trials.c.measured_at).where(trials.c.id == best.trial_id)).scalar_one()
        is_news = best.code_hash != own.code_hash and measured_at > (ended_at or 0)
        # Another variant's weights may well be too large.
        is_news &= not job.settings.max_weights or best.schedule.variant == own.schedule.variant
        own_ms += calls[workload] * own.latency_ms
        best_ms += calls[workload] * (best if is_news else own).latency_ms
    if best_ms >= own_ms * (1 - NOTABLE_GAIN):
        return None
    return f"Better kernels have since been found, {1 - best_ms / own_ms:.0%} faster in sum. Resume it, to take them."


def finish(database: Database, job: Job, bests: Mapping[str, Standing], timing: ModelTiming) -> None:
    """Fixes the job's figures, and the kernels that it exports, until it finishes again. `bests` go by workload."""
    details = asdict(timing)
    values = {"model_ms": details.pop("model_ms"), "timing": details, "wrong_output": None}
    with database.writing() as connection:
        connection.execute(update(jobs).where(jobs.c.id == job.id).values(values))
        connection.execute(delete(results).where(results.c.job_id == job.id))
        recent_id = _first_recent_id(connection, job)
        for workload, best in bests.items():
            live = _live(connection, job, workload, recent_id)
            row = {"job_id": job.id, "workload": workload, "best_id": best.trial_id, "best_ms": best.latency_ms}
            if default := _default_beside(best, standings.default(connection, job, workload)):
                row |= {"default_id": default.trial_id, "default_ms": default.latency_ms}
            connection.execute(insert(results).values(**row, recent_gain=live.recent_gain))
