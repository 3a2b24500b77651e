"""Which trial is a task's best: the one rule that status, the search and export all follow.

Verified trials of a workload on a device compete by `standing_ms`, which comes from a ratio to the incumbent beside
which each was timed. One that was not clearly faster than that, or that lost inside the model, is marked `beaten`, and
ranks after all that are not. `retimings` has the trials that have been timed again, which is done inside the model.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, case, exists, func, insert, select, update

from tunefarm.core.records import Job, Standing, TrialKind
from tunefarm.core.tuning import Schedule
from tunefarm.store.database import Database
from tunefarm.store.schema import retimings, tasks, trials

STANDING_COLUMNS = trials.c["id", "variant", "knobs", "revision", "code_hash"]
_RETIMED = exists().where(retimings.c.trial_id == trials.c.id)


def standing_of(row: Row[*tuple[Any, ...]], latency_ms: float) -> Standing:
    return Standing(row.id, Schedule(row.variant, row.knobs, row.revision), latency_ms, row.code_hash)


def is_current(job: Job) -> ColumnElement[bool]:
    """Whether a trial is of the job's device, and of the revision that the job knows its variant by."""
    raised = tuple((name, revision) for name, revision in job.revisions.items() if revision > 1)
    return _is_of(job.device.key if job.device else "", raised)


@lru_cache
def _is_of(device_key: str, raised: tuple[tuple[str, int], ...]) -> ColumnElement[bool]:
    """Kept, since building the clause takes longer than most of the queries that hold it."""
    revision = case(dict(raised), value=trials.c.variant, else_=1) if raised else 1
    return (trials.c.device == device_key) & (trials.c.revision == revision)


def rivals(job: Job, workload: str) -> list[ColumnElement[bool]]:
    """The trials that count for a job: the current ones, from any job unless it was told to ignore history."""
    scope = [trials.c.workload == workload, is_current(job)]
    return scope if job.settings.history else [*scope, trials.c.job_id == job.id]


def _standings(
    connection: Connection, conditions: Sequence[ColumnElement[bool]], limit: int | None, *order: ColumnElement[Any]
) -> list[Standing]:
    query = select(*STANDING_COLUMNS, trials.c.standing_ms).where(*conditions, trials.c.standing_ms.is_not(None))
    rows = connection.execute(query.order_by(*order, trials.c.beaten, trials.c.standing_ms).limit(limit))
    return [standing_of(row, row.standing_ms) for row in rows]


def leaders(connection: Connection, job: Job, workload: str, limit: int) -> list[Standing]:
    return _standings(connection, rivals(job, workload), limit)


def unbeaten(connection: Connection, job: Job, workload: str) -> list[Standing]:
    return _standings(connection, [*rivals(job, workload), trials.c.beaten.is_(False)], None)


def model_winners(connection: Connection, job: Job, workload: str) -> list[Standing]:
    """Those that have won a contest. There are several if jobs had other bounds, or ignored the history."""
    return _standings(connection, [*rivals(job, workload), trials.c.beaten.is_(False), _RETIMED], None)


def untested_in_model(connection: Connection, job: Job, workload: str, slowest_ms: float) -> list[Standing]:
    """The fastest first, beaten or not."""
    conditions = [*rivals(job, workload), ~_RETIMED, trials.c.standing_ms <= slowest_ms]
    return _standings(connection, conditions, None, trials.c.standing_ms)


def standing(connection: Connection, trial_id: int) -> Standing | None:
    """None once the trial has been found wrong."""
    return next(iter(_standings(connection, [trials.c.id == trial_id], 1)), None)


def gain_since(connection: Connection, job: Job, workload: str, trial_id: int) -> float | None:
    """The share of the task's latency that the job's budgeted trials from that one on removed."""
    earlier = (trials.c.id < trial_id) | (trials.c.kind != TrialKind.SEARCH) | (trials.c.job_id != job.id)
    before = _standings(connection, [*rivals(job, workload), earlier], 1)
    if not before:
        return None
    return max(0.0, 1 - leaders(connection, job, workload, 1)[0].latency_ms / before[0].latency_ms)


def _of_default(job: Job, workload: str) -> list[ColumnElement[bool]]:
    default_hash = select(tasks.c.default_hash).where(tasks.c.job_id == job.id, tasks.c.workload == workload)
    return [*rivals(job, workload), trials.c.schedule_hash == default_hash.scalar_subquery()]


def default(connection: Connection, job: Job, workload: str) -> Standing | None:
    """The default schedule's trial, of whichever job."""
    return next(iter(_standings(connection, _of_default(job, workload), 1, trials.c.standing_ms)), None)


def default_failure(connection: Connection, job: Job, workload: str) -> str | None:
    failed = (trials.c.job_id == job.id, trials.c.standing_ms.is_(None), ~trials.c.retriable)
    row = connection.execute(select(*trials.c["outcome", "error"]).where(*_of_default(job, workload), *failed)).first()
    return f"{row.outcome} ({row.error or 'it was wrong when it was run again'})" if row else None


def trials_by_task(connection: Connection, job_id: int) -> dict[str, int]:
    """Budget spent, by workload."""
    query = select(trials.c.workload, func.count()).where(trials.c.job_id == job_id, trials.c.kind == TrialKind.SEARCH)
    return dict(connection.execute(query.group_by(trials.c.workload)).all())


def strike(database: Database, trial_id: int) -> None:
    """For a trial that has given a wrong result after all."""
    with database.writing() as connection:
        connection.execute(update(trials).where(trials.c.id == trial_id).values(standing_ms=None, beaten=True))


def record_contest(
    database: Database,
    job: Job,
    winner: Standing,
    losers: Collection[int],
    samples_ms: Mapping[int, Sequence[float]],
    board: str,
) -> None:
    """`samples_ms` has each trial that ran inside the model, by its id."""
    crowned = {"standing_ms": winner.latency_ms, "beaten": False}
    with database.writing() as connection:
        connection.execute(update(trials).where(trials.c.id.in_(losers)).values(beaten=True))
        still_right = (trials.c.id == winner.trial_id, trials.c.standing_ms.is_not(None))
        connection.execute(update(trials).where(*still_right).values(crowned))
        for trial_id, samples in samples_ms.items():
            timing = {"board": board, "measured_at": time.time(), "samples_ms": list(samples), "drift": 1}
            connection.execute(insert(retimings).values(trial_id=trial_id, job_id=job.id, **timing))
