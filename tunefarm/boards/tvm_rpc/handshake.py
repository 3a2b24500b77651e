"""TVM's connection handshake, and the socket calls with deadlines that it and the tracker client are made of."""

import re
import socket
import struct
import time
from typing import Literal, NamedTuple

from tunefarm.core.address import Address

Kind = Literal["agent", "stock"]

MAGIC = 0xFF271
_MISMATCH = MAGIC + 2
_LONGEST_KEY_BYTES = 4096
_AGENT = re.compile(rb"\stunefarm/(\d{1,9})(?: salt=([0-9a-f]{1,64}))?")
_INT = struct.Struct("<i")


class Greeting(NamedTuple):
    """What a server says of itself. Anyone can say any of it."""

    kind: Kind
    protocol: int = 0
    salt: str = ""


class WrongPeer(OSError):
    """What answered speaks another protocol."""


class KeyMismatch(OSError):
    """The server waits for another key: the grant is stale, or the server belongs to a tracker."""


def dial(address: Address, timeout_s: float) -> socket.socket:
    try:
        sock = socket.create_connection(address, timeout_s)
    except UnicodeError as error:
        raise OSError("that is not a host name") from error
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def _arm(sock: socket.socket, deadline: float) -> None:
    left_s = deadline - time.monotonic()
    if left_s <= 0:
        raise TimeoutError
    sock.settimeout(left_s)


def send(sock: socket.socket, data: bytes, deadline: float) -> None:
    _arm(sock, deadline)
    sock.sendall(data)


def receive(sock: socket.socket, size: int, deadline: float) -> bytes:
    """Exactly `size` bytes by `deadline` on the monotonic clock. Memory follows what arrives, not what is claimed."""
    parts = []
    while size:
        _arm(sock, deadline)
        part = sock.recv(min(size, 1 << 20))
        if not part:
            raise ConnectionError("the connection was closed")
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def receive_int(sock: socket.socket, deadline: float) -> int:
    return int(_INT.unpack(receive(sock, _INT.size, deadline))[0])


def receive_sized(sock: socket.socket, most_bytes: int, deadline: float) -> bytes:
    size = receive_int(sock, deadline)
    if not 0 <= size <= most_bytes:
        raise WrongPeer("it speaks another protocol")
    return receive(sock, size, deadline)


def sized(data: bytes) -> bytes:
    return _INT.pack(len(data)) + data


def reason(error: OSError) -> str:
    return "no answer in time" if isinstance(error, TimeoutError) else (error.strerror or str(error)).lower()


def greet(sock: socket.socket, match_key: str, lease_s: float, deadline: float) -> Greeting:
    """Opens a session, which the server ends after `lease_s` even if this host has vanished by then."""
    send(sock, _INT.pack(MAGIC) + sized(f"client:{match_key} -timeout={lease_s:g}".encode()), deadline)
    code = receive_int(sock, deadline)
    if code == _MISMATCH:
        raise KeyMismatch("it waits for another key")
    if code != MAGIC:
        raise WrongPeer("it speaks another protocol")
    agent = _AGENT.search(receive_sized(sock, _LONGEST_KEY_BYTES, deadline))
    if not agent:
        return Greeting("stock")
    return Greeting("agent", int(agent[1]), (agent[2] or b"").decode())
