"""Which trial is a task's best: the one rule that status, the search and export all follow.

Verified trials of a workload on a device compete by `standing_ms`. When the leaders are timed again as finalists, each
gets its new time, and all that they were chosen from but the winner are marked `beaten`, so that one lucky first timing
cannot win.
"""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, case, exists, func, insert, select, update

from tunefarm.core.records import Job, Standing, TrialKind
from tunefarm.core.tuning import KernelCode, Schedule
from tunefarm.store.database import Database
from tunefarm.store.kernels import keep_code
from tunefarm.store.schema import retimings, tasks, trials

STANDING_COLUMNS = trials.c["id", "variant", "knobs", "revision", "code_hash"]


def standing_of(row: Row[*tuple[Any, ...]], latency_ms: float) -> Standing:
    return Standing(row.id, Schedule(row.variant, row.knobs, row.revision), latency_ms, row.code_hash)


def is_current(job: Job) -> ColumnElement[bool]:
    """Whether a trial is of the job's device, and of the revision that the job knows its variant by."""
    raised = {name: revision for name, revision in job.revisions.items() if revision > 1}
    revision = case(raised, value=trials.c.variant, else_=1) if raised else 1
    return (trials.c.device == (job.device.key if job.device else "")) & (trials.c.revision == revision)


def rivals(job: Job, workload: str) -> list[ColumnElement[bool]]:
    """The trials that count for a job: the current ones, from any job unless it was told to ignore history."""
    scope = [trials.c.workload == workload, is_current(job)]
    return scope if job.settings.history else [*scope, trials.c.job_id == job.id]


def _standings(
    connection: Connection, conditions: Sequence[ColumnElement[bool]], limit: int, *order: ColumnElement[Any]
) -> list[Standing]:
    query = select(*STANDING_COLUMNS, trials.c.standing_ms).where(*conditions, trials.c.standing_ms.is_not(None))
    rows = connection.execute(query.order_by(*order, trials.c.beaten, trials.c.standing_ms).limit(limit))
    return [standing_of(row, row.standing_ms) for row in rows]


def leaders(connection: Connection, job: Job, workload: str, limit: int) -> list[Standing]:
    return _standings(connection, rivals(job, workload), limit)


def finalists(connection: Connection, job: Job, workload: str, limit: int) -> list[Standing]:
    """The leaders among those that have been timed again."""
    return _standings(connection, [*rivals(job, workload), trials.c.id.in_(select(retimings.c.trial_id))], limit)


def by_trust(connection: Connection, job: Job, workload: str, limit: int) -> list[Standing]:
    """The fastest first, but last those that were beaten with no second timing, whose first may have been luck."""
    doubtful = trials.c.beaten & trials.c.id.not_in(select(retimings.c.trial_id))
    return _standings(connection, rivals(job, workload), limit, doubtful, trials.c.standing_ms)


def was_finalist(connection: Connection, trial_id: int) -> bool:
    return connection.execute(select(retimings.c.id).where(retimings.c.trial_id == trial_id)).first() is not None


def standing(connection: Connection, trial_id: int) -> Standing | None:
    """None once the trial has been found wrong."""
    return next(iter(_standings(connection, [trials.c.id == trial_id], 1)), None)


def gain_since(connection: Connection, job: Job, workload: str, trial_id: int) -> float | None:
    """The share of the task's latency that the job's budgeted trials from that one on removed.

    It must show both in the standings and among first timings. Alone, the standings would credit a lucky trial for
    beating a leader that was timed again, and first timings would credit one that has since lost as a finalist.
    """
    earlier = (trials.c.id < trial_id) | (trials.c.kind != TrialKind.SEARCH) | (trials.c.job_id != job.id)
    before = _standings(connection, [*rivals(job, workload), earlier], 1)
    if not before:
        return None
    fastest, own = func.min(trials.c.latency_ms), [*rivals(job, workload), trials.c.job_id == job.id]
    first_ms, earlier_ms = connection.execute(select(fastest, fastest.filter(earlier)).where(*own)).one()
    now = leaders(connection, job, workload, 1)[0].latency_ms / before[0].latency_ms
    return max(0.0, 1 - max(now, first_ms / earlier_ms if earlier_ms else 0.0))


def _of_default(job: Job, workload: str) -> list[ColumnElement[bool]]:
    default_hash = select(tasks.c.default_hash).where(tasks.c.job_id == job.id, tasks.c.workload == workload)
    return [*rivals(job, workload), trials.c.schedule_hash == default_hash.scalar_subquery()]


def default(connection: Connection, job: Job, workload: str) -> Standing | None:
    """The default schedule's trial, of whichever job. Of several, the last to be a finalist beside the best."""
    last_round = select(func.max(retimings.c.id)).where(retimings.c.trial_id == trials.c.id).scalar_subquery()
    return next(iter(_standings(connection, _of_default(job, workload), 1, last_round.desc(), trials.c.id)), None)


def default_failure(connection: Connection, job: Job, workload: str) -> str | None:
    failed = (trials.c.job_id == job.id, trials.c.standing_ms.is_(None), ~trials.c.retriable)
    row = connection.execute(select(*trials.c["outcome", "error"]).where(*_of_default(job, workload), *failed)).first()
    return f"{row.outcome} ({row.error or 'it was wrong when it was run again'})" if row else None


def is_settled(connection: Connection, job: Job, workload: str) -> bool:
    """Whether the finalists have left one verified trial unbeaten, and none has come since."""
    unbeaten = [*rivals(job, workload), trials.c.beaten.is_(False)]
    return len(_standings(connection, unbeaten, 2)) < 2


def trials_by_task(connection: Connection, job_id: int) -> dict[str, int]:
    """Budget spent, by workload."""
    query = select(trials.c.workload, func.count()).where(trials.c.job_id == job_id, trials.c.kind == TrialKind.SEARCH)
    return dict(connection.execute(query.group_by(trials.c.workload)).all())


@dataclass(frozen=True)
class Cutoff:
    """The newest rows when a task's finalists were chosen. What was timed later had no part in that choice."""

    trial_id: int
    retiming_id: int


def cutoff(connection: Connection) -> Cutoff:
    return Cutoff(*(connection.execute(select(func.max(table.c.id))).scalar() or 0 for table in (trials, retimings)))


@dataclass(frozen=True)
class Retiming:
    trial_id: int
    samples_ms: Sequence[float]
    latency_ms: float | None
    """None when it failed this time. It then loses, but keeps its standing unless it was `wrong`."""
    code: KernelCode
    wrong: bool = False


def record_finalists(
    database: Database,
    job: Job,
    workload: str,
    chosen_at: Cutoff,
    results: Sequence[Retiming],
    *,
    board: str,
    drift: float,
    absent: Collection[int] = (),
) -> None:
    """`absent` are the finalists that never reached the board, and so cannot lose."""
    best_ms = min((result.latency_ms for result in results if result.latency_ms), default=None)
    timed_since = exists().where(retimings.c.trial_id == trials.c.id, retimings.c.id > chosen_at.retiming_id)
    took_part = (trials.c.id <= chosen_at.trial_id, ~timed_since, trials.c.id.not_in(absent))
    with database.writing() as connection:
        if best_ms:
            unbeaten = (*rivals(job, workload), trials.c.beaten.is_(False))
            connection.execute(update(trials).where(*unbeaten, *took_part).values(beaten=True))
        for result in results:
            if not (result.latency_ms or result.wrong):
                continue
            verdict = {"standing_ms": result.latency_ms, "beaten": result.wrong or result.latency_ms != best_ms}
            connection.execute(update(trials).where(trials.c.id == result.trial_id).values(verdict))
            timing = {"board": board, "measured_at": time.time(), "samples_ms": list(result.samples_ms), "drift": drift}
            connection.execute(insert(retimings).values(trial_id=result.trial_id, job_id=job.id, **timing))
            keep_code(connection, result.trial_id, result.code)
