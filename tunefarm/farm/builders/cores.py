"""Sharing this machine's cores between the jobs of one results folder.

Builds draw on one budget of slots, and a board that is this machine is timed with nothing of ours building. File
locks do both, across processes, and vanish with a process that dies.
"""

import fcntl
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tunefarm.core.config import farm_config
from tunefarm.store.ownership import try_lock

_POLL_S = 0.01


def default_builders() -> int:
    return farm_config().builders or len(os.sched_getaffinity(0))


class HostCores:
    def __init__(self, results: Path, slots: int, stop: threading.Event) -> None:
        self._folder = results / "locks"
        self._folder.mkdir(exist_ok=True)
        self._slots = [f"builder-{number}" for number in range(slots)]
        self._stop = stop

    @contextmanager
    def building(self) -> Iterator[None]:
        with ExitStack() as held:
            # Whoever holds the turnstile is next, so a job that never stops building starves nobody.
            with self._any_of(["turnstile"]):
                held.enter_context(self._any_of(self._slots))
                held.enter_context(self._any_of(["busy"], fcntl.LOCK_SH))
            yield

    @contextmanager
    def timing(self) -> Iterator[None]:
        with ExitStack() as held:
            with self._any_of(["turnstile"]):
                held.enter_context(self._any_of(["busy"]))
            yield

    @contextmanager
    def _any_of(self, names: Sequence[str], mode: int = fcntl.LOCK_EX) -> Iterator[None]:
        with ExitStack() as opened:
            files = [opened.enter_context((self._folder / name).open("ab")) for name in names]
            while not any(try_lock(file, mode) for file in files):
                if self._stop.wait(_POLL_S):
                    raise CancelledError
            yield
