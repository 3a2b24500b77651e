"""A job's trials in bulk, as columns for data frames. No query here reads a trace."""

from typing import Any

from sqlalchemy import Select, func, select, true

from tunefarm.core.records import Job
from tunefarm.store.database import Database
from tunefarm.store.schema import boards, devices, trials
from tunefarm.store.standings import is_current

Columns = dict[str, list[Any]]


def _columns(database: Database, query: Select[*tuple[Any, ...]]) -> Columns:
    with database.reading() as connection:
        result = connection.execute(query)
        rows = result.all()
    return {name: [row[index] for row in rows] for index, name in enumerate(result.keys())}


def _timings(job: Job) -> Select[*tuple[Any, ...]]:
    current = is_current(job).label("current_device")
    query = select(*trials.c["id", "workload", "kind", "latency_ms"], current)
    return query.where(trials.c.job_id == job.id).order_by(trials.c.id)


def timing_columns(database: Database, job: Job) -> Columns:
    """Only what the job's latency curve needs, which one index holds."""
    return _columns(database, _timings(job))


def trial_columns(database: Database, job: Job) -> Columns:
    query = (
        _timings(job)
        .add_columns(
            *trials.c["outcome", "measured_at", "predicted_ms", "standing_ms", "samples_ms", "drift", "error"],
            *trials.c["variant", "knobs", "schedule_hash"],
            boards.c.name.label("board"),
            trials.c.sensors["temp_c"].as_float().label("temp_c"),
            trials.c.sensors["throttled"].as_boolean().label("throttled"),
            trials.c.sensors["over_current_events"].as_integer().label("over_current_events"),
            *(trials.c.phases_s[phase].as_float().label(f"{phase}_s") for phase in ("propose", "build", "board")),
            devices.c.description["simulated"].as_boolean().label("simulated"),
        )
        .join(devices, devices.c.key == trials.c.device)
        .outerjoin(boards, boards.c.identity == trials.c.board)
    )
    return _columns(database, query)


def phase_totals(database: Database, job: Job) -> dict[str, float]:
    """Seconds by phase, over all of the job's trials."""
    phase = func.json_each(trials.c.phases_s).table_valued("key", "value")
    query = select(phase.c.key, func.total(phase.c.value)).select_from(trials.join(phase, true()))
    with database.reading() as connection:
        return dict(connection.execute(query.where(trials.c.job_id == job.id).group_by(phase.c.key)).all())
