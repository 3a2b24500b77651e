"""`submit`, `pause`, `resume` and `export`, as Python functions."""

import os
import threading
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tunefarm.core.config import check
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.records import ACTIVE_STATES, JobState, JobStatus
from tunefarm.daemon.farms import LocalFarm
from tunefarm.farm.jobs.job_file import state_job
from tunefarm.farm.jobs.options import ExportOptions
from tunefarm.report.data.results import JobResults, Results
from tunefarm.store.database import Database
from tunefarm.store.jobs import set_state


def submit(model: str | Path, *, results: str | Path | None = None, **options: Any) -> JobResults:
    """Tunes a model, and returns when the job is done, paused or cancelled.

    A job that fails, or that a fault of this machine pauses, raises TunefarmError.
    `model` is a built-in name, or a .cfg, .onnx or job .toml file. `options` are a job file's fields, such as
    `name`, `key`, `trials`, `time_limit` and `weights`. KeyboardInterrupt pauses the job.
    """
    job = state_job(os.fspath(model), _given(options))
    with Database(Results(results).folder, "create") as database:
        farm = LocalFarm(database, attended=True)
        return _to_its_end(farm, farm.submit([job])[0])


def pause(job: JobResults | str | int, *, results: str | Path | None = None) -> JobResults:
    """Stops a job, whichever process drives it. `job` is its results, or its name or id in the folder `results`."""
    reader, name = _located(job, results)
    with Database(reader.folder) as database:
        LocalFarm(database).pause(name)
    return reader.job(name)


def resume(
    job: JobResults | str | int, *, results: str | Path | None = None, retarget: bool = False, **options: Any
) -> JobResults:
    """Goes on from a job's last stored trial, and returns as `submit` does.

    `options` replace the job's own settings, such as `trials`, which is the total. None lifts a limit.
    """
    reader, name = _located(job, results)
    with Database(reader.folder) as database:
        farm = LocalFarm(database, attended=True)
        return _to_its_end(farm, farm.resume(name, options, retarget))


def export(job: JobResults, folder: str | Path, **options: Any) -> Path:
    """Writes the job's bundle, and returns its folder. An unfinished job gives its best verified trials so far.

    `options` are the command's, such as `weights`, `random_weights`, `board`, `max_weights` and `head`.
    Whatever the bundle cannot vouch for is reported through `warnings`.
    """
    stated = check(ExportOptions, _given(options))
    with Database(job.folder, "read") as database:
        remarks = LocalFarm(database).export(str(job.status.id), Path(folder), stated)
    for warning in remarks:
        warnings.warn(warning, stacklevel=2)
    return Path(folder)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    return {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}


def _located(job: JobResults | str | int, results: str | Path | None) -> tuple[Results, str]:
    if not isinstance(job, JobResults):
        return Results(results), str(job)
    if results is not None and Results(results).folder.resolve() != job.folder.resolve():
        raise InputError(f"Job {job.status.name} is in {job.folder}, not {results}. Leave `results` out.")
    return Results(job.folder), str(job.status.id)


def _to_its_end(farm: LocalFarm, job: JobStatus) -> JobResults:
    if job.state in ACTIVE_STATES:
        _drive_until_interrupted(farm, job)
    outcome = Results(farm.database.folder).job(job.id)
    if outcome.status.state == JobState.FAILED:
        raise TunefarmError(f"Job {job.name} failed. {outcome.status.reason}")
    return outcome


def _drive_until_interrupted(farm: LocalFarm, job: JobStatus) -> None:
    """In a thread, so that KeyboardInterrupt never lands in the middle of the job's work."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(farm.attend, job.name, stop, lambda: None, warnings.warn).result()
        except KeyboardInterrupt:
            set_state(farm.database, job.id, JobState.PAUSED)
            raise
        finally:
            stop.set()
