"""Which trial is a task's best: the one rule that status, the search and export all follow.

Verified trials of a workload on a device compete by `standing_ms`. When finalists are timed again in turn, each gets
its new time, and all but the winner are marked `beaten`, so that one lucky first timing cannot win.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, exists, func, insert, select, update

from tunefarm.core.records import Job, Standing, TrialKind
from tunefarm.core.tuning import KernelCode, Schedule
from tunefarm.store.database import Database
from tunefarm.store.schema import retimings, trials
from tunefarm.store.trials import keep_code

_COLUMNS = trials.c["id", "variant", "knobs", "standing_ms", "variant_hash"]


@dataclass(frozen=True)
class Retiming:
    trial_id: int
    samples_ms: Sequence[float]
    latency_ms: float | None
    """None when it failed this time, which takes it out of the standings."""
    code: KernelCode


def rivals(job: Job, workload: str) -> list[ColumnElement[bool]]:
    """The trials that count for a job: those of its device, from any job unless it was told to ignore history."""
    scope = [trials.c.workload == workload, trials.c.device == (job.device and job.device.key)]
    return scope if job.settings.history else [*scope, trials.c.job_id == job.id]


def _standings(connection: Connection, conditions: Sequence[ColumnElement[bool]], limit: int) -> list[Standing]:
    query = select(*_COLUMNS).where(*conditions, trials.c.standing_ms.is_not(None))
    rows = connection.execute(query.order_by(trials.c.beaten, trials.c.standing_ms).limit(limit))
    return [Standing(row.id, Schedule(row.variant, row.knobs), row.standing_ms, row.variant_hash) for row in rows]


def leaders(connection: Connection, job: Job, workload: str, limit: int) -> list[Standing]:
    return _standings(connection, rivals(job, workload), limit)


def _own(job: Job, workload: str) -> list[ColumnElement[bool]]:
    return [*rivals(job, workload), trials.c.job_id == job.id]


def gain_since(connection: Connection, job: Job, workload: str, trial_id: int) -> float | None:
    """The share of the task's latency that the job's budgeted trials from that one on removed.

    It must show both in the standings and among first timings. Alone, the standings would credit a lucky trial for
    beating a leader that was timed again, and first timings would credit one that has since lost its playoff.
    """
    earlier = (trials.c.id < trial_id) | (trials.c.kind != TrialKind.SEARCH) | (trials.c.job_id != job.id)
    before = _standings(connection, [*rivals(job, workload), earlier], 1)
    if not before:
        return None
    fastest = func.min(trials.c.latency_ms)
    first_ms, earlier_ms = connection.execute(
        select(fastest, fastest.filter(earlier)).where(*_own(job, workload))
    ).one()
    standing = leaders(connection, job, workload, 1)[0].latency_ms / before[0].latency_ms
    return max(0.0, 1 - max(standing, first_ms / earlier_ms if earlier_ms else 0.0))


def _own_default(job: Job, workload: str) -> Select[Any]:
    return select(trials.c.id).where(*_own(job, workload), trials.c.kind == TrialKind.DEFAULT)


def baseline(connection: Connection, job: Job, workload: str) -> Standing | None:
    """The job's default schedule, as the latest playoff timed it, whichever job's that was.

    That playoff timed the best too, so the two compare like with like.
    """
    own = next(iter(_standings(connection, [trials.c.id.in_(_own_default(job, workload))], 1)), None)
    if own is None:
        return None
    same = (trials.c.schedule_hash == own.schedule.hash, trials.c.variant_hash == own.variant_hash)
    of_it = exists().where(trials.c.id == retimings.c.trial_id, *rivals(job, workload), *same)
    latest = select(retimings.c.trial_id).where(of_it).order_by(retimings.c.id.desc()).limit(1)
    return next(iter(_standings(connection, [trials.c.id == connection.execute(latest).scalar()], 1)), own)


def default_failure(connection: Connection, job: Job, workload: str) -> str | None:
    query = _own_default(job, workload).add_columns(trials.c.outcome, trials.c.error)
    row = connection.execute(query.where(trials.c.standing_ms.is_(None))).first()
    return f"{row.outcome} ({row.error or 'it failed when it was run again'})" if row else None


def is_settled(connection: Connection, job: Job, workload: str) -> bool:
    """Whether a playoff has left one verified trial unbeaten, and none has come since."""
    unbeaten = [*rivals(job, workload), trials.c.beaten.is_(False)]
    return len(_standings(connection, unbeaten, 2)) < 2


def trials_by_task(connection: Connection, job_id: int) -> dict[str, int]:
    """Budget spent, by workload."""
    query = select(trials.c.workload, func.count()).where(trials.c.job_id == job_id, trials.c.kind == TrialKind.SEARCH)
    return dict(connection.execute(query.group_by(trials.c.workload)).all())


def record_playoff(
    database: Database, job: Job, workload: str, board: str, drift: float, results: Sequence[Retiming]
) -> None:
    best_ms = min((result.latency_ms for result in results if result.latency_ms), default=None)
    with database.writing() as connection:
        if best_ms:
            connection.execute(
                update(trials).where(*rivals(job, workload), trials.c.beaten.is_(False)).values(beaten=True)
            )
        for result in results:
            standing = {"standing_ms": result.latency_ms, "beaten": result.latency_ms != best_ms}
            connection.execute(update(trials).where(trials.c.id == result.trial_id).values(standing))
            timing = {"board": board, "measured_at": time.time(), "samples_ms": list(result.samples_ms), "drift": drift}
            connection.execute(insert(retimings).values(trial_id=result.trial_id, job_id=job.id, **timing))
            keep_code(connection, result.trial_id, result.code)
