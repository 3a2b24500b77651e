"""The true state of the boards that no job holds, from their trackers or from the boards themselves."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache

from tunefarm.boards.tvm_rpc import tracker
from tunefarm.boards.tvm_rpc.handshake import dial
from tunefarm.core.address import Address
from tunefarm.core.errors import NoBoard
from tunefarm.store.database import Database
from tunefarm.store.devices import Sighting, sightings

_ANSWER_S = 2.0
_VERDICT_S = 300
"""How long a board stays refused or set aside once its job has ended."""

Queues = Callable[[Address], Mapping[str, tracker.Queue]]


def _queues(address: Address) -> Mapping[str, tracker.Queue]:
    """No board can be had from a tracker that does not answer."""
    try:
        return tracker.summary(address, _ANSWER_S)
    except NoBoard:
        return {}


def _listens(address: str) -> bool:
    try:
        dial(Address.parse(address), _ANSWER_S).close()
    except OSError:
        return False
    return True


def _listed(boards: Sequence[Sighting], queue: tracker.Queue, tracker_host: str) -> list[Sighting]:
    """Those of one key's boards that the queue lists. A restarted board may have taken another port."""
    found = []
    unclaimed = list(queue.servers)
    for board in boards:
        servers = [one for one in queue.servers if one.is_at(Address.parse(board.address), tracker_host)]
        unclaimed = [one for one in unclaimed if one not in servers]
        found += [board] if servers else []
    for server in unclaimed:
        for board in boards:
            moved = Address(Address.parse(board.address).host, server.address.port)
            if board not in found and server.is_at(moved, tracker_host):
                found.append(board)
                break
    return found


def _state(board: Sighting, is_there: bool, is_free: bool) -> str:
    if board.state == "lost":
        # A suspended board stays on its tracker's list, but is not free.
        return "idle" if is_there and is_free else "lost"
    if board.state in ("refused", "set aside"):
        is_recent = time.time() - board.last_seen_at < _VERDICT_S
        if is_recent or (board.job_runs and is_there):
            return board.state
    return "idle" if is_there else "gone"


def _states_of_key(key: str, boards: Sequence[Sighting], trackers: Collection[Address], ask: Queues) -> dict[str, str]:
    places = {*trackers, *(Address.parse(place) for board in boards for place in board.trackers)}
    states = {board.identity: _state(board, False, False) for board in boards if places}
    for place in places:
        queue = ask(place).get(key, tracker.Queue())
        listed = _listed(boards, queue, place.host)
        all_free = queue.free >= sum(not board.is_held for board in listed)
        is_proxied = any(server.proxied for server in queue.servers)
        is_free = queue.free > 0 and (all_free or is_proxied)
        states |= {board.identity: _state(board, True, is_free) for board in listed}
    return states


def true_states(database: Database, trackers: Collection[Address]) -> dict[Sighting, str]:
    """The boards whose stored state is no longer true. Their jobs' trackers are asked, and these `trackers` too."""
    boards = sightings(database)
    ask = cache(_queues)
    states: dict[str, str] = {}
    for key in {board.key for board in boards if board.key}:
        states |= _states_of_key(key, [board for board in boards if board.key == key], trackers, ask)
    for board in boards:
        if board.is_dialled and not board.is_held:
            listens = _listens(board.address)
            states[board.identity] = _state(board, listens, listens)
    return {
        board: state
        for board in boards
        if not board.is_held and (state := states.get(board.identity, board.state)) != board.state
    }
