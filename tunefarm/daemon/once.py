"""Requests that take effect once, however often a client has to send them."""

import threading
from collections.abc import Callable
from weakref import WeakValueDictionary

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

    def do(self, key: str | None, verb: str, action: Callable[[Receipt | None], int]) -> str:
        """Gives the name of the job whose id `action` gives. The action stores the receipt with its own changes."""
        if key is None:
            return find_job(self._database, action(None)).name
        with self._turn(key):
            job_id = receipted_job(self._database, verb, key) or action(Receipt(verb, key))
            return find_job(self._database, job_id).name

    def remove(self, key: str | None, job: str) -> Removal:
        database = self._database
        if key is None:
            return remove_job(database, find_job(database, job))
        with self._turn(key):
            return earlier_removal(database, key) or remove_job(database, find_job(database, job), key)

    def _turn(self, key: str) -> threading.Lock:
        with self._lock:
            return self._in_flight.setdefault(key, threading.Lock())
