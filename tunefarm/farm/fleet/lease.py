"""One lease of one board: taking orders until it is lost or has to be given back."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from tunefarm.core.errors import BoardLost, BoardRefused
from tunefarm.core.runner import MeasureRequest, Runner
from tunefarm.farm.fleet.board_work import BoardWork, Followup
from tunefarm.farm.fleet.drift import AdmittedBoard
from tunefarm.farm.fleet.members import Members

_MARGIN_S = 15.0


@dataclass
class WorkQueue:
    """What a job's boards share."""

    inbox: "queue.SimpleQueue[Followup]"
    stop: threading.Event
    orders: "queue.SimpleQueue[BoardWork]" = field(default_factory=queue.SimpleQueue)
    lease_s: float = 120.0
    """Also the longest that a stock server stays taken after this host has vanished."""
    control: MeasureRequest | None = None
    """Real work that is known to be harmless."""
    unfinished: int = 0
    admitted: set[Runner] = field(default_factory=set)

    def finish(self, followup: Followup) -> None:
        def counted() -> None:
            self.unfinished -= 1
            followup()

        self.inbox.put(counted)

    def fail(self, error: Exception) -> None:
        def reraise() -> None:
            raise error

        self.inbox.put(reraise)


class Lease:
    def __init__(self, runner: Runner, members: Members, desk: WorkQueue) -> None:
        self._runner, self._roster, self._desk = runner, members, desk

    def work(self, keep: Callable[[], bool]) -> str:
        """Returns why the board was lost, or nothing if it was given back."""
        board = self._runner.board
        try:
            bench = self._roster.admit(self._runner)
            self._desk.admitted.add(self._runner)
            while keep() and not self._desk.stop.is_set() and self._runner.lease_left_s() > _MARGIN_S:
                try:
                    order = self._desk.orders.get(timeout=0.2)
                except queue.Empty:
                    continue
                if not self._fits(order):
                    self._desk.orders.put(order)
                    break
                self._serve(bench, order)
        except BoardLost as error:
            if not self._desk.stop.is_set():
                return self._roster.lost(board, str(error))
        except BoardRefused as error:
            if self._runner in self._desk.admitted:
                self._roster.turned_down(board, str(error))
            raise
        self._roster.released(board)
        return ""

    def _fits(self, order: BoardWork) -> bool:
        # An order that outlasts its lease looks like a lost board, so each loss gives it more room.
        needed_s = order.timeout_s * (1 + order.strikes) + _MARGIN_S
        if self._runner.lease_left_s() >= needed_s:
            return True
        self._desk.lease_s = max(self._desk.lease_s, needed_s + 2 * _MARGIN_S)
        return False

    def _serve(self, bench: AdmittedBoard, order: BoardWork) -> None:
        """A first loss makes an order a suspect. Later ones count only if the board has just survived other work."""
        desk, control = self._desk, self._desk.control
        counts = not order.strikes
        try:
            if order.strikes and control:
                bench.measure(control)
                bench.health.losses = 0
                counts = True
            followup = order.run(bench)
        except BoardLost as error:
            order.strikes += counts
            if order.strikes >= order.tries and not desk.stop.is_set():
                desk.finish(order.give_up(self._runner.board, str(error)))
            else:
                desk.orders.put(order)
            raise
        except BoardRefused:
            desk.orders.put(order)
            raise
        bench.health.losses = 0
        desk.control = bench.proven or control
        desk.finish(followup)
