"""One daemon a results folder."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunefarm.core.errors import TunefarmError
from tunefarm.store.ownership import try_lock

_LOCK = "daemon.lock"
_GLANCE_S = 0.5


def daemon_runs(results: Path) -> bool:
    try:
        with (results / _LOCK).open("rb") as file:
            return not try_lock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


@contextmanager
def sole_daemon(results: Path) -> Iterator[None]:
    with (results / _LOCK).open("ab") as file:
        # Waits out a glance by `daemon_runs`.
        deadline = time.monotonic() + _GLANCE_S
        while not try_lock(file):
            if time.monotonic() > deadline:
                raise TunefarmError(f"A daemon is already running on {results}. Use it, or choose another --results.")
            time.sleep(0.02)
        yield
