"""One lease of one board: taking work until it is lost or has to be given back."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from tunefarm.core.errors import BoardLost, BoardRefused, Untrusted
from tunefarm.core.runner import MeasureRequest, Runner
from tunefarm.farm.fleet.admitted_board import AdmittedBoard
from tunefarm.farm.fleet.board_work import BoardWork, Followup, raising
from tunefarm.farm.fleet.members import Members

_MARGIN_S = 15.0
_MAKE_WAY_S = 0.5
_STOP_CHECK_S = 0.2


@dataclass
class WorkQueue:
    """The work that waits for any of a job's boards, and the way back for its results."""

    inbox: "queue.SimpleQueue[Followup]"
    stop: threading.Event
    waiting: "queue.SimpleQueue[BoardWork]" = field(default_factory=queue.SimpleQueue)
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
        self.inbox.put(raising(error))

    def has_trusted_board(self) -> bool:
        return any(runner.board.trusted for runner in tuple(self.admitted))


class Lease:
    def __init__(self, runner: Runner, members: Members, work_queue: WorkQueue) -> None:
        self._runner, self._members, self._queue = runner, members, work_queue

    def work(self, keep: Callable[[], bool]) -> str:
        """Returns why the board was lost, or nothing if it was given back."""
        board = self._runner.board
        try:
            leased = self._members.admit(self._runner)
            self._queue.admitted.add(self._runner)
            while keep() and not self._queue.stop.is_set() and self._runner.lease_left_s() > _MARGIN_S:
                try:
                    work = self._queue.waiting.get(timeout=_STOP_CHECK_S)
                except queue.Empty:
                    continue
                if not self._fits(work):
                    self._queue.waiting.put(work)
                    break
                self._serve(leased, work)
        except BoardLost as error:
            if not self._queue.stop.is_set():
                return self._members.lost(board, str(error))
        except BoardRefused as error:
            if self._runner in self._queue.admitted:
                self._members.turned_down(board, str(error))
            raise
        self._members.released(board)
        return ""

    def _fits(self, work: BoardWork) -> bool:
        # Work that outlasts its lease looks like a lost board, so each loss gives it more room.
        needed_s = work.timeout_s * (1 + work.strikes) + _MARGIN_S
        if self._runner.lease_left_s() >= needed_s:
            return True
        self._queue.lease_s = max(self._queue.lease_s, needed_s + 2 * _MARGIN_S)
        return False

    def _serve(self, leased: AdmittedBoard, work: BoardWork) -> None:
        """Once a board is lost during some work, further losses count only right after a kernel that worked."""
        work_queue, control = self._queue, self._queue.control
        counts = not work.strikes
        try:
            if work.strikes and control:
                leased.measure(control)
                leased.health.losses = 0
                counts = True
            followup = work.run(leased)
        except BoardLost as error:
            work.strikes += counts
            if work.strikes >= work.tries and not work_queue.stop.is_set():
                work_queue.finish(work.give_up(self._runner.board, str(error)))
            else:
                work_queue.waiting.put(work)
            raise
        except Untrusted as error:
            self._pass_on(work, error)
            return
        except BoardRefused:
            work_queue.waiting.put(work)
            raise
        leased.health.losses = 0
        work_queue.control = leased.proven or control
        work_queue.finish(followup)

    def _pass_on(self, work: BoardWork, error: Untrusted) -> None:
        """Work that needs the user's weights goes to a trusted board. With none, the job's thread gets the error."""
        if self._queue.has_trusted_board():
            self._queue.waiting.put(work)
            self._queue.stop.wait(_MAKE_WAY_S)
        else:
            self._queue.finish(raising(error))
