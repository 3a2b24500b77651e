"""Writing trials, and reading them back whole."""

import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from sqlalchemy import select, update
from sqlalchemy.dialects.sqlite import insert

from tunefarm.core.device import Device
from tunefarm.core.records import Trial, TrialKind
from tunefarm.core.tuning import KernelCode, Schedule
from tunefarm.store.database import Database
from tunefarm.store.kernels import keep_code
from tunefarm.store.schema import boards, devices, jobs, tasks, trials

_PAGE = 2000


def trial_row(trial: Trial, device: Device) -> dict[str, Any]:
    return {
        "job_id": trial.job_id,
        "workload": trial.workload,
        "device": device.key,
        "route": device.gpu.route if device.gpu else None,
        "board": trial.board,
        "kind": trial.kind,
        "outcome": trial.outcome,
        "measured_at": trial.measured_at or time.time(),
        "latency_ms": trial.latency_ms,
        "standing_ms": trial.latency_ms,
        "beaten": trial.beaten,
        "predicted_ms": trial.predicted_ms,
        "schedule_hash": trial.schedule.hash,
        "code_hash": trial.code_hash,
        "variant": trial.schedule.variant,
        "revision": trial.schedule.revision,
        "variant_hash": trial.variant_hash,
        "knobs": dict(trial.schedule.knobs),
        "error": trial.error,
        "samples_ms": list(trial.samples_ms),
        "drift": trial.drift,
        "phases_s": dict(trial.phases_s),
        "sensors": {name: value for name, value in asdict(trial.sensors).items() if value is not None},
        "resources": trial.resources and asdict(trial.resources),
        "trace": trial.trace and zlib.compress(trial.trace.encode()),
    }


def add_trial(database: Database, trial: Trial, device: Device, code: KernelCode | None = None) -> int:
    """`trial.board` is the board's identity. `code` is for a trial that export may come to want."""
    with database.writing() as connection:
        trial_id = connection.execute(insert(trials), trial_row(trial, device)).lastrowid
        if code:
            keep_code(connection, trial_id, code)
        if trial.board:
            seen = {"temp_c": trial.sensors.temp_c, "last_seen_at": time.time()}
            connection.execute(update(boards).where(boards.c.identity == trial.board).values(seen))
        connection.execute(update(jobs).where(jobs.c.id == trial.job_id, jobs.c.crashes > 0).values(crashes=0))
        return trial_id


def allow_retry(database: Database, job_id: int, workload: str, schedule: Schedule) -> None:
    """The job's failures with this schedule stay on record, but no longer count."""
    same = (trials.c.job_id == job_id, trials.c.workload == workload, trials.c.schedule_hash == schedule.hash)
    with database.writing() as connection:
        connection.execute(update(trials).where(*same, trials.c.standing_ms.is_(None)).values(retriable=True))


def trial_page(
    database: Database,
    job_id: int,
    after_id: int = 0,
    limit: int = _PAGE,
    kinds: Sequence[TrialKind] = (TrialKind.SEARCH,),
) -> list[Mapping[str, Any]]:
    """Trials in order, as users see them: plain values under the names of `trials --format json`."""
    shown = trials.c[
        "kind", "variant", "knobs", "schedule_hash", "outcome", "latency_ms", "predicted_ms", "error", "samples_ms",
        "drift", "phases_s", "sensors", "resources", "route", "measured_at",
    ]  # fmt: skip
    query = (
        select(trials.c.id, tasks.c.name.label("task"), trials.c.workload, boards.c.name.label("board"), *shown)
        .add_columns(devices.c.description["simulated"].as_boolean().label("simulated"))
        .select_from(trials)
        .join(tasks, (tasks.c.job_id == trials.c.job_id) & (tasks.c.workload == trials.c.workload))
        .join(devices, devices.c.key == trials.c.device)
        .outerjoin(boards, boards.c.identity == trials.c.board)
        .where(trials.c.job_id == job_id, trials.c.kind.in_(kinds), trials.c.id > after_id)
        .order_by(trials.c.id)
        .limit(limit)
    )
    with database.reading() as connection:
        return [dict(row) for row in connection.execute(query).mappings()]


def all_trials(
    database: Database, job_id: int, kinds: Sequence[TrialKind] = (TrialKind.SEARCH,)
) -> Iterator[Mapping[str, Any]]:
    after_id = 0
    while page := trial_page(database, job_id, after_id, kinds=kinds):
        yield from page
        after_id = page[-1]["id"]
