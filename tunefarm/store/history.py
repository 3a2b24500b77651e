"""What a search is rebuilt from: its own trials, and those of other jobs and devices."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import func, insert, or_, select

from tunefarm.core.records import Job, Standing
from tunefarm.core.tuning import Resources, Schedule, Task
from tunefarm.store.database import Database
from tunefarm.store.schema import devices, jobs, suggestions, tasks, trials
from tunefarm.store.standings import rivals, standing


class PastTrial(NamedTuple):
    job_id: int
    kind: str
    schedule_hash: str
    code_hash: str | None
    outcome: str
    error: str | None
    latency_ms: float | None
    predicted_ms: float | None


class Lesson(NamedTuple):
    schedule: Schedule
    latency_ms: float | None
    resources: Resources | None


def past_trials(database: Database, job: Job, workload: str) -> Iterator[PastTrial]:
    """Every trial that counts for this job's task, oldest first."""
    query = (
        select(*trials.c[PastTrial._fields]).where(*rivals(job, workload), ~trials.c.retriable).order_by(trials.c.id)
    )
    with database.reading() as connection:
        yield from (PastTrial(*row) for row in connection.execute(query))


def own_standing(database: Database, job: Job, workload: str, schedule: Schedule) -> Standing | None:
    """None unless this very job has verified the schedule."""
    own = (trials.c.job_id == job.id, trials.c.schedule_hash == schedule.hash, ~trials.c.retriable)
    with database.reading() as connection:
        trial_id = connection.execute(select(trials.c.id).where(*rivals(job, workload), *own)).scalar()
        return standing(connection, trial_id) if trial_id else None


def lessons(database: Database, job: Job, workload: str, limit: int) -> list[Lesson]:
    """A sample to train on: the first trial, the fastest quarter of `limit`, and the newest."""
    ids = select(trials.c.id).where(*rivals(job, workload), ~trials.c.retriable)
    fastest = ids.where(trials.c.standing_ms.is_not(None)).order_by(trials.c.standing_ms).limit(limit // 4)
    newest = ids.order_by(trials.c.id.desc()).limit(limit - limit // 4)
    query = select(*trials.c["variant", "knobs", "revision", "latency_ms", "resources"])
    with database.reading() as connection:
        wanted = (trials.c.id.in_(some) for some in (ids.order_by(trials.c.id).limit(1), fastest, newest))
        rows = connection.execute(query.where(or_(*wanted)).order_by(trials.c.id))
        return [Lesson(Schedule(*schedule), ms, used and Resources(**used)) for *schedule, ms, used in rows]


class Champion(NamedTuple):
    task: Task
    same_device: bool
    schedule: Schedule


def champions(database: Database, job: Job) -> list[Champion]:
    """The fastest schedule of each workload on each device, of any revision, newest first, from other jobs.

    Simulated timings mean nothing, so they guide only their own device.
    """
    assert job.device is not None
    same_device = trials.c.device == job.device.key
    # SQLite takes the bare columns from the row that holds the minimum.
    best = select(trials.c.id, func.min(trials.c.standing_ms)).where(~trials.c.beaten, trials.c.job_id != job.id)
    winners = best.where(trials.c.standing_ms.is_not(None)).group_by(trials.c.workload, trials.c.device).subquery()
    query = (
        select(
            same_device, trials.c.variant, trials.c.knobs, *tasks.c["workload", "name", "weight", "flops", "definition"]
        )
        .select_from(trials)
        .join(winners, winners.c.id == trials.c.id)
        .join(tasks, (tasks.c.job_id == trials.c.job_id) & (tasks.c.workload == trials.c.workload))
        .join(devices, devices.c.key == trials.c.device)
        .where(same_device | ~devices.c.description["simulated"].as_boolean())
        .order_by(trials.c.id.desc())
        .limit(500)
    )
    with database.reading() as connection:
        rows = connection.execute(query).all()
    return [Champion(Task(*task), same, Schedule(variant, knobs)) for same, variant, knobs, *task in rows]


def suggest(database: Database, job_id: int, schedules: Sequence[tuple[str, Schedule]]) -> None:
    """Asks the job to measure these (workload, schedule) pairs on its own device, outside its budget."""
    with database.writing() as connection:
        for workload, schedule in schedules:
            values = {"workload": workload, "variant": schedule.variant, "knobs": dict(schedule.knobs)}
            connection.execute(insert(suggestions).values(job_id=job_id, **values))


def suggested(database: Database, job_id: int) -> list[tuple[str, Schedule]]:
    """The knobs are meant for the revisions that the job runs with."""
    query = select(suggestions).where(suggestions.c.job_id == job_id).order_by(suggestions.c.id)
    with database.reading() as connection:
        revisions = connection.execute(select(jobs.c.revisions).where(jobs.c.id == job_id)).scalar_one()
        rows = connection.execute(query).all()
    return [(row.workload, Schedule(row.variant, row.knobs, revisions.get(row.variant, 1))) for row in rows]
