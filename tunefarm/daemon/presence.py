"""One daemon a results folder."""

from contextlib import AbstractContextManager
from pathlib import Path

from tunefarm.core.errors import TunefarmError
from tunefarm.core.locks import holding, is_held

_LOCK = "daemon.lock"
_PATIENCE_S = 0.5


def daemon_runs(results: Path) -> bool:
    return is_held(results / _LOCK)


def sole_daemon(results: Path) -> AbstractContextManager[None]:
    taken = TunefarmError(f"A daemon is already running on {results}. Use it, or choose another --results.")
    return holding([results / _LOCK], lambda waited_s: taken if waited_s > _PATIENCE_S else None)
