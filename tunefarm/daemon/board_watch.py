"""Logging when trackers and their boards come and go, also while no job holds a board."""

from collections import Counter

from tunefarm.boards.tvm_rpc import tracker
from tunefarm.core.address import Address
from tunefarm.core.errors import NoBoard
from tunefarm.core.records import ACTIVE_STATES
from tunefarm.daemon.board_states import true_states
from tunefarm.report.data.quantities import counted
from tunefarm.store.database import Database
from tunefarm.store.devices import note_states
from tunefarm.store.events import log_event
from tunefarm.store.jobs import list_jobs

Census = Counter[str] | None
"""Registered servers by key, or None while the tracker does not answer."""


def changes(address: Address, before: Census, now: Census) -> list[str]:
    if now is None:
        return [] if before is None else [f"The tracker at {address} does not answer."]
    found = [f"The tracker at {address} answers again."] if before is None else []
    known = before or Counter()
    for key in sorted(known.keys() | now.keys()):
        if now[key] != known[key]:
            found.append(f"Key {key} has {counted(now[key], 'server')} at {address}; it had {known[key]}.")
    return found


class BoardWatch:
    """Watches the tracker that the daemon hosts or is configured with, and those of the active jobs."""

    def __init__(self, database: Database, own_tracker: Address | None) -> None:
        self._database, self._own_tracker = database, own_tracker
        self._last: dict[Address, Census] = {}

    def check(self) -> None:
        used = {job.settings.tracker for job in list_jobs(self._database, ACTIVE_STATES) if job.settings.key}
        addresses = {Address.parse(text) for text in used if text}
        addresses |= {self._own_tracker} if self._own_tracker else set()
        for address in addresses:
            census: Census
            try:
                census = Counter({key: len(queue.servers) for key, queue in tracker.summary(address).items()})
            except NoBoard:
                census = None
            for message in changes(address, self._last.get(address, Counter()), census):
                log_event(self._database, None, "note", message)
            self._last[address] = census
        note_states(self._database, true_states(self._database, addresses))
