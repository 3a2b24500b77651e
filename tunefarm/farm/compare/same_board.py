"""One board for as long as a comparison takes, through dropped links and leases that end."""

import time
from collections.abc import Callable
from typing import TypeVar

from tunefarm.boards.session.connect import Place, wait_for_board
from tunefarm.boards.session.fitting import wait_for_board_like
from tunefarm.core.device import Device
from tunefarm.core.errors import BoardLost, BoardRefused
from tunefarm.core.runner import Runner

T = TypeVar("T")

_LEASE_S = 6 * 3600
_TRIES = 3
_BETWEEN_TRIES_S = 1.0


class SameBoard:
    def __init__(self, place: Place, target: Device, say: Callable[[str], None]) -> None:
        self._place, self.say = place, say
        self._runner: Runner | None = wait_for_board_like(place, target, _LEASE_S, say)
        self.board = self._runner.board

    def do(self, step: Callable[[Runner], T]) -> T:
        """Waits for the board for as long as it is away. Raises BoardLost if the step takes it down every time."""
        for _ in range(_TRIES - 1):
            try:
                return self._attempt(step)
            except BoardLost as error:
                self.say(f"{error} Waiting for {self.board.name}; a build there goes on meanwhile.")
        return self._attempt(step)

    def close(self) -> None:
        if self._runner:
            self._runner.close()
        self._runner = None

    def _attempt(self, step: Callable[[Runner], T]) -> T:
        while self._runner is None:
            self._runner = self._reconnected()
        try:
            return step(self._runner)
        except (BoardLost, KeyboardInterrupt):
            self.close()
            raise

    def _reconnected(self) -> Runner | None:
        """The tracker cannot be asked for a given board, but it hands them out in turn."""
        try:
            runner = wait_for_board(self._place, lease_s=_LEASE_S, say=self.say)
        except BoardRefused:
            runner = None
        if runner and runner.board.identity == self.board.identity:
            return runner
        if runner:
            runner.close()
        time.sleep(_BETWEEN_TRIES_S)
        return None
