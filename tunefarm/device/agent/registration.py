"""TVM's side of the network: its tracker's protocol, and the handshake that its servers and its proxy share."""

import json
import os
import socket
import struct
import sys
import time
from contextlib import suppress
from typing import Any, Callable, List, Optional, Tuple

from tunefarm.device.shared.settings import Settings, split_address
from tunefarm.device.shared.wire import PROTOCOL, Hangup, Stream

RPC_MAGIC = 0xFF271
RPC_MISMATCH = RPC_MAGIC + 2
TRACKER_MAGIC = 0x2F271
TRACKER_PUT, TRACKER_UPDATE_INFO, TRACKER_PENDING_KEYS = 3, 5, 7
MAX_TEXT_BYTES = 1 << 16

NETWORK_LIMIT_S = 5.0
POLL_S = 1.0
UNUSED_GRANT_S = 4.0
MAX_BACKOFF_S = 5.0


def log(text: str) -> None:
    """A terminal that has closed, or a log on a full card, must not end the agent."""
    with suppress(OSError):
        print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


def pack_int(value: int) -> bytes:
    return struct.pack("<i", value)


def pack_text(text: str) -> bytes:
    return pack_int(len(text.encode())) + text.encode()


def read_int(stream: Stream) -> int:
    return int.from_bytes(stream.read(4), "little", signed=True)


def read_text(stream: Stream) -> str:
    size = read_int(stream)
    if not 0 <= size <= MAX_TEXT_BYTES:
        raise Hangup(f"it announced a text of {size} bytes")
    return stream.read(size).decode("utf-8", "replace")


def server_greeting(settings: Settings) -> bytes:
    """TVM reads the key up to the space. What follows tells a host that this is an agent, and which keys it has."""
    return pack_int(RPC_MAGIC) + pack_text(f"server:{settings.key} tunefarm/{PROTOCOL} salt={settings.salt}")


def parse_client_key(text: str) -> Tuple[str, Optional[float]]:
    """The match key and the lease's length in seconds, from `client:KEY -timeout=N`."""
    words = text.split()
    if not words or not words[0].startswith("client:"):
        raise Hangup("it is not an RPC client")
    try:
        limits_s = [float(word[len("-timeout=") :]) for word in words[1:] if word.startswith("-timeout=")]
    except ValueError as error:
        raise Hangup("its time-out is not a number") from error
    return words[0][len("client:") :], limits_s[-1] if limits_s and limits_s[-1] > 0 else None


def open_stream(connection: socket.socket) -> Stream:
    """With TCP keepalive, the only way to notice a dead proxy: it closes a waiting server that says anything."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 3)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return Stream(connection.fileno(), connection.fileno(), NETWORK_LIMIT_S)


class Backoff:
    """Doubling delays between tries. A trouble is logged when it starts or changes, not at every try."""

    def __init__(self, say: Callable[[str], None] = log) -> None:
        self._say = say
        self._delay_s, self._trouble = 0.0, ""

    def failed(self, trouble: str) -> float:
        if trouble != self._trouble:
            self._say(trouble)
        self._delay_s, self._trouble = min(MAX_BACKOFF_S, max(0.25, 2 * self._delay_s)), trouble
        return self._delay_s

    def succeeded(self) -> None:
        self._delay_s, self._trouble = 0.0, ""


class Registration:
    """Keeps one single-use match key on offer at the tracker whenever the board is free."""

    def __init__(self, settings: Settings, port: int) -> None:
        self.match_key = ""
        self._settings, self._port = settings, port
        self._tracker: Optional[Tuple[socket.socket, Stream]] = None
        self._backoff = Backoff()
        self._due_at = self._offered_at = 0.0

    def tend(self) -> float:
        """Does what is due, and returns the seconds until more is."""
        if time.monotonic() >= self._due_at:
            try:
                self._offer()
                delay_s = POLL_S
                self._backoff.succeeded()
            except (OSError, Hangup, ValueError, TypeError) as error:
                self.withdraw()
                delay_s = self._backoff.failed(
                    f"The tracker at {self._settings.tracker} does not answer ({error}). Trying until it does. "
                    "On its machine, it must be started with an address that this board can reach: "
                    "tunefarm tracker --host 0.0.0.0"
                )
            self._due_at = time.monotonic() + delay_s
        return max(0.0, self._due_at - time.monotonic())

    def lend(self, match_key: str) -> None:
        """To a host that came with the offer's key, the tracker goes on listing the board, as busy."""
        if match_key and match_key == self.match_key:
            self.match_key, self._due_at = "", 0.0
        else:
            self.withdraw()

    def withdraw(self) -> None:
        """The tracker takes an offer back only when its connection closes."""
        if self._tracker is not None:
            self._tracker[0].close()
        self._tracker, self.match_key, self._due_at = None, "", 0.0

    def _offer(self) -> None:
        settings = self._settings
        if self._tracker is None:
            connection = socket.create_connection(split_address(settings.tracker), NETWORK_LIMIT_S)
            self._tracker = connection, open_stream(connection)
            self._tracker[1].write(pack_int(TRACKER_MAGIC))
            if read_int(self._tracker[1]) != TRACKER_MAGIC:
                raise Hangup("it is not an RPC tracker")
            address = [settings.custom_addr or None, self._port]
            ask_tracker(self._tracker[1], [TRACKER_UPDATE_INFO, {"key": f"server:{settings.key}", "addr": address}])
            log(f"Registered with the tracker at {settings.tracker} under the key {settings.key}.")
        stream = self._tracker[1]
        if self.match_key and self.match_key in ask_tracker(stream, [TRACKER_PENDING_KEYS]):
            self._offered_at = time.monotonic()
        # A host that was granted the board and never came would otherwise keep it from all the others.
        elif not self.match_key or time.monotonic() - self._offered_at > UNUSED_GRANT_S:
            self.match_key = f"{settings.key}:{os.urandom(8).hex()}"
            ask_tracker(stream, [TRACKER_PUT, settings.key, [self._port, self.match_key], settings.custom_addr or None])
            self._offered_at = time.monotonic()


def ask_tracker(stream: Stream, request: List[object]) -> Any:
    stream.write(pack_text(json.dumps(request)))
    return json.loads(read_text(stream))
