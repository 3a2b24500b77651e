"""How carefully a kernel or a model is timed, as pure decisions."""

import math

from tunefarm.core.runner import Timing
from tunefarm.core.settings import JobSettings

_CONTENDER = 1.25
_LONG_RUN_MS = 500.0
"""A run this long averages out its own noise."""
_SLOWER_THAN_DEFAULT = 10
_FINALISTS_MS = 2000.0
_MOST_ROUNDS = 5
_TURN_MS = 300.0
_MOST_RUNS = 150
_FEWEST_TURNS, _MOST_TURNS = 5, 12
_WHOLE_MODEL_S = 30.0


def timing(settings: JobSettings, best_ms: float, drift: float) -> Timing:
    """One short run drops a clear loser; only a contender is repeated."""
    return Timing(settings.repeats, settings.min_sample_ms, min(_LONG_RUN_MS, best_ms * drift * _CONTENDER))


def timeout_s(settings: JobSettings, default_ms: float | None) -> float:
    """A task's default has no earlier timing to go by, so it gets a generous wait; its candidates then follow it."""
    if default_ms is None:
        return 6 * settings.run_timeout
    sampling_ms = settings.repeats * (settings.min_sample_ms + min(_LONG_RUN_MS, default_ms))
    return max(settings.run_timeout, (_SLOWER_THAN_DEFAULT * default_ms + 2 * sampling_ms) / 1000)


def finalist_rounds(settings: JobSettings, finalists_ms: list[float]) -> int:
    """How often finalists are timed in turn. Zero where there is no contest, or runs are too long for luck."""
    round_ms = sum(latency_ms + max(latency_ms, settings.min_sample_ms) for latency_ms in finalists_ms)
    if len(finalists_ms) < 2 or min(finalists_ms) >= _LONG_RUN_MS / 2:
        return 0
    return max(3, min(_MOST_ROUNDS, math.floor(_FINALISTS_MS / round_ms)))


def runs_in_a_turn(model_ms: float) -> tuple[int, int]:
    """Of a whole model, after its checked run: those that only warm the board up, and those that are timed."""
    runs = max(1, min(_MOST_RUNS, math.floor(_TURN_MS / max(model_ms, 1e-3))))
    return runs // 3, runs - runs // 3


def enough_turns(turns: int, spent_s: float) -> bool:
    """Never by what the turns showed, since stopping at a good moment would bias the interval."""
    return turns >= _MOST_TURNS or (turns >= _FEWEST_TURNS and spent_s >= _WHOLE_MODEL_S)
