"""How long work on the host, such as a calibration, tells its progress."""

from collections.abc import Callable

Steps = Callable[[str, int, int], None]
"""Is told what is being done, how many of its steps are done, and of how many."""


def unwatched(what: str, done: int, total: int) -> None:
    pass
