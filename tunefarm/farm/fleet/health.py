"""Whether to keep using a board, as a pure decision."""

from dataclasses import dataclass

_LOSSES_IN_A_ROW = 3
_FIRST_REST_S = 10.0
_LONGEST_REST_S = 600.0


@dataclass
class BoardHealth:
    """One board's record within a job."""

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
