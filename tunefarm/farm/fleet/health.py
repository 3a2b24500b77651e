"""Verdicts on boards, as pure decisions: how fast one is running, and whether to keep using it."""

import math
from dataclasses import dataclass

_DRIFT_BAND = 1.2
_LOSSES_IN_A_ROW = 3
_FIRST_REST_S = 10.0
_LONGEST_REST_S = 600.0


def has_drifted(level: float, reading: float) -> bool:
    """Small changes are noise, and correcting for them would only add that noise to every trial.

    A reading that is nearer the norm than the level counts too, or a passing disturbance would leave its mark.
    """
    return abs(math.log(reading / level)) > min(math.log(_DRIFT_BAND), abs(math.log(reading)))


def next_level(level: float, first: float, second: float) -> float:
    """The drift to use after two readings of the reference kernel, each as a multiple of its norm."""
    if not (has_drifted(level, first) and has_drifted(level, second)) or (first > level) != (second > level):
        return level
    reading = min(first, second)
    return reading if has_drifted(1.0, reading) else 1.0


@dataclass
class BoardHealth:
    """One board's record within a job."""

    drift: float = 1.0
    losses: int = 0
    """Connections lost since it last finished a candidate."""
    resting_until_s: float = 0.0

    def note_loss(self, now_s: float) -> float | None:
        """The seconds for which to set the board aside, if it has come to that."""
        self.losses += 1
        if self.losses < _LOSSES_IN_A_ROW:
            return None
        rest_s = min(_LONGEST_REST_S, _FIRST_REST_S * 2.0 ** min(10, self.losses - _LOSSES_IN_A_ROW))
        self.resting_until_s = now_s + rest_s
        return rest_s
