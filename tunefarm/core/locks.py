"""File locks between this machine's processes. The kernel drops one when its holder dies, so none is ever stale."""

import fcntl
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

_POLL_S = 0.01


def _try_lock(file: IO[bytes], shared: bool) -> bool:
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_held(path: Path) -> bool:
    """It takes the lock for an instant, so whoever wants that lock must be willing to wait a little."""
    try:
        with path.open("rb") as file:
            return not _try_lock(file, shared=True)
    except FileNotFoundError:
        return False


@contextmanager
def holding(
    paths: Sequence[Path], give_up: Callable[[float], Exception | None] = lambda _: None, shared: bool = False
) -> Iterator[None]:
    """Holds the first of the locks to be free. `give_up` is told the seconds waited, and may give an error to raise."""
    started = time.monotonic()
    with ExitStack() as opened:
        files = [opened.enter_context(path.open("ab")) for path in paths]
        while not any(_try_lock(file, shared) for file in files):
            if error := give_up(time.monotonic() - started):
                raise error
            time.sleep(_POLL_S)
        yield
