"""Leasing a board that a bundle fits, where a key has boards of several kinds."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tunefarm.boards.catalog.fit import misfit
from tunefarm.boards.session import connect
from tunefarm.boards.tvm_rpc import tracker
from tunefarm.bundle import read_graph, target_of
from tunefarm.core.address import DEFAULT_TRACKER
from tunefarm.core.device import Device
from tunefarm.core.errors import NoBoard
from tunefarm.core.runner import Runner

_BETWEEN_TRIES_S = 0.2


def _board_count(place: connect.Place) -> int:
    """With the one that is held just now. TVM's own proxy does not say how many boards are behind it."""
    if not place.server:
        with suppress(NoBoard):
            queue = tracker.summary(place.tracker or DEFAULT_TRACKER).get(place.key or "", tracker.Queue())
            return max(sum(server.boards for server in queue.servers), queue.free + 1)
    return 1


def wait_for_fitting_board(place: connect.Place, bundle: Path, lease_s: float, say: Callable[[str], None]) -> Runner:
    return wait_for_board_like(place, target_of(read_graph(bundle)), lease_s, say)


def wait_for_board_like(place: connect.Place, target: Device, lease_s: float, say: Callable[[str], None]) -> Runner:
    """If no board of the key fits, it gives the last, which may yet run the bundle or else says why it cannot."""
    passed_over: set[str] = set()
    refusals: Counter[str] = Counter()
    while True:
        runner = connect.wait_for_board(place, lease_s=lease_s, say=say, refusals=refusals)
        board = runner.board
        difference = misfit(target, board.device)
        if not difference or len(passed_over | {board.identity}) + len(refusals) >= _board_count(place):
            return runner
        runner.close()
        if board.identity in passed_over:
            time.sleep(_BETWEEN_TRIES_S)
        else:
            passed_over.add(board.identity)
            say(f"Board {board.name} is passed over: {difference}. Waiting for another.")
