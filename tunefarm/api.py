"""`submit`, `pause`, `resume` and `export`, as Python functions."""

import os
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.records import ACTIVE_STATES, Job, JobState
from tunefarm.farm.jobs import control
from tunefarm.farm.jobs.driver import drive
from tunefarm.farm.jobs.ends_options import stated_ends
from tunefarm.farm.jobs.export import export_job
from tunefarm.farm.jobs.job_file import settle, settle_changes, state_job
from tunefarm.farm.jobs.submit import create_job
from tunefarm.report.data.results import JobResults, Results
from tunefarm.store.database import Database
from tunefarm.store.jobs import find_job, set_state


def submit(model: str | Path, *, results: str | Path | None = None, **options: Any) -> JobResults:
    """Tunes a model, and returns when the job is done, paused or cancelled.

    A job that fails, or that a fault of this machine pauses, raises TunefarmError.
    `model` is a built-in name, or a .cfg, .onnx or job .toml file. `options` are a job file's fields, such as
    `name`, `key`, `trials`, `time_limit` and `weights`. KeyboardInterrupt pauses the job.
    """
    stated = {name: os.fspath(value) if isinstance(value, Path) else value for name, value in options.items()}
    submission = settle(state_job(os.fspath(model), stated), stated.get("tracker"))
    reader = Results(results)
    with Database(reader.folder, "create") as database:
        job = create_job(
            database, submission.spec, submission.settings, submission.name, foreground=True, samples=submission.samples
        )
        return _to_its_end(database, job)


def pause(job: JobResults | str | int, *, results: str | Path | None = None) -> JobResults:
    """Stops a job, whichever process drives it. `job` is its results, or its name or id in the folder `results`."""
    reader, name = _located(job, results)
    with Database(reader.folder) as database:
        control.pause(database, find_job(database, name))
    return reader.job(name)


def resume(
    job: JobResults | str | int, *, results: str | Path | None = None, retarget: bool = False, **options: Any
) -> JobResults:
    """Goes on from a job's last stored trial, and returns as `submit` does.

    `options` replace the job's own settings, such as `trials`, which is the total. None lifts a limit.
    """
    reader, name = _located(job, results)
    with Database(reader.folder) as database:
        found = find_job(database, name)
        changes = settle_changes(found.settings, options)
        return _to_its_end(database, control.resume(database, found, changes, retarget, foreground=True))


def _located(job: JobResults | str | int, results: str | Path | None) -> tuple[Results, str | int]:
    if not isinstance(job, JobResults):
        return Results(results), job
    if results is not None and Results(results).folder.resolve() != job.folder.resolve():
        raise InputError(f"Job {job.status.name} is in {job.folder}, not {results}. Leave `results` out.")
    return Results(job.folder), job.status.id


def _to_its_end(database: Database, job: Job) -> JobResults:
    if job.state in ACTIVE_STATES:
        _drive_until_interrupted(database, job)
    outcome = Results(database.folder).job(job.id)
    if outcome.status.state == JobState.FAILED:
        raise TunefarmError(f"Job {job.name} failed. {outcome.status.reason}")
    return outcome


def _drive_until_interrupted(database: Database, job: Job) -> None:
    """In a thread, so that KeyboardInterrupt never lands in the middle of the job's work."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(drive, database, job, stop=stop).result()
        except KeyboardInterrupt:
            set_state(database, job.id, JobState.PAUSED)
            raise
        finally:
            stop.set()


def export(
    job: JobResults,
    folder: str | Path,
    *,
    weights: str | Path | None = None,
    random_weights: bool = False,
    board: str | None = None,
    max_weights: int | str | None = None,
    head: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    names: str | Path | Sequence[str] | None = None,
) -> Path:
    """Writes the job's bundle, and returns its folder. An unfinished job gives its best verified trials so far.

    With `board`, a profile's name, it is cross-compiled for that board. `max_weights`, `head`, `mean`, `std`
    and `names` override the job's own.
    Whatever the bundle cannot vouch for is reported through `warnings`.
    """
    ends = stated_ends(head=head, mean=mean, std=std, names=os.fspath(names) if isinstance(names, Path) else names)
    with Database(job.folder, "read") as database:
        remarks = export_job(
            database,
            find_job(database, job.status.id),
            Path(folder),
            weights=None if weights is None else os.fspath(weights),
            random_weights=random_weights,
            board=board,
            max_weights=max_weights,
            ends=ends,
        )
    for warning in remarks:
        warnings.warn(warning, stacklevel=2)
    return Path(folder)
