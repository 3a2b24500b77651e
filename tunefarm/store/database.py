"""Opening a results folder's database, and the one place that owns transactions and their errors."""

import logging
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Literal, Self

from sqlalchemy import Connection, QueuePool, create_engine
from sqlalchemy.exc import DBAPIError

from tunefarm.core.errors import InputError, StoreUnavailable, TunefarmError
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


class Database:
    """Safe to share between threads. `create` makes a missing database; otherwise a missing one reads as empty."""

    def __init__(self, folder: Path, mode: Literal["read", "write", "create"] = "write") -> None:
        self.folder = folder.absolute()
        self.path = self.folder / FILE
        if mode == "create":
            try:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"The results folder {folder} cannot be made: {error.strerror}.") from error
        self.exists = mode == "create" or (self.path.exists() and self.path.stat().st_size > 0)
        self._read_only = mode == "read" and self.exists
        # With mode=ro, the last reader could not delete the log and its index as it leaves.
        self._file, self._access = self.path, "mode=rw" if self._read_only else "mode=rwc"
        self._copy: tempfile.TemporaryDirectory[str] | None = None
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
        if self._copy:
            self._copy.cleanup()

    def copy(self) -> tempfile.TemporaryDirectory[str]:
        """A temporary folder that holds the database as it is now."""
        try:
            folder = tempfile.TemporaryDirectory(prefix="tunefarm-")
            with closing(self._connect()) as source, closing(sqlite3.connect(Path(folder.name, FILE))) as target:
                source.backup(target)
        except (OSError, sqlite3.OperationalError) as error:
            raise StoreUnavailable(
                f"A temporary copy of {self.path} cannot be made: {error}. Set TMPDIR to a folder with room for it."
            ) from error
        return folder

    def reading(self) -> AbstractContextManager[Connection]:
        """One consistent view, which never blocks a writer."""
        return self._transaction("BEGIN")

    def writing(self) -> AbstractContextManager[Connection]:
        # Taking the write lock first lets SQLite wait for it; a reader that turns writer fails at once.
        return self._transaction("BEGIN IMMEDIATE")

    @contextmanager
    def atomically(self) -> Iterator[Connection]:
        """One transaction, which all that this thread reads and writes within the block joins."""
        with self.writing() as connection:
            self._in_thread.connection = connection
            try:
                yield connection
            finally:
                self._in_thread.connection = None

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
                raise StoreUnavailable(f"{self.path} {_UNAVAILABLE[code]}, then try again.") from error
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
        connection.execute(f"PRAGMA query_only = {self._read_only}")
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
        if not self._read_only:
            self._upgrade()
            return
        try:
            Database(self.folder).close()
        except StoreUnavailable:
            self._copy = self.copy()
            Database(Path(self._copy.name)).close()
            self._file, self._access = Path(self._copy.name, FILE), "mode=rw"
        self._engine.dispose()

    def _stored_revision(self) -> str | None:
        try:
            with self.reading() as connection:
                return self._revision(connection)
        except StoreUnavailable as error:
            if not self._read_only or _is_locked(error):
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

    def _upgrade(self) -> None:
        # Imported here because it would double the time that `status` takes.
        from tunefarm.store.migrations import upgrade

        self._start_log()
        try:
            with self.writing() as connection:
                if self._revision(connection) != REVISION:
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
