"""Requests that take effect once, however often a client has to send them."""

import threading
from collections.abc import Callable
from weakref import WeakValueDictionary

from tunefarm.core.records import JobStatus
from tunefarm.daemon.farms import LocalFarm
from tunefarm.store.database import Database
from tunefarm.store.jobs import find_job
from tunefarm.store.receipts import Receipt, receipted_job
from tunefarm.store.tidying import Removal, earlier_removal, remove_job


class Once:
    """The database remembers the keys, so they outlast the daemon."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._in_flight: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def do(self, key: str | None, verb: str, action: Callable[[LocalFarm], JobStatus]) -> JobStatus:
        """`action` gets a farm that stores the request's receipt with its changes."""
        if key is None:
            return action(LocalFarm(self._database))
        farm = LocalFarm(self._database, receipt=Receipt(verb, key))
        with self._turn(key):
            job_id = receipted_job(self._database, verb, key)
            return farm.status(str(job_id)) if job_id else action(farm)

    def remove(self, key: str | None, job: str) -> Removal:
        database = self._database
        if key is None:
            return remove_job(database, find_job(database, job))
        with self._turn(key):
            return earlier_removal(database, key) or remove_job(database, find_job(database, job), key)

    def _turn(self, key: str) -> threading.Lock:
        with self._lock:
            return self._in_flight.setdefault(key, threading.Lock())
