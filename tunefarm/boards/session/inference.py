"""A bundle on a board, for as many pictures as come."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from tunefarm.boards.session import connect
from tunefarm.boards.session.fitting import wait_for_fitting_board
from tunefarm.core.arrays import Array
from tunefarm.core.errors import BoardLost
from tunefarm.core.runner import BundleRun, Runner

_LEASE_S = 600.0
_RENEW_BELOW_S = 120.0
_TRIES_A_FRAME = 3


class BoardInference:
    """Runs a bundle on a leased board. A video can outlast a lease, or a board, so it takes another as needed."""

    def __init__(self, place: connect.Place, bundle: Path, say: Callable[[str], None]) -> None:
        self._place, self._bundle, self._say = place, bundle, say
        self._runner: Runner | None = None
        self._leased_by = os.getpid()
        self.simulated = False

    def infer(self, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        return self.run(inputs, 0).outputs

    def run(self, inputs: Mapping[str, Array], repeat: int) -> BundleRun:
        for _ in range(_TRIES_A_FRAME - 1):
            try:
                return self._leased().run_bundle(self._bundle, inputs, repeat)
            except BoardLost as error:
                self._say(f"{error} Trying the frame again.")
                self.close()
        return self._leased().run_bundle(self._bundle, inputs, repeat)

    def _leased(self) -> Runner:
        if self._runner and self._leased_by != os.getpid():
            self._say("The process that forked this one keeps its board, so this one needs another.")
            self.close()
        if self._runner and self._runner.lease_left_s() < _RENEW_BELOW_S:
            self.close()
        if self._runner is None:
            self._runner = wait_for_fitting_board(self._place, self._bundle, _LEASE_S, self._say)
            self._leased_by = os.getpid()
            self.simulated |= self._runner.board.device.simulated
        return self._runner

    def close(self) -> None:
        """A forked child shares its parent's socket, which it must neither use nor shut down."""
        if self._runner and self._leased_by == os.getpid():
            self._runner.close()
        self._runner = None
