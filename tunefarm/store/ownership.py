"""Which process drives a job. The kernel drops a file lock when its holder dies, so nothing is ever left stale."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from tunefarm.core.errors import JobConflict
from tunefarm.core.records import Job

_HANDOVER_S = 3.0


def try_lock(file: IO[bytes], mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _lock_path(folder: Path) -> Path:
    return folder / "owner.lock"


def is_owned(folder: Path) -> bool:
    try:
        with _lock_path(folder).open("rb") as file:
            return not try_lock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


@contextmanager
def owning(job: Job) -> Iterator[None]:
    job.folder.mkdir(parents=True, exist_ok=True)
    with _lock_path(job.folder).open("ab") as file:
        # Waits out a glance by `is_owned`, and an owner that has just been told to pause.
        deadline = time.monotonic() + _HANDOVER_S
        while not try_lock(file):
            if time.monotonic() > deadline:
                raise JobConflict(f"Job {job.name} is being run by another process. Watch it with `tunefarm status`.")
            time.sleep(0.02)
        yield
