"""Removing a job, and giving back room. Rows go first, in one transaction, so a kill leaves only files to prune."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from tunefarm.core.errors import JobConflict, StoreUnavailable
from tunefarm.core.records import ACTIVE_STATES, Job
from tunefarm.store import removal
from tunefarm.store.database import FILE, Database, DiskFull, earlier_copies
from tunefarm.store.disks import check_local, reserve_given_up
from tunefarm.store.events import log_event
from tunefarm.store.full_disk import copy_if_cramped
from tunefarm.store.job_folders import abandoned_files, own_files, scratch_files
from tunefarm.store.jobs import find_job, list_jobs
from tunefarm.store.measurements import kept_measurement
from tunefarm.store.model_files import bytes_freed, copies, link_in_place, model_files
from tunefarm.store.ownership import is_owned, owning
from tunefarm.store.receipts import receipted_job


@dataclass(frozen=True)
class Removal:
    name: str
    freed_bytes: int
    trials_removed: int
    trials_kept: int
    kept_paths: list[str] = field(default_factory=list)
    """What a user had put in the job's folder."""


@dataclass(frozen=True)
class Pruning:
    freed_bytes: int
    leftover_bytes: int
    copy_bytes: int
    database_bytes: int
    compacted: bool
    """False while a job runs, which would have to wait for the database, and where there is no room to do it."""
    paths: list[str] = field(default_factory=list)
    """The leftovers."""


@contextmanager
def opened_to_tidy(results: Path) -> Iterator[Database]:
    """The database, which can be changed even on a full disk. This process must not have it open already."""
    check_local(results)
    with copy_if_cramped(results / FILE) as copy, Database(results, copy=copy) as database:
        yield database


def _delete(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            with suppress(OSError):
                path.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _none_runs(database: Database) -> bool:
    return not any(is_owned(job.folder) for job in list_jobs(database, ACTIVE_STATES))


def _stored_bytes(database: Database, fold_log: bool = False) -> int:
    """With the log, which every write lengthens, and which closing the database would fold in unseen."""
    if fold_log:
        with suppress(StoreUnavailable):
            database.outside_transaction("PRAGMA wal_checkpoint(TRUNCATE)")
    return bytes_freed([database.path, Path(f"{database.path}-wal")])


def index_bytes(results: Path) -> int:
    """Of SQLite's index of its log. One that a killed process left goes when the database is next closed."""
    return bytes_freed([results / f"{FILE}-shm"])


def _files_of_removed(database: Database) -> dict[str, list[Path]]:
    """By their folders, as the database names those."""
    with database.reading() as connection:
        rows = removal.uncleared(connection)
    return {name: own_files(database.folder / name, model["source"], model["weights"]) for name, model in rows}


def _clear(database: Database, files_of_removed: Mapping[str, list[Path]]) -> None:
    cleared = []
    for name, files in files_of_removed.items():
        _delete(files)
        _remove_if_empty(database.folder / name)
        if not any(map(os.path.lexists, files)):
            cleared.append(name)
    with suppress(DiskFull), database.writing() as connection:
        removal.note_cleared(connection, cleared)


def _retire(database: Database, job: Job, files_bytes: int, kept: list[str], request_key: str | None) -> Removal:
    with database.writing() as connection:
        # First, so that no event's id is used twice.
        log_event(database, None, "note", f"Job {job.name} was removed.")
        removed = Removal(job.name, files_bytes, *removal.retire(connection, job), kept)
        if request_key:
            removal.keep_receipt(connection, request_key, job.id, asdict(removed))
    return removed


def remove_job(database: Database, job: Job, request_key: str | None = None) -> Removal:
    """With a `request_key`, `earlier_removal` can give the answer again."""
    if job.state in ACTIVE_STATES and is_owned(job.folder):
        raise JobConflict(f"Job {job.name} is running. Pause or cancel it first.")
    with owning(job), reserve_given_up(database.folder):
        job = find_job(database, job.id)
        files = own_files(job.folder, job.model.source, job.model.weights)
        kept = sorted(str(path) for path in job.folder.iterdir() if path not in files)
        files_bytes = bytes_freed(files)
        before = _stored_bytes(database)
        try:
            removed = _retire(database, job, files_bytes, kept, request_key)
        except DiskFull:
            _delete(files)
            removed = _retire(database, job, files_bytes, kept, request_key)
        _clear(database, {os.path.relpath(job.folder, database.folder): files})
        shrunk = before - _stored_bytes(database, fold_log=True) if _none_runs(database) else 0
    return replace(removed, freed_bytes=max(0, files_bytes - bytes_freed(files) + shrunk))


def earlier_removal(database: Database, request_key: str) -> Removal | None:
    job_id = receipted_job(database, removal.RECEIPT, request_key)
    figures = kept_measurement(database, job_id, "removal") if job_id else None
    return Removal(**figures) if figures else None


def _killed_submits(database: Database) -> dict[Path, list[Path]]:
    # The folders come first, so that a job that is stored meanwhile is known.
    found = {folder: files for folder in database.folder.glob("jobs/*") if (files := abandoned_files(folder))}
    taken = {job.folder for job in list_jobs(database)}
    return {folder: files for folder, files in found.items() if folder not in taken}


def _leftovers(database: Database) -> list[Path]:
    """Of removals and jobs that were killed, and of upgrades."""
    found = [path for files in _files_of_removed(database).values() for path in files]
    for job in list_jobs(database):
        if job.state not in ACTIVE_STATES and not is_owned(job.folder):
            found += scratch_files(job.folder)
    return found + [path for path in earlier_copies(database.folder) if path.is_file()]


def _shrink(database: Database, compact: bool) -> bool:
    """Gives whether the file was compacted."""
    jobs = list_jobs(database)
    try:
        with database.writing() as connection:
            removal.drop_unneeded_trials(connection)
            removal.drop_beaten_code(connection, jobs)
        if compact:
            database.outside_transaction("VACUUM")
    except DiskFull:
        return False
    return compact


def _shrink_a_copy(database: Database) -> int:
    """Gives the size that would be left. SQLite cannot tell it without doing the work."""
    with database.copy() as path, Database(database.folder, copy=path) as copy:
        _shrink(copy, compact=True)
        return _stored_bytes(copy, fold_log=True)


def prune(database: Database, dry_run: bool = False) -> Pruning:
    if not database.exists:
        return Pruning(0, 0, 0, 0, True)
    submits = _killed_submits(database)
    leftovers = list(dict.fromkeys([*_leftovers(database), *(path for files in submits.values() for path in files)]))
    duplicates = dict(copies(model_files(database)))
    leftover_bytes = bytes_freed(leftovers)
    copy_bytes = bytes_freed([*leftovers, *duplicates]) - leftover_bytes
    idle = compacted = _none_runs(database)
    before = after = _stored_bytes(database, fold_log=dry_run and idle)
    if not dry_run:
        # Files first: compacting needs room.
        _delete(leftovers)
        for folder in submits:
            _remove_if_empty(folder)
        leftover_bytes -= bytes_freed(leftovers)
        leftovers = [path for path in leftovers if not os.path.lexists(path)]
        copy_bytes -= bytes_freed([path for path, original in duplicates.items() if not link_in_place(path, original)])
        with reserve_given_up(database.folder):
            _clear(database, _files_of_removed(database))
            compacted = _shrink(database, idle)
            after = _stored_bytes(database, fold_log=idle)
    elif idle:
        after = _shrink_a_copy(database)
    parts = leftover_bytes, copy_bytes, max(0, before - after)
    return Pruning(sum(parts), *parts, compacted, list(map(str, leftovers)))
