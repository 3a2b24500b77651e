"""A client for TVM's RPC tracker, in which every wait has a deadline."""

import json
import selectors
import socket
import struct
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tunefarm.boards.tvm_rpc.handshake import WrongPeer, dial, reason, receive_int, receive_sized, send, sized
from tunefarm.core.address import Address
from tunefarm.core.errors import NoBoard
from tunefarm.device.shared.settings import is_loopback

ANSWER_S = 5.0
_MAGIC = 0x2F271
_REQUEST, _SUMMARY = 4, 6
_PRIORITY = 1
"""That of TVM's own clients, so that we and they are served in order of arrival."""
_LONGEST_REPLY_BYTES = 1 << 24
_STOP_CHECK_S = 0.1


@dataclass(frozen=True)
class Server:
    address: Address
    proxied: bool = False
    """The address is a proxy's, which stands for any number of boards."""
    boards: int = 1
    """Free or busy. TVM's own proxy does not say, and counts as none."""

    def is_at(self, reached: Address, tracker_host: str) -> bool:
        """One beside a remote tracker is listed as loopback, and reached at the tracker's host."""
        return reached == self.address or (
            is_loopback(self.address.host) and reached == (tracker_host, self.address.port)
        )


@dataclass(frozen=True)
class Queue:
    free: int = 0
    pending: int = 0
    """Requests that wait. TVM's own tracker goes on counting a withdrawn one until a server next comes free."""
    servers: tuple[Server, ...] = ()


@dataclass(frozen=True)
class Grant:
    address: Address
    match_key: str


def start_command(address: Address) -> str:
    return f"tunefarm tracker --host {address.host if is_loopback(address.host) else '0.0.0.0'} --port {address.port}"


def greet_tracker(sock: socket.socket, deadline: float) -> None:
    """The tracker wants the magic alone in its first read, so nothing may follow before it has answered."""
    send(sock, struct.pack("<i", _MAGIC), deadline)
    if receive_int(sock, deadline) != _MAGIC:
        raise WrongPeer("it speaks another protocol")


@contextmanager
def _session(address: Address, timeout_s: float) -> Iterator[socket.socket]:
    deadline = time.monotonic() + timeout_s
    try:
        with dial(address, timeout_s) as sock:
            greet_tracker(sock, deadline)
            yield sock
    except (WrongPeer, ValueError, LookupError, TypeError, AttributeError) as error:
        raise NoBoard(f"What listens at {address} is not a TVM tracker. Check the port in --tracker.") from error
    except OSError as error:
        where = "" if is_loopback(address.host) else f" on {address.host}"
        raise NoBoard(
            f"No tracker answers at {address} ({reason(error)}). Start one{where} with `{start_command(address)}`, "
            "or name another with --tracker."
        ) from error


def _ask(sock: socket.socket, *message: object) -> None:
    send(sock, sized(json.dumps(message).encode()), time.monotonic() + ANSWER_S)


def _answer(sock: socket.socket, timeout_s: float) -> Any:
    status, value = json.loads(receive_sized(sock, _LONGEST_REPLY_BYTES, time.monotonic() + timeout_s))
    if status != 0:
        raise WrongPeer
    return value


def _queues(report: Mapping[str, Any]) -> dict[str, Queue]:
    servers: dict[str, list[Server]] = {}
    for entry in report["server_info"]:
        name = entry["key"].removeprefix("server:")
        host, port = entry.get("addr") or ("", 0)
        proxied = name.startswith("proxy[") and name.endswith("]")
        for key in name.removeprefix("proxy[").removesuffix("]").split(",") if proxied else [name]:
            boards = int(entry.get("boards", {}).get(key, 0)) if proxied else 1
            servers.setdefault(key, []).append(Server(Address(str(host), int(port)), proxied, boards))
    queues = {}
    for key in sorted({*servers, *report["queue_info"]}):
        counts = report["queue_info"].get(key, {"free": 0, "pending": 0})
        listed = sorted(servers.get(key, ()), key=lambda server: server.address)
        queues[key] = Queue(int(counts["free"]), int(counts["pending"]), tuple(listed))
    # The tracker remembers every key that anyone ever asked for.
    return {key: queue for key, queue in queues.items() if queue != Queue()}


def summary(address: Address, timeout_s: float = ANSWER_S) -> dict[str, Queue]:
    """By key, for the keys that have a server or a request. Raises NoBoard when no tracker answers."""
    with _session(address, timeout_s) as sock:
        _ask(sock, _SUMMARY)
        return _queues(_answer(sock, timeout_s))


def request(address: Address, key: str, wait_s: float, stop: threading.Event) -> Grant | None:
    """Queues for a server of `key`. Closing the socket is the only way to withdraw, so each request has its own."""
    with _session(address, ANSWER_S) as sock, selectors.DefaultSelector() as selector:
        _ask(sock, _REQUEST, key, "tunefarm", _PRIORITY)
        selector.register(sock, selectors.EVENT_READ)
        deadline = time.monotonic() + wait_s
        while not selector.select(_STOP_CHECK_S):
            if stop.is_set() or time.monotonic() >= deadline:
                return None
        host, port, match_key = _answer(sock, ANSWER_S)
        return Grant(Address(str(host), int(port)), str(match_key))
