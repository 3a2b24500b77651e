"""Opening a results folder's database, and the one place that owns transactions and their errors."""

import logging
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Literal, Self

from sqlalchemy import Connection, QueuePool, create_engine
from sqlalchemy.exc import DBAPIError

from tunefarm.core.errors import InputError, StoreUnavailable, TunefarmError
from tunefarm.core.staging import copy_access, staging_in
from tunefarm.store.disks import check_local, network_file_system, scratch_folder
from tunefarm.store.full_disk import finish_write_back
from tunefarm.store.schema import APPLICATION_ID, REVISION

FILE = "tunefarm.db"
BUSY_TIMEOUT_S = 15.0
_WITH_LOG, _WITHOUT_LOG = "mode=ro&vfs=unix-none", "mode=ro&immutable=1"
"""Ways to read where no file can be made: with the write-ahead log that a killed process left, and with none."""
_UNAVAILABLE = {
    sqlite3.SQLITE_BUSY: "is locked by another program. Close that program",
    sqlite3.SQLITE_FULL: "cannot grow: the disk is full. Free some space",
    sqlite3.SQLITE_IOERR: "cannot be written: the disk is full or failing. Check the disk",
    sqlite3.SQLITE_READONLY: "is read-only. Check its permissions",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check its folder's permissions",
}


def _is_locked(error: StoreUnavailable) -> bool:
    return getattr(getattr(error.__cause__, "orig", None), "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def earlier_copies(folder: Path) -> list[Path]:
    """Where the database is kept as it was before an upgrade, for each earlier format in turn."""
    return [folder / f"tunefarm.format-{revision}.db" for revision in range(1, int(REVISION))]


class DiskFull(StoreUnavailable):
    """A write failed, as it does when there is no room for it."""


class Database:
    """Safe to share between threads. `create` makes a missing database; otherwise a missing one reads as empty.

    With `copy`, that file is used in place of the folder's own.
    """

    def __init__(
        self, folder: Path, mode: Literal["read", "write", "create"] = "write", *, copy: Path | None = None
    ) -> None:
        self.folder = folder.absolute()
        self.path = copy or self.folder / FILE
        self._is_copy = copy is not None
        self._on_network = mode == "read" and network_file_system(self.folder) is not None
        if mode != "read" and not copy:
            check_local(self.folder)
        if mode == "create":
            try:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"The results folder {folder} cannot be made: {error.strerror}.") from error
        finish_write_back(self.path)
        self.exists = mode == "create" or (self.path.exists() and self.path.stat().st_size > 0)
        self.read_only = mode == "read" and self.exists
        self._file = self.path
        # With mode=ro, the last reader could not delete the log and its index as it leaves.
        self._access = "mode=rw" if self.read_only else "mode=rwc"
        self._temporary = ExitStack()
        self._in_thread = threading.local()
        # A database in memory lives in its one connection.
        size, overflow = (4, -1) if self.exists else (1, 0)
        self._engine = create_engine(
            "sqlite://", creator=self._connect, poolclass=QueuePool, pool_size=size, max_overflow=overflow
        )
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.dispose()
        self._temporary.close()

    @contextmanager
    def copy(self) -> Iterator[Path]:
        """A temporary file that holds the database as it is now."""
        folder = scratch_folder(2 * self._file.stat().st_size)
        try:
            self._back_up(folder / FILE)
            yield folder / FILE
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _back_up(self, path: Path) -> None:
        try:
            with closing(self._connect()) as source, closing(sqlite3.connect(path)) as target:
                source.backup(target)
        except sqlite3.OperationalError as error:
            raise StoreUnavailable(f"{self.path} cannot be copied to {path}: {error}. Free some space.") from error

    def reading(self) -> AbstractContextManager[Connection]:
        """One consistent view, which never blocks a writer."""
        return self._transaction("BEGIN")

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction, which all that this thread reads and writes within the block joins."""
        outer = getattr(self._in_thread, "connection", None)
        # Taking the write lock first lets SQLite wait for it; a reader that turns writer fails at once.
        with self._transaction("BEGIN IMMEDIATE") as connection:
            self._in_thread.connection = connection
            try:
                yield connection
            finally:
                self._in_thread.connection = outer

    def outside_transaction(self, statement: str) -> None:
        """For what SQLite refuses inside one, such as VACUUM."""
        with self._transaction(statement):
            pass

    @contextmanager
    def _transaction(self, opening: str) -> Iterator[Connection]:
        if joined := getattr(self._in_thread, "connection", None):
            yield joined
            return
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(opening)
                yield connection
        except DBAPIError as error:
            code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
            if code in _UNAVAILABLE:
                kind = DiskFull if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) else StoreUnavailable
                raise kind(f"{self.path} {_UNAVAILABLE[code]}, then try again.") from error
            if code == sqlite3.SQLITE_NOTADB:
                raise self._not_ours() from error
            if code == sqlite3.SQLITE_CORRUPT:
                raise InputError(f"{self.path} is damaged. Restore it, or try sqlite3's .recover command.") from error
            raise

    def _connect(self) -> sqlite3.Connection:
        uri = f"{self._file.as_uri()}?{self._access}" if self.exists else ":memory:"
        connection = sqlite3.connect(uri, BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False, uri=True)
        if self._access == _WITH_LOG:
            # This keeps the log's index in memory, where it otherwise needs a file.
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        if self._is_copy:
            # The disk that SQLite would choose for VACUUM's draft may be the full one.
            connection.execute("PRAGMA temp_store = MEMORY")
        connection.execute(f"PRAGMA query_only = {self.read_only}")
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA synchronous = FULL")
        return connection

    def _not_ours(self) -> InputError:
        return InputError(f"{self.path} is not a tunefarm database. Move it away, or choose another --results folder.")

    def _revision(self, connection: Connection) -> str | None:
        if not connection.exec_driver_sql("SELECT count(*) FROM sqlite_master").scalar():
            return None
        if connection.exec_driver_sql("PRAGMA application_id").scalar() != APPLICATION_ID:
            raise self._not_ours()
        revision = str(connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar())
        if not revision.isdecimal() or int(revision) > int(REVISION):
            raise InputError(
                f"{self.path} has format {revision}, from a newer release; this one reads up to {REVISION}. "
                "Upgrade tunefarm."
            )
        return revision

    def _open(self) -> None:
        if self._stored_revision() == REVISION:
            return
        if not self.read_only:
            self._upgrade()
            return
        if self._on_network or not self._upgrade_in_place():
            copy = self._temporary.enter_context(self.copy())
            Database(self.folder, copy=copy).close()
            self._file = copy
            self._access = "mode=rw"
        self._engine.dispose()

    def _upgrade_in_place(self) -> bool:
        try:
            Database(self.folder).close()
        except StoreUnavailable:
            return False
        return True

    def _stored_revision(self) -> str | None:
        if not (self._on_network and self.exists):
            try:
                with self.reading() as connection:
                    return self._revision(connection)
            except StoreUnavailable as error:
                if not self.read_only or _is_locked(error):
                    raise
        # Readers share an index file with writers. A disk that cannot hold it has no writer to take turns with.
        log = self.path.with_name(f"{FILE}-wal")
        self._access = _WITH_LOG if log.exists() and log.stat().st_size else _WITHOUT_LOG
        self._engine.dispose()
        with self.reading() as connection:
            return self._revision(connection)

    def _start_log(self) -> None:
        """This statement is a reader that turns writer, so SQLite does not wait for another that makes the file."""
        deadline = time.monotonic() + BUSY_TIMEOUT_S
        while True:
            try:
                return self.outside_transaction("PRAGMA journal_mode = WAL")
            except StoreUnavailable as error:
                if not _is_locked(error) or time.monotonic() > deadline:
                    raise
            time.sleep(0.01)

    def _keep_earlier(self, revision: str) -> Path:
        kept = earlier_copies(self.folder)[int(revision) - 1]
        try:
            with staging_in(self.folder) as staging:
                self._back_up(staging / FILE)
                copy_access(self.path, staging / FILE)
                return (staging / FILE).replace(kept)
        except OSError as error:
            raise StoreUnavailable(f"its copy, {kept}, cannot be written: {error.strerror}.") from error

    def _upgrade(self) -> None:
        # Imported here because it would double the time that `status` takes.
        from tunefarm.store.migrations import upgrade

        self._start_log()
        kept = None
        try:
            with self.writing() as connection:
                revision = self._revision(connection)
                if revision != REVISION:
                    kept = self._keep_earlier(revision) if revision and not self._is_copy else None
                    connection.exec_driver_sql(f"PRAGMA application_id = {APPLICATION_ID}")
                    upgrade(connection)
        except InputError:
            raise
        except KeyboardInterrupt:
            logging.getLogger(__name__).warning("The upgrade of %s was interrupted; the file is as it was.", self.path)
            raise
        except Exception as error:
            kind = StoreUnavailable if isinstance(error, StoreUnavailable) else TunefarmError
            cause = str(error).partition("\n")[0]
            raise kind(f"{self.path} could not be upgraded to format {REVISION}, and is as it was: {cause}") from error
        if revision:
            with suppress(StoreUnavailable):
                self.outside_transaction("PRAGMA wal_checkpoint(TRUNCATE)")
        if kept:
            logging.getLogger(__name__).warning(
                "%s is now in format %s. The earlier file stays as %s until `tunefarm prune`.",
                self.path,
                REVISION,
                kept.name,
            )
