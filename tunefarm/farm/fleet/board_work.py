"""Work that is ready for a board."""

from collections.abc import Callable
from dataclasses import dataclass

from tunefarm.core.runner import Board
from tunefarm.farm.fleet.admitted_board import AdmittedBoard

Followup = Callable[[], None]
"""Runs in the job's own thread, which alone touches the search."""


def raising(error: Exception) -> Followup:
    """Ends the job's present work with an error from a board's thread."""

    def followup() -> None:
        raise error

    return followup


@dataclass
class BoardWork:
    run: Callable[[AdmittedBoard], Followup]
    """Runs in the board's thread, and stores what it measured before it returns."""
    give_up: Callable[[Board, str], Followup]
    """Called when it has taken a healthy board down `tries` times."""
    timeout_s: float
    tries: int = 4
    strikes: int = 0
