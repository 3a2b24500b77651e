"""Sharing this machine's cores between the jobs of one results folder.

Builds draw on one budget of slots, and a board that is this machine is timed with nothing of ours building. File
locks do both, across processes, and vanish with a process that dies.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from tunefarm.core.config import farm_config
from tunefarm.core.locks import holding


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
                held.enter_context(self._any_of(["busy"], shared=True))
            yield

    @contextmanager
    def timing(self) -> Iterator[None]:
        with ExitStack() as held:
            with self._any_of(["turnstile"]):
                held.enter_context(self._any_of(["busy"]))
            yield

    def _any_of(self, names: Sequence[str], shared: bool = False) -> AbstractContextManager[None]:
        paths = [self._folder / name for name in names]
        return holding(paths, lambda _: CancelledError() if self._stop.is_set() else None, shared)
