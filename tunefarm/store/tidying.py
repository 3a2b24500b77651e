"""Removing a job, and giving back room. Rows go first, in one transaction, so a kill leaves only files to prune."""

import re
import shutil
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tunefarm.core.errors import JobConflict
from tunefarm.core.records import ACTIVE_STATES, Job
from tunefarm.store import removal
from tunefarm.store.database import FILE, Database
from tunefarm.store.jobs import find_job, list_jobs
from tunefarm.store.measurements import kept_measurement
from tunefarm.store.model_files import bytes_freed, copies, link_in_place, model_files
from tunefarm.store.ownership import is_owned, owning
from tunefarm.store.receipts import receipted_job

_JOB_FOLDER = re.compile(r"[\w-]*-[0-9a-f]{8}")
_SUBMIT_S = 3600
"""A younger folder with no job may be that of a submit in progress."""


@dataclass(frozen=True)
class Removal:
    name: str
    freed_bytes: int
    trials_removed: int
    trials_kept: int


@dataclass(frozen=True)
class Pruning:
    freed_bytes: int
    leftover_bytes: int
    copy_bytes: int
    database_bytes: int
    compacted: bool
    """False while a job runs, which would have to wait for the database."""


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _none_runs(database: Database) -> bool:
    return not any(is_owned(job.folder) for job in list_jobs(database, ACTIVE_STATES))


def _stored_bytes(database: Database, fold_log: bool = False) -> int:
    """With the log, which every write lengthens, and which closing the database would fold in unseen."""
    if fold_log:
        database.outside_transaction("PRAGMA wal_checkpoint(TRUNCATE)")
    return bytes_freed([database.path, Path(f"{database.path}-wal")])


def index_bytes(results: Path) -> int:
    """Of SQLite's index of its log. One that a killed process left goes when the database is next closed."""
    return bytes_freed([results / f"{FILE}-shm"])


def remove_job(database: Database, job: Job, request_key: str | None = None) -> Removal:
    """With a `request_key`, `earlier_removal` can give the answer again."""
    if job.state in ACTIVE_STATES and is_owned(job.folder):
        raise JobConflict(f"Job {job.name} is running. Pause or cancel it first.")
    folders = [job.folder] if job.folder.parent == database.folder / "jobs" else []
    with owning(job):
        job, before = find_job(database, job.id), _stored_bytes(database)
        with database.writing() as connection:
            removed = Removal(job.name, bytes_freed(folders), *removal.retire(connection, job))
            if request_key:
                removal.keep_receipt(connection, request_key, job.id, asdict(removed))
        for folder in folders:
            _delete(folder)
    shrunk = before - _stored_bytes(database, fold_log=True) if _none_runs(database) else 0
    return replace(removed, freed_bytes=max(0, removed.freed_bytes - bytes_freed(folders) + shrunk))


def earlier_removal(database: Database, request_key: str) -> Removal | None:
    job_id = receipted_job(database, removal.RECEIPT, request_key)
    figures = kept_measurement(database, job_id, "removal") if job_id else None
    return Removal(**figures) if figures else None


def _leftovers(database: Database) -> list[Path]:
    """Of removals, submits and jobs that were killed."""
    with database.reading() as connection:
        removed = {database.folder / folder for folder in removal.removed_folders(connection)}
    live, found = {job.folder: job for job in list_jobs(database)}, []
    for folder in database.folder.glob("jobs/*"):
        with suppress(FileNotFoundError):
            if job := live.get(folder):
                idle = job.state not in ACTIVE_STATES and not is_owned(folder)
                found += [folder / "final-run", folder / "reserve"] if idle else []
            elif folder in removed or (
                _JOB_FOLDER.fullmatch(folder.name) and time.time() - folder.stat().st_mtime > _SUBMIT_S
            ):
                found.append(folder)
    return found


def _shrink(database: Database, compact: bool) -> int:
    """Gives the size that is left."""
    jobs = list_jobs(database)
    with database.writing() as connection:
        removal.drop_unneeded_trials(connection)
        removal.drop_beaten_code(connection, jobs)
    if compact:
        database.outside_transaction("VACUUM")
    return _stored_bytes(database, fold_log=compact)


def _shrink_a_copy(database: Database) -> int:
    """SQLite cannot tell what it would save without doing it."""
    with database.copy() as folder, Database(Path(folder)) as copy:
        return _shrink(copy, compact=True)


def prune(database: Database, dry_run: bool = False) -> Pruning:
    if not database.exists:
        return Pruning(0, 0, 0, 0, True)
    leftovers, duplicates = _leftovers(database), dict(copies(model_files(database)))
    leftover_bytes = bytes_freed(leftovers)
    copy_bytes = bytes_freed([*leftovers, *duplicates]) - leftover_bytes
    compact = _none_runs(database)
    before = after = _stored_bytes(database, fold_log=dry_run and compact)
    if not dry_run:
        # Files first: compacting needs room.
        for path in leftovers:
            _delete(path)
        leftover_bytes -= bytes_freed(leftovers)
        copy_bytes -= bytes_freed([path for path, original in duplicates.items() if not link_in_place(path, original)])
        after = _shrink(database, compact)
    elif compact:
        after = _shrink_a_copy(database)
    parts = leftover_bytes, copy_bytes, max(0, before - after)
    return Pruning(sum(parts), *parts, compact)
