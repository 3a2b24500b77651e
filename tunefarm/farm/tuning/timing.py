"""How carefully a kernel is timed, as pure decisions."""

import math

from tunefarm.core.runner import Timing
from tunefarm.core.settings import JobSettings

_CONTENDER = 1.25
_LONG_RUN_MS = 500.0
"""A run this long averages out its own noise."""
_SLOWER_THAN_DEFAULT = 10
_PLAYOFF_MS = 2000.0
_MOST_ROUNDS = 5


def timing(settings: JobSettings, best_ms: float, drift: float) -> Timing:
    """One short run drops a clear loser; only a contender is repeated."""
    return Timing(settings.repeats, settings.min_sample_ms, min(_LONG_RUN_MS, best_ms * drift * _CONTENDER))


def timeout_s(settings: JobSettings, baseline_ms: float | None) -> float:
    """A task's default has no baseline to go by, so it gets a generous wait; its candidates then follow it."""
    if baseline_ms is None:
        return 6 * settings.run_timeout
    sampling_ms = settings.repeats * (settings.min_sample_ms + min(_LONG_RUN_MS, baseline_ms))
    return max(settings.run_timeout, (_SLOWER_THAN_DEFAULT * baseline_ms + 2 * sampling_ms) / 1000)


def playoff_rounds(settings: JobSettings, finalists_ms: list[float]) -> int:
    """How often finalists are timed in turn. Zero where there is no contest, or runs are too long for luck."""
    round_ms = sum(latency_ms + max(latency_ms, settings.min_sample_ms) for latency_ms in finalists_ms)
    if len(finalists_ms) < 2 or min(finalists_ms) >= _LONG_RUN_MS / 2:
        return 0
    return max(3, min(_MOST_ROUNDS, math.floor(_PLAYOFF_MS / round_ms)))
