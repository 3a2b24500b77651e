"""Deleting rows: a removed job's, and the code that no export can want."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, delete, exists, func, insert, select, update

from tunefarm.core.records import ACTIVE_STATES, Job, TrialKind
from tunefarm.store import schema, standings
from tunefarm.store.schema import REMOVED, boards, jobs, kernels, results, retimings, tasks, trials

RECEIPT = "remove"
_LEADERS_WITH_CODE = 4


def _in_results() -> ColumnElement[bool]:
    defaults = select(results.c.default_id).where(results.c.default_id.is_not(None))
    return trials.c.id.in_(select(results.c.best_id)) | trials.c.id.in_(defaults)


def _counts_for(*job_conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    """Whether a trial is of the layer and the device of such a job. One that has met no board may get any device."""
    same_device = jobs.c.device.is_(None) | (jobs.c.device == trials.c.device)
    same_layer = (tasks.c.job_id == jobs.c.id, tasks.c.workload == trials.c.workload)
    return exists().where(*same_layer, same_device, *job_conditions).correlate(trials)


def drop_unneeded_trials(connection: Connection) -> int:
    """Those of removed jobs that no other job rests on. Gives their number."""
    removed = select(jobs.c.id).where(jobs.c.state == REMOVED)
    takes_history = jobs.c.settings["history"].as_boolean().is_not(False)
    unneeded = select(trials.c.id).where(
        trials.c.job_id.in_(removed), ~_in_results(), ~_counts_for(jobs.c.state != REMOVED, takes_history)
    )
    for table in (kernels, retimings):
        connection.execute(delete(table).where(table.c.trial_id.in_(unneeded)))
    count = connection.execute(delete(trials).where(trials.c.id.in_(unneeded))).rowcount
    has_trials = exists().where(trials.c.job_id == tasks.c.job_id, trials.c.workload == tasks.c.workload)
    connection.execute(delete(tasks).where(tasks.c.job_id.in_(removed), ~has_trials))
    return count


def retire(connection: Connection, job: Job) -> tuple[int, int]:
    """Frees the job's name. Gives how many of its trials went, and how many stay."""
    own = select(func.count()).where(trials.c.job_id == job.id)
    before = connection.execute(own).scalar_one()
    for table in (results, schema.plans, schema.measurements, schema.suggestions, schema.receipts, schema.events):
        connection.execute(delete(table).where(table.c.job_id == job.id))
    connection.execute(update(boards).where(boards.c.job_id == job.id).values(job_id=None))
    connection.execute(
        update(boards).where(boards.c.job_id.is_(None), boards.c.state == "working").values(state="idle")
    )
    # No job's name has a slash.
    connection.execute(update(jobs).where(jobs.c.id == job.id).values(state=REMOVED, name=f"{REMOVED}/{job.id}"))
    drop_unneeded_trials(connection)
    kept = connection.execute(own).scalar_one()
    return before - kept, kept


def keep_receipt(connection: Connection, key: str, job_id: int, answer: Mapping[str, Any]) -> None:
    connection.execute(insert(schema.receipts).values(kind=RECEIPT, key=key, job_id=job_id))
    connection.execute(insert(schema.measurements).values(job_id=job_id, kind="removal", figures=answer))


def drop_beaten_code(connection: Connection, all_jobs: list[Job]) -> int:
    """Of trials that once led their task, and that are now no job's result, leader or default. Gives their number."""
    wanted: set[int] = set()
    for job in all_jobs:
        for workload in connection.execute(select(tasks.c.workload).where(tasks.c.job_id == job.id)).scalars().all():
            leaders = standings.leaders(connection, job, workload, _LEADERS_WITH_CODE)
            wanted.update(one.trial_id for one in (*leaders, standings.default(connection, job, workload)) if one)
    beaten = select(trials.c.id).where(
        trials.c.id.in_(select(kernels.c.trial_id)),
        trials.c.kind != TrialKind.DEFAULT,
        ~_in_results(),
        ~_counts_for(jobs.c.state.in_(ACTIVE_STATES)),
    )
    dropped = set(connection.execute(beaten).scalars()) - wanted
    for trial_id in dropped:
        connection.execute(delete(kernels).where(kernels.c.trial_id == trial_id))
    return len(dropped)


def uncleared(connection: Connection) -> Sequence[Row[str, Any]]:
    """The folder and the model of each removed job whose files may still be there."""
    return connection.execute(
        select(jobs.c.folder, jobs.c.model).where(jobs.c.state == REMOVED, jobs.c.folder != "")
    ).all()


def note_cleared(connection: Connection, folders: Collection[str]) -> None:
    """Whatever is put in these removed jobs' folders from now on is not tunefarm's."""
    connection.execute(update(jobs).where(jobs.c.state == REMOVED, jobs.c.folder.in_(folders)).values(folder=""))
