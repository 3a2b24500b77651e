"""How carefully a kernel or a model is timed, as pure decisions."""

import math

from tunefarm.core.runner import Timing
from tunefarm.core.settings import JobSettings

_CONTENDER = 1.25
_LONG_RUN_MS = 500.0
"""A run this long averages out its own noise."""
_SLOWER_THAN_DEFAULT = 10
_FINALISTS_MS = 2000.0
_FINALISTS, _MOST_ROUNDS = 5, 5
_TURN_MS = 300.0
_MOST_RUNS = 150
_FEWEST_TURNS, _MOST_TURNS = 5, 12
_WHOLE_MODEL_S = 30.0
_TRANSFER_S = 30
_FEWEST_ROUNDS, _MOST_LINEUP_ROUNDS = 3, 8
_LINEUPS_S = 12.0
_TRIALS_WORTH_LINEUPS = 50
_TRIALS_A_MERGE = 8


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


def turns_limit_s(turns: int, runs: int, model_ms: float) -> float:
    """What so many turns of a whole model should never exceed, with the sending of their bundles."""
    return turns * (_TRANSFER_S + 2 * (1 + runs) * model_ms / 1000)


def worth_lineups(trials: int) -> bool:
    """Whether finalists are compared inside the whole model. That would be most of a very short job."""
    return trials >= _TRIALS_WORTH_LINEUPS


def merges_worth_trying(trials: int) -> int:
    """Each costs about as much as a few trials."""
    return trials // _TRIALS_A_MERGE if worth_lineups(trials) else 0


def runs_in_a_lineup(model_ms: float) -> tuple[int, int]:
    """Those that warm the board up, and the rounds of the profile, each of which is two runs."""
    warming, timed = runs_in_a_turn(model_ms)
    return max(1, warming // 2), max(1, timed // 4)


def enough_rounds(rounds: int, spent_s: float) -> bool:
    return rounds >= _MOST_LINEUP_ROUNDS or (rounds >= _FEWEST_ROUNDS and spent_s >= _LINEUPS_S)


def last_phase_s(settings: JobSettings, tasks_ms: list[float], trials: int) -> float:
    """Roughly what the finalists and the whole model take, from each task's best time."""
    total_s = _WHOLE_MODEL_S + 2 * _LINEUPS_S * worth_lineups(trials)
    for best_ms in sorted(tasks_ms, reverse=True)[:trials]:
        runs = _FINALISTS * (1 + finalist_rounds(settings, [best_ms] * _FINALISTS))
        total_s += runs * 3 * (best_ms + settings.min_sample_ms) / 1000
    return total_s


def enough_turns(turns: int, spent_s: float) -> bool:
    """Never by what the turns showed, since stopping at a good moment would bias the interval."""
    return turns >= _MOST_TURNS or (turns >= _FEWEST_TURNS and spent_s >= _WHOLE_MODEL_S)
