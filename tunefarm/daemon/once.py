"""Requests that take effect once, however often a client has to send them."""

import threading
from collections.abc import Callable
from weakref import WeakValueDictionary

from tunefarm.store.database import Database
from tunefarm.store.events import list_events, log_event
from tunefarm.store.jobs import find_job

_EVENTS_READ = 5000


class Once:
    """The event log remembers the keys, so they outlast the daemon."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._in_flight: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def do(self, key: str | None, verb: str, action: Callable[[], int]) -> str:
        """`action` gives the id of the job that it worked on. The result is that job's name."""
        if key is None:
            return find_job(self._database, action()).name
        note = f"The {verb} came through the API, as request {key}."
        with self._lock:
            turn = self._in_flight.setdefault(key, threading.Lock())
        with turn:
            for event in list_events(self._database, last=_EVENTS_READ):
                if event.message == note and event.job:
                    return event.job
            job = find_job(self._database, action())
            log_event(self._database, job.id, "note", note)
            return job.name
