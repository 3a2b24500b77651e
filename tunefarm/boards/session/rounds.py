"""Each board of a key, once. The tracker cannot be asked for a given board, so those already met are held meanwhile."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tunefarm.boards.session.connect import Place, Session, open_runner, open_session
from tunefarm.boards.tvm_rpc import tracker
from tunefarm.core.address import DEFAULT_TRACKER, Address
from tunefarm.core.errors import BoardLost, BoardRefused, NoBoard, Untrusted
from tunefarm.core.runner import Runner

T = TypeVar("T")

_LEASE_S = 6 * 3600.0
_MOST_BOARDS = 256
_QUEUE_S = 15.0
"""Longer than a job queues, so that a board which a job gives up comes here."""
_SETTLE_S = 0.3
"""For boards that have just been let go to register again."""


@dataclass
class Round(Generic[T]):
    results: dict[str, T] = field(default_factory=dict)
    """By the board's identity."""
    unreached: dict[str, str] = field(default_factory=dict)
    """Why, by address."""
    untrusted: dict[str, str] = field(default_factory=dict)
    """Why, by address, for those that did not prove the token."""


class _Visits(Generic[T]):
    def __init__(self, visit: Callable[[Runner], T], held: ExitStack) -> None:
        self.round: Round[T] = Round()
        self._visit, self._held = visit, held
        self._threads = ThreadPoolExecutor(_MOST_BOARDS)
        held.callback(self._threads.shutdown, wait=False)
        self._lock, self._met = threading.Lock(), set[str]()
        self._work: list[Future[None]] = []
        self._refusals_in_a_row = 0

    def start(self, session: Session) -> None:
        self._held.callback(session.sock.close)
        if refusal := session.refusal():
            # It is held like the others, so that it is not handed out again.
            self.note_refusal(str(session.address), refusal)
        else:
            self._work.append(self._threads.submit(self._meet, session))

    def note_refusal(self, address: str, error: BoardLost | BoardRefused) -> None:
        reasons = self.round.untrusted if isinstance(error, Untrusted) else self.round.unreached
        with self._lock:
            reasons[address] = str(error)
            self._refusals_in_a_row += 1

    def may_meet_more(self, queue: tracker.Queue) -> bool:
        """A board that refuses us cannot be held, and is offered again and again. The tracker takes them in turn."""
        others = max(queue.free, sum(server.boards for server in queue.servers) - len(self._met))
        return bool(queue.free) and self._refusals_in_a_row <= 2 * others

    def finish(self) -> Round[T]:
        for work in self._work:
            work.result()
        return self.round

    def _meet(self, session: Session) -> None:
        try:
            runner = open_runner(session)
        except (BoardLost, BoardRefused) as error:
            self.note_refusal(str(session.address), error)
            return
        with self._lock:
            self._held.callback(runner.close)
            if runner.board.identity in self._met:
                return
            self._met.add(runner.board.identity)
            self._refusals_in_a_row = 0
        self.round.results[runner.board.identity] = self._visit(runner)


def _unmet(queue: tracker.Queue, met: Sequence[Address], tracker_host: str) -> list[tracker.Server]:
    """`met` has a proxy's address once for each board that was met through it."""
    return [one for one in queue.servers if sum(one.is_at(address, tracker_host) for address in met) < one.boards]


def _named(server: tracker.Server) -> str:
    return f"boards behind the proxy at {server.address}" if server.proxied else str(server.address)


def visit_each(place: Place, visit: Callable[[Runner], T], wait_s: float, say: Callable[[str], None]) -> Round[T]:
    """The visits run side by side. Boards that others are using are waited for, up to `wait_s`."""
    stop = threading.Event()
    with ExitStack() as held:
        visits = _Visits(visit, held)
        if place.server:
            visits.start(open_session(place, lease_s=_LEASE_S, wait_s=wait_s, stop=stop))
            return visits.finish()
        address, unreached = place.tracker or DEFAULT_TRACKER, visits.round.unreached
        deadline = time.monotonic() + wait_s
        met: list[Address] = []
        said = False
        time.sleep(_SETTLE_S)
        while True:
            queue = tracker.summary(address).get(place.key or "", tracker.Queue())
            unmet, left_s = _unmet(queue, met, address.host), deadline - time.monotonic()
            if not visits.may_meet_more(queue) and not (unmet and left_s > 0):
                break
            if not (queue.free or said):
                said = True
                say(f"Waiting up to {left_s:.0f} s for {', '.join(map(_named, unmet))}, which others are using.")
            try:
                session = open_session(
                    place, lease_s=_LEASE_S, wait_s=0 if queue.free else min(left_s, _QUEUE_S), stop=stop
                )
            except NoBoard:
                continue
            except BoardRefused as error:
                where = Address.parse(error.address)
                visits.note_refusal(error.address, error)
            else:
                where = session.address
                visits.start(session)
            met.append(where)
        for one in unmet:
            which = "a board behind this proxy" if one.proxied else "it"
            unreached[str(one.address)] = f"Somebody else was using {which}. Try again, or give a longer --wait."
        return visits.finish()
