"""Keeping builders and boards fed. All bookkeeping happens in the one thread that calls `drain`."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

from tunefarm.farm.builders.local import Builders
from tunefarm.farm.fleet.board_work import BoardWork, Followup
from tunefarm.farm.fleet.leasing import Fleet

T = TypeVar("T")

_TICK_S = 0.2
_BUILDS_PER_TURN = 6
_SMALLEST_BATCH = 4


class Pipeline:
    """`tick` is told whether this host is being timed, and raises to stop the job."""

    def __init__(
        self, builders: Builders, fleet: Fleet, inbox: "queue.SimpleQueue[Followup]", tick: Callable[[bool], None]
    ) -> None:
        self._builders, self._fleet, self._inbox, self._tick = builders, fleet, inbox, tick
        self._building = 0
        self._held: list[BoardWork] = []

    def build(self, call: Callable[[], T], then: Callable[[Future[T]], None], builders: Builders | None = None) -> None:
        def finish(future: Future[T]) -> None:
            self._building -= 1
            then(future)

        self._building += 1
        future = (builders or self._builders).submit(call)
        future.add_done_callback(lambda done: self._inbox.put(partial(finish, done)))

    def measure(self, work: BoardWork) -> None:
        self._held.append(work)

    def call_all(self, calls: Sequence[Callable[[], T]], builders: Builders | None = None) -> list[T]:
        results: dict[int, T] = {}

        def keep(index: int, future: Future[T]) -> None:
            results[index] = future.result()

        for index, call in enumerate(calls):
            self.build(call, partial(keep, index), builders)
        self.drain()
        return [results[index] for index in range(len(calls))]

    def has_only_untrusted_boards(self) -> bool:
        return self._fleet.has_only_untrusted

    def wait_for_board(self) -> None:
        """Until the job knows its device."""
        while self._fleet.members.job.device is None:
            self._attend()

    def drain(self, feed: Callable[[int], int] = lambda room: 0) -> None:
        """Runs until all work is done and `feed`, which starts up to `room` builds and counts them, has no more."""
        while True:
            if not (self._fleet.members.shares_host and self._building):
                self._release()
            room = self._room()
            started = feed(room) if room else 0
            if not (started or self._building or self._held or self._fleet.unfinished):
                return
            self._attend()

    def _room(self) -> int:
        under_way = self._building + len(self._held) + self._fleet.unfinished
        if self._fleet.members.shares_host:
            return 0 if under_way else _BUILDS_PER_TURN * max(1, self._builders.workers)
        room = _SMALLEST_BATCH + 2 * (self._builders.workers + self._fleet.boards) - under_way
        return room if room >= _SMALLEST_BATCH else 0

    def _release(self) -> None:
        for work in self._held:
            self._fleet.send(work)
        self._held.clear()

    def _attend(self) -> None:
        with suppress(queue.Empty):
            followup = self._inbox.get(timeout=_TICK_S)
            while True:
                followup()
                followup = self._inbox.get_nowait()
        fleet = self._fleet
        self._tick(bool(fleet.members.shares_host and fleet.unfinished and fleet.boards))
