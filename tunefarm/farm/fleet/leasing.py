"""A job's boards: leasing as many as its key has, replacing the lost ones, and giving others their turn."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from datetime import datetime

from tunefarm.boards.session.connect import Place, connect
from tunefarm.boards.tvm_rpc import tracker
from tunefarm.core.errors import BoardLost, BoardRefused, NoBoard
from tunefarm.core.runner import Runner
from tunefarm.farm.fleet.board_work import BoardWork, Followup
from tunefarm.farm.fleet.lease import Lease, WorkQueue
from tunefarm.farm.fleet.members import Members

_SURVEY_S = 0.5
_SHUNNED_S = 5.0
_QUEUE_S = 10.0
_TURN_S = 10.0
"""For each step of priority: how long a job keeps a board while somebody else queues for one."""


class Fleet:
    """`connector` stands in for the network in tests and in the scale benchmark."""

    def __init__(
        self,
        place: Place,
        members: Members,
        inbox: "queue.SimpleQueue[Followup]",
        stop: threading.Event,
        connector: Callable[..., Runner] = connect,
    ) -> None:
        self.members = members
        self.reason = ""
        """Why the last attempt to get a board failed."""
        self.wanted = members.job.settings.allows(datetime.now().time())
        self._queue = WorkQueue(inbox, stop)
        self._place = place
        self._connect = connector
        self._contested = False
        self._shunned: dict[str, float] = {}
        self._lock = threading.Lock()
        self._runners: set[Runner] = set()
        self._asking = 0
        self._threads: list[threading.Thread] = []
        self._start(self._scout)

    @property
    def boards(self) -> int:
        """Those that are leased, also while they are being admitted."""
        return len(self._runners)

    @property
    def working(self) -> int:
        """Those that have been admitted."""
        return len(self._queue.admitted)

    @property
    def has_only_untrusted(self) -> bool:
        return bool(self.working) and not self._queue.has_trusted_board()

    @property
    def unfinished(self) -> int:
        """Pieces of work that were sent, and whose follow-up has not run yet."""
        return self._queue.unfinished

    def send(self, work: BoardWork) -> None:
        self._queue.unfinished += 1
        self._queue.waiting.put(work)

    def close(self) -> None:
        self._queue.stop.set()
        with self._lock:
            runners, threads = list(self._runners), list(self._threads)
        for runner in runners:
            runner.close()
        deadline = time.monotonic() + 1.0
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _start(self, target: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                target()
            except CancelledError:
                pass
            except Exception as error:
                self._queue.fail(error)

        thread = threading.Thread(target=guarded, daemon=True)
        with self._lock:
            self._threads = [*(other for other in self._threads if other.is_alive()), thread]
            thread.start()

    def _scout(self) -> None:
        while True:
            for _ in range(self._leases_to_ask_for() if self.wanted else 0):
                with self._lock:
                    self._asking += 1
                self._start(self._lease)
            if self._queue.stop.wait(_SURVEY_S):
                return

    def _leases_to_ask_for(self) -> int:
        place = self._place
        listed = tracker.Queue()
        if place.tracker and not place.server:
            with suppress(NoBoard):
                listed = tracker.summary(place.tracker).get(place.key or "", listed)
        now = time.monotonic()
        with self._lock:
            self._contested = listed.pending > self._asking
            # The tracker hands out a board that we turned down again and again, so it is not asked for those.
            shunned = sum(until_s > now for until_s in self._shunned.values())
            if listed.free > shunned:
                return listed.free - shunned
            others = max(1, len(listed.servers)) - len(self._runners) - shunned
            # A proxy is listed once, however many busy boards are behind it.
            hidden = not listed.free and any(server.proxied for server in listed.servers)
            return int((others > 0 or hidden) and not self._asking)

    def _lease(self) -> None:
        try:
            # The first wait is short, so that a user soon hears why nothing happens.
            wait_s = _QUEUE_S if self.reason or self._runners else 1.0
            runner = self._connect(self._place, lease_s=self._queue.lease_s, wait_s=wait_s, stop=self._queue.stop)
        except BoardRefused as error:
            self._shun(error.address, str(error))
            self.members.turned_down(None, str(error))
        except (NoBoard, BoardLost) as error:
            self.reason = str(error)
        else:
            self._work(runner)
            return
        with self._lock:
            self._asking -= 1

    def _work(self, runner: Runner) -> None:
        with self._lock:
            self._asking -= 1
            self._runners.add(runner)
        turn_ends_s = time.monotonic() + _TURN_S * self.members.job.settings.priority

        def keep() -> bool:
            return self.wanted and not (self._contested and time.monotonic() > turn_ends_s)

        try:
            self.reason = Lease(runner, self.members, self._queue).work(keep)
        except BoardRefused as error:
            self._shun(runner.board.identity, f"Board {runner.board.name} is not used. {error}")
        finally:
            runner.close()
            with self._lock:
                self._runners.discard(runner)
                self._queue.admitted.discard(runner)

    def _shun(self, board: str, reason: str) -> None:
        self.reason = reason
        with self._lock:
            self._shunned[board] = time.monotonic() + _SHUNNED_S
