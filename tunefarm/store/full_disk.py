"""Changing a database whose disk has no room for SQLite's log.

The change is made to a copy on another disk, which is then written over the file. Meanwhile a symbolic link beside the
file, which takes no room, points at the copy. So whoever opens the database after a kill can finish the writing.
"""

import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from tunefarm.core.errors import StoreUnavailable
from tunefarm.core.staging import replacing
from tunefarm.store.disks import free_bytes, scratch_folder

_LOG = "-wal"
_INDEX = "-shm"
_LINK = "-pending"
_COPY = "-new"
_MARGIN_BYTES = 1 << 20


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _stored_bytes(path: Path) -> int:
    files = (path, _beside(path, _LOG), _beside(path, _INDEX))
    return sum(file.stat().st_size for file in files if file.exists())


def _write_back(path: Path, file: IO[bytes]) -> None:
    """`file` is `path`, locked."""
    link = _beside(path, _LINK)
    copy = path.parent / link.readlink()
    with copy.open("rb") as source:
        # The link may have come with a folder from elsewhere, or another user may have made its file after a restart.
        if copy.name != path.name + _COPY or os.fstat(source.fileno()).st_uid != link.lstat().st_uid:
            raise FileNotFoundError(copy)
        for suffix in (_LOG, _INDEX):
            _beside(path, suffix).unlink(missing_ok=True)
        file.seek(0)
        shutil.copyfileobj(source, file)
    file.truncate()
    os.fsync(file.fileno())
    link.unlink()
    _sync(path.parent)
    copy.unlink()
    with suppress(OSError):
        copy.parent.rmdir()


def finish_write_back(path: Path) -> None:
    """Comes before any other use of the database. It waits for a process that is still writing."""
    link = _beside(path, _LINK)
    if not link.is_symlink():
        return
    try:
        with path.open("r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            if link.is_symlink():
                _write_back(path, file)
    except FileNotFoundError as error:
        raise StoreUnavailable(
            f"{path} was being rewritten from a copy, which is gone, so it may be damaged. Restore it from a backup, "
            f"or check it with sqlite3's `PRAGMA integrity_check`. Then delete {link}."
        ) from error
    except OSError as error:
        raise _unfinished(path, error) from error


def _unfinished(path: Path, error: OSError) -> StoreUnavailable:
    return StoreUnavailable(f"{path} cannot be rewritten: {error.strerror}. Mend that, and run this again.")


def _place_for_copy(path: Path, file: IO[bytes]) -> Path | None:
    try:
        # Every SQLite connection holds a lock on a part of the file for as long as it is open.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Shrinking the copy needs as much again for its log.
        return scratch_folder(2 * _stored_bytes(path) + _MARGIN_BYTES) / (path.name + _COPY)
    except (BlockingIOError, StoreUnavailable):
        return None


def _make_fit(copy: Path, room_bytes: int) -> None:
    if copy.stat().st_size > room_bytes:
        with closing(sqlite3.connect(copy)) as connection:
            connection.execute("VACUUM")
    if (lacking := copy.stat().st_size - room_bytes) > 0:
        raise StoreUnavailable(f"The disk is full, and the database needs {lacking:,} bytes more. Free that much.")


def _point_at(copy: Path, path: Path) -> None:
    """If the change has made room, the copy moves to this disk first, since its own may not outlast a power cut."""
    nearby = _beside(path, _COPY)
    size_bytes = copy.stat().st_size
    growth_bytes = max(0, size_bytes - path.stat().st_size)
    if free_bytes(path.parent) > size_bytes + growth_bytes + _MARGIN_BYTES:
        with replacing(nearby, mode=0o600) as file, copy.open("rb") as source:
            shutil.copyfileobj(source, file)
        _beside(path, _LINK).symlink_to(nearby.name)
    else:
        _sync(copy.parent)
        _beside(path, _LINK).symlink_to(copy)
    _sync(path.parent)


@contextmanager
def _written_back(path: Path, file: IO[bytes], copy: Path) -> Iterator[None]:
    try:
        with copy.open("wb") as target:
            shutil.copyfileobj(file, target)
        with suppress(FileNotFoundError):
            shutil.copyfile(_beside(path, _LOG), _beside(copy, _LOG))
        yield
        _make_fit(copy, _stored_bytes(path) + free_bytes(path.parent))
        _point_at(copy, path)
        _write_back(path, file)
    except OSError as error:
        raise _unfinished(path, error) from error
    finally:
        if os.path.realpath(_beside(path, _LINK)) != os.path.realpath(copy):
            shutil.rmtree(copy.parent, ignore_errors=True)


@contextmanager
def copy_if_cramped(path: Path) -> Iterator[Path | None]:
    """A copy of the database, which replaces it if the block ends well. This process must not have it open.

    None if its disk has room, if another process has it open, or if no other disk has room.
    """
    finish_write_back(path)
    if not os.access(path, os.W_OK) or free_bytes(path.parent) > _stored_bytes(path) + _MARGIN_BYTES:
        yield None
        return
    with path.open("r+b") as file:
        if copy := _place_for_copy(path, file):
            with _written_back(path, file, copy):
                yield copy
            return
    yield None
