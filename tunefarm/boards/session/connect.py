"""From a key or an address to a leased board, or to a message that says why there is none."""

import shlex
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Self

from tunefarm.boards.session import this_machine
from tunefarm.boards.session.agent_transport import AgentTransport, secure
from tunefarm.boards.session.client import BoardClient, distrust
from tunefarm.boards.session.token import load_token
from tunefarm.boards.tvm_rpc import tracker
from tunefarm.boards.tvm_rpc.handshake import Greeting, KeyMismatch, WrongPeer, dial, greet, reason
from tunefarm.boards.tvm_rpc.stock_server import launch_agent
from tunefarm.core.address import DEFAULT_TRACKER, Address
from tunefarm.core.config import tracker_address, trusts_stock_servers
from tunefarm.core.errors import BoardLost, BoardRefused, InputError, NoBoard, Untrusted
from tunefarm.core.runner import Runner, Transport
from tunefarm.device.shared.settings import is_loopback
from tunefarm.device.shared.wire import PROTOCOL

ANSWER_S = 5.0
_SHORTEST_WAIT_S = 1.0
"""A grant that arrives after its request was withdrawn is lost, and idles the board for seconds."""
_STALE_GRANTS = 8
_DEAD_LISTENER = "a stock rpc_server stops listening for good once one of its sessions has crashed, and needs a restart"


@dataclass(frozen=True)
class Place:
    """Where boards are found: under a key at a tracker, or at one address, which wins if both are given."""

    key: str | None = None
    tracker: Address | None = None
    server: Address | None = None
    trust_stock_servers: bool = False
    seeded_only: bool = False
    """The caller can do without the user's weights and pictures, so an untrusted stock server serves too."""
    is_local: bool = False

    @classmethod
    def named(cls, key: str | None, tracker: str | None, server: str | None, trust_stock_servers: bool | None) -> Self:
        """As a user names it. What is left out comes from the environment and the farm config."""
        address = Address.parse(server) if server else None
        return cls(key, tracker_address(tracker), address, trusts_stock_servers(trust_stock_servers))

    def __post_init__(self) -> None:
        if not (self.key or self.server or self.is_local):
            raise InputError("Name the boards with --key, or one board with --server-address.")
        if self.key and (self.key.split() != [self.key] or not self.key.isprintable()):
            raise InputError(f"{self.key!r} cannot be a key: TVM's handshake allows no spaces in one.")

    def __str__(self) -> str:
        if self.is_local:
            return "this machine"
        return str(self.server) if self.server else f"key {self.key} at {self.tracker or DEFAULT_TRACKER}"


THIS_MACHINE = Place(is_local=True)


@dataclass(frozen=True)
class Session:
    """A connection on which TVM's handshake is done."""

    sock: socket.socket
    address: Address
    greeting: Greeting
    ends_at: float
    place: Place

    def refusal(self) -> Untrusted | None:
        """Why the peer cannot be used, as far as its greeting shows."""
        if self.greeting.kind == "stock":
            usable = self.place.trust_stock_servers or self.place.seeded_only
            return None if usable else distrust(str(self.address))
        if self.greeting.protocol == PROTOCOL:
            return None
        age = "older" if self.greeting.protocol < PROTOCOL else "newer"
        return Untrusted(
            f"The agent at {self.address} is {age} than this tunefarm: it speaks protocol {self.greeting.protocol}, "
            f"not {PROTOCOL}. Write a new file with `tunefarm agent`, copy it to the board, and restart it.",
            str(self.address),
        )


def why_no_board(key: str, address: Address, queues: Mapping[str, tracker.Queue]) -> str:
    queue = queues.get(key, tracker.Queue())
    if queue.free or any(not server.proxied for server in queue.servers):
        return (
            f"Every board of key {key} at {address} is in use. If nobody is using one, look at its log: "
            f"{_DEAD_LISTENER}."
        )
    if queue.servers:
        return f"No board of key {key} is free behind the proxy at {queue.servers[0].address}: in use, or gone."
    others = ", ".join(name for name, other in queues.items() if other.servers or other.free)
    # A board cannot reach this host's loopback address, and `tunefarm agent` finds the right one by itself.
    flags = f"--key {shlex.quote(key)}"
    agent_flags = flags if is_loopback(address.host) else f"{flags} --tracker {address}"
    moved = is_loopback(address.host) and address.port != DEFAULT_TRACKER.port
    agent = f"{f'TVM_TRACKER_PORT={address.port} ' * moved}tunefarm agent {agent_flags} -o agent.py"
    return (
        f"No board of key {key} is registered at {address} ({f'its keys are: {others}' if others else 'it has none'}). "
        f"For a Jetson, write the agent with `{agent}` and run `python3 agent.py` "
        f"there. On a machine with TVM, run `python -m tvm.exec.rpc_server {flags} --tracker {address}`. "
        f"If one was there before: {_DEAD_LISTENER}."
    )


def _greeted(sock: socket.socket, address: Address, place: Place, key: str, lease_s: float, wait_s: float) -> Session:
    try:
        greeting = greet(sock, key, lease_s, time.monotonic() + wait_s)
    except OSError:
        sock.close()
        raise
    return Session(sock, address, greeting, time.monotonic() + lease_s, place)


def _dial_granted(granted: Address, tracker_host: str) -> tuple[socket.socket, Address]:
    """A server beside a remote tracker registers as loopback, which from here means the tracker's host."""
    beside = is_loopback(granted.host) and not is_loopback(tracker_host)
    failure = ""
    for address in [Address(tracker_host, granted.port), granted] if beside else [granted]:
        try:
            return dial(address, ANSWER_S), address
        except OSError as error:
            failure = failure or reason(error)
    raise BoardRefused(
        f"A board registered as {granted}, but that address cannot be reached from here ({failure}). If the board is "
        "on, it is behind NAT or a firewall: connect it through `tunefarm proxy`, or start it with --custom-addr and "
        "an address that this host can reach.",
        str(granted),
    )


def _session_by_key(place: Place, lease_s: float, wait_s: float, stop: threading.Event) -> Session:
    key = place.key or ""
    address = place.tracker or DEFAULT_TRACKER
    deadline = time.monotonic() + wait_s
    for _ in range(_STALE_GRANTS):
        grant = tracker.request(address, key, max(deadline - time.monotonic(), _SHORTEST_WAIT_S), stop)
        if grant is None:
            raise NoBoard(why_no_board(key, address, tracker.summary(address)))
        sock, board = _dial_granted(grant.address, address.host)
        try:
            return _greeted(sock, board, place, grant.match_key, lease_s, ANSWER_S)
        except KeyMismatch:
            continue
        except WrongPeer as error:
            raise BoardRefused(
                f"A board registered as {board}, but what answers there is no RPC server. Check its --custom-addr.",
                str(board),
            ) from error
        except OSError as error:
            raise BoardRefused(
                f"The board at {board} took the connection but did not greet ({reason(error)}). It is suspended, or "
                f"its link is down, or its listener has died: {_DEAD_LISTENER}.",
                str(board),
            ) from error
    raise BoardRefused(
        f"The server at {board} keeps refusing the tracker's grants for key {key}. "
        "Check that no two boards register that address (--custom-addr).",
        str(board),
    )


def _session_by_address(place: Place, server: Address, lease_s: float, wait_s: float) -> Session:
    try:
        sock = dial(server, ANSWER_S)
    except OSError as error:
        raise NoBoard(
            f"No board answers at {server} ({reason(error)}). There, start the agent (`python3 agent.py`) or "
            f"`python -m tvm.exec.rpc_server --port {server.port} --port-end {server.port + 1}`."
        ) from error
    try:
        return _greeted(sock, server, place, place.key or "", lease_s, max(wait_s, ANSWER_S))
    except KeyMismatch as error:
        raise BoardRefused(
            f"The server at {server} wants another key. Add the --key that it was started with; if it is registered "
            "with a tracker, use --key and --tracker in place of --server-address.",
            str(server),
        ) from error
    except (WrongPeer, ConnectionError) as error:
        raise BoardRefused(
            f"What listens at {server} did not answer as an RPC server ({reason(error)}). "
            "Check the port; for a tracker's, use --tracker and --key.",
            str(server),
        ) from error
    except OSError as error:
        raise NoBoard(
            f"The board at {server} does not greet ({reason(error)}): someone else is using it. If nobody is: "
            f"{_DEAD_LISTENER}."
        ) from error


def open_session(place: Place, *, lease_s: float, wait_s: float, stop: threading.Event) -> Session:
    if place.server:
        return _session_by_address(place, place.server, lease_s, wait_s)
    return _session_by_key(place, lease_s, wait_s, stop)


def open_runner(session: Session) -> Runner:
    """Takes the session over, and closes it on any failure."""
    address = str(session.address)
    kind = session.greeting.kind
    try:
        if refusal := session.refusal():
            raise refusal
        if kind == "agent":
            secured = secure(session.sock, address, load_token(), session.greeting.salt)
            transport: Transport = AgentTransport(secured, address)
        else:
            transport = launch_agent(session.sock, session.address)
        trusted = kind == "agent" or session.place.trust_stock_servers
        return BoardClient(transport, address, kind, session.ends_at - time.monotonic(), trusted)
    except BaseException as error:
        session.sock.close()
        if isinstance(error, BoardRefused):
            error.address = address
        raise


def _lease(place: Place, lease_s: float, wait_s: float, stop: threading.Event) -> Runner:
    if place.is_local:
        return BoardClient(this_machine.OwnAgentTransport(), this_machine.ADDRESS, "agent", lease_s, trusted=True)
    return open_runner(open_session(place, lease_s=lease_s, wait_s=wait_s, stop=stop))


def _close_unwanted(attempt: "Future[Runner]") -> None:
    if attempt.exception() is None:
        attempt.result().close()


def connect(place: Place, *, lease_s: float, wait_s: float, stop: threading.Event | None = None) -> Runner:
    """One try, which queues for up to `wait_s`. Raises NoBoard (also once `stop` is set), BoardRefused or BoardLost.

    The work is done on a thread that is left to finish when the caller gives up: a name lookup cannot be
    interrupted, and a stock server's listener dies of a session that is cut in the middle of a call.
    """
    attempt: Future[Runner] = Future()
    abandoned = threading.Event()

    def work() -> None:
        try:
            attempt.set_result(_lease(place, lease_s, wait_s, abandoned))
        except BaseException as error:
            attempt.set_exception(error)

    try:
        if not (stop and stop.is_set()):
            threading.Thread(target=work, name="connect", daemon=True).start()
        while not (stop and stop.is_set()):
            if wait([attempt], 0.1).done:
                return attempt.result()
        raise NoBoard(f"Stopped while waiting for a board ({place}).")
    except BaseException:
        abandoned.set()
        attempt.add_done_callback(_close_unwanted)
        raise


def wait_for_board(
    place: Place, *, lease_s: float, say: Callable[[str], None], refusals: Counter[str] | None = None
) -> Runner:
    """Waits for as long as it takes, and says each reason once. Raises BoardRefused if no other board could serve.

    It adds to `refusals`, by address.
    """
    said: set[str] = set()
    refusals = Counter() if refusals is None else refusals
    while True:
        started = time.monotonic()
        try:
            return connect(place, lease_s=lease_s, wait_s=30.0 if said else _SHORTEST_WAIT_S)
        except (NoBoard, BoardLost, BoardRefused) as error:
            if isinstance(error, BoardRefused):
                refusals[error.address] += 1
                # One refusal may be a board that was switched off just then; a second one is not.
                if refusals[error.address] > 1 and _all_refused(place, refusals):
                    raise
            if str(error) not in said:
                said.add(str(error))
                say(f"{error} Waiting.")
        time.sleep(max(0.0, started + 1.0 - time.monotonic()))


def _all_refused(place: Place, refusals: Counter[str]) -> bool:
    if not place.key or place.server:
        return True
    # For the board that was just refused to be free again.
    time.sleep(_SHORTEST_WAIT_S)
    try:
        queue = tracker.summary(place.tracker or DEFAULT_TRACKER).get(place.key, tracker.Queue())
    except NoBoard:
        return False
    # The boards behind a proxy share its address. They have all been met once all are free and each has had its turn.
    proxied = sum(server.boards for server in queue.servers if server.proxied)
    return len(queue.servers) <= len(refusals) and queue.free >= proxied and refusals.total() > proxied
