"""Writing files whole or not at all: each is made in a hidden folder beside its place, and then renamed."""

import errno
import fcntl
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from tunefarm.core.locks import is_held

_PREFIX = ".tunefarm-export-"
_LOCK, _REPLACED = "lock", "replaced"
_UNLOCKED_AGE_S = 3600
"""A folder with no lock is just being made, or is from a release that took none."""
_MOST_LINKS = 40


def set_aside(staging: Path, target: Path) -> Path:
    """Where `target` may wait for its successor. If the process is killed meanwhile, a later one puts it back."""
    (staging / _REPLACED).mkdir()
    return staging / _REPLACED / target.name


def _clear_if_abandoned(folder: Path) -> None:
    lock = folder / _LOCK
    if is_held(lock) if lock.exists() else time.time() - folder.stat().st_mtime < _UNLOCKED_AGE_S:
        return
    for old in (folder / _REPLACED).glob("*"):
        if not (folder.parent / old.name).exists():
            old.rename(folder.parent / old.name)
    shutil.rmtree(folder)


@contextmanager
def staging_in(parent: Path) -> Iterator[Path]:
    """It first clears those that killed processes left there."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if not folder.is_symlink():
                _clear_if_abandoned(folder)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as name, Path(name, "locking").open("wb") as lock:
        # Some network file systems have no locks, and age must do there.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            Path(name, "locking").rename(Path(name, _LOCK))
        yield Path(name)


def _descriptor(path: Path) -> int | None:
    """The open file of this process that `path` stands for, as /dev/stdout and /dev/fd/63 do."""
    for _ in range(_MOST_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        if found := re.fullmatch(rf"{os.path.realpath('/proc/self')}/fd/(\d+)", str(path)):
            return int(found[1])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device or an open descriptor, which is written to and never replaced."""
    return _descriptor(path) is not None or (os.path.exists(path) and not (path.is_file() or path.is_dir()))


def copy_access(old: Path, new: Path) -> None:
    """Gives `new` the owner and the mode of `old`, as far as this user and the file system allow."""
    with suppress(FileNotFoundError):
        found = old.stat()
        for owner in ((-1, found.st_gid), (found.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, *owner)
        with suppress(OSError):
            new.chmod(stat.S_IMODE(found.st_mode))


@contextmanager
def replacing(path: Path, mode: int | None = None) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` if the block ends well. A symbolic link is followed, and stays.

    It keeps the earlier file's owner, and its mode unless `mode` is given. Failures are OSErrors.
    """
    if is_stream(path):
        descriptor = _descriptor(path)
        with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    with staging_in(target.parent) as staging:
        draft = staging / "new"
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        copy_access(target, draft)
        if mode is not None:
            draft.chmod(mode)
        draft.replace(target)
