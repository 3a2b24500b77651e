"""Peers that have connected but not yet proved the token. None of them can keep another waiting."""

import select
import socket
import ssl
import time
from contextlib import suppress
from typing import Callable, Generator, List, NamedTuple, Optional, Union

from tunefarm.device.agent.registration import (
    MAX_TEXT_BYTES,
    NETWORK_LIMIT_S,
    RPC_MAGIC,
    RPC_MISMATCH,
    Registration,
    log,
    open_stream,
    pack_int,
    parse_client_key,
    server_greeting,
)
from tunefarm.device.shared.settings import Settings
from tunefarm.device.shared.wire import Hangup

MOST_CALLERS = 128


class Wish(NamedTuple):
    match_key: str
    lease_s: Optional[float]


Handshake = Generator[int, bytes, Wish]
"""It yields how many bytes it needs next, and is sent them."""


def handshake(settings: Settings, registration: Optional[Registration], write: Callable[[bytes], None]) -> Handshake:
    """TVM's handshake, which comes before that of TLS."""
    if (yield 4) != pack_int(RPC_MAGIC):
        raise Hangup("it is not an RPC client")
    size = int.from_bytes((yield 4), "little")
    if size > MAX_TEXT_BYTES:
        raise Hangup(f"it announced a text of {size} bytes")
    wish = Wish(*parse_client_key((yield size).decode("utf-8", "replace")))
    if registration and wish.match_key not in (registration.match_key, "", settings.key):
        write(pack_int(RPC_MISMATCH))
        raise Hangup("it asked for another key, or its grant is out of date")
    write(server_greeting(settings))
    return wish


def why_turned_away(error: Exception) -> str:
    if isinstance(error, ssl.SSLError):
        return f"it did not prove the token that this file was written with ({error.reason or 'it hung up'})"
    return str(error)


class Admitted(NamedTuple):
    """A host that has proved the token."""

    connection: ssl.SSLSocket
    peer: str
    wish: Wish


class Caller:
    def __init__(self, connection: socket.socket, peer: str, steps: Handshake, tls: ssl.SSLContext) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.peer = peer
        self.due_at = time.monotonic() + NETWORK_LIMIT_S
        self.has_spoken = False
        self._steps = steps
        self._tls = tls
        self._needed = next(steps)
        self._heard = b""
        self._securing: Optional[Admitted] = None

    def fileno(self) -> int:
        return self.connection.fileno()

    def listen(self) -> Optional[Admitted]:
        """Takes what has arrived, and waits for nothing."""
        if self._securing is None:
            self._hear_greeting()
            return None
        try:
            self._securing.connection.do_handshake()
        except ssl.SSLWantReadError:
            return None
        return self._securing

    def _hear_greeting(self) -> None:
        data = self.connection.recv(self._needed - len(self._heard))
        if not data:
            raise Hangup("it closed the connection")
        self.has_spoken = True
        self._heard += data
        try:
            while len(self._heard) == self._needed:
                self._needed = self._steps.send(self._heard)
                self._heard = b""
        except StopIteration as end:
            secured = self._tls.wrap_socket(self.connection, server_side=True, do_handshake_on_connect=False)
            self.connection = secured
            self._securing = Admitted(secured, self.peer, end.value)


class Callers:
    def __init__(
        self, listener: socket.socket, settings: Settings, registration: Optional[Registration], tls: ssl.SSLContext
    ) -> None:
        self._listener = listener
        self._settings = settings
        self._registration = registration
        self._tls = tls
        self._waiting: List[Caller] = []

    def admit(self, wait_s: float) -> Optional[Admitted]:
        """One that has just proved the token, if any. It is then the receiver's to close."""
        watched: List[Union[socket.socket, Caller]] = [self._listener, *self._waiting]
        ready = select.select(watched, [], [], wait_s)[0]
        for caller in [caller for caller in self._waiting if caller in ready]:
            try:
                admitted = caller.listen()
            except (Hangup, OSError) as error:
                self._turn_away(caller, why_turned_away(error))
                continue
            if admitted:
                self._waiting.remove(caller)
                self._drop_silent()
                return admitted
        if self._listener in ready:
            with suppress(OSError):
                self._accept()
        for caller in [caller for caller in self._waiting if caller.due_at < time.monotonic()]:
            self._turn_away(caller, "its time ran out")
        return None

    def resume(self) -> None:
        """After a lease, which those who waited through it are not to blame for."""
        for caller in self._waiting:
            caller.due_at = time.monotonic() + NETWORK_LIMIT_S

    def _accept(self) -> None:
        connection, (peer, *_) = self._listener.accept()
        if len(self._waiting) >= MOST_CALLERS:
            oldest = min(self._waiting, key=lambda caller: (caller.has_spoken, caller.due_at))
            self._turn_away(oldest, "too many are waiting")
        steps = handshake(self._settings, self._registration, open_stream(connection).write)
        self._waiting.append(Caller(connection, peer, steps, self._tls))

    def _drop_silent(self) -> None:
        speaking = select.select(self._waiting, [], [], 0)[0]
        for caller in list(self._waiting):
            if not caller.has_spoken and caller not in speaking:
                self._turn_away(caller, "it said nothing")

    def _turn_away(self, caller: Caller, reason: str) -> None:
        # A daemon looks whether a board is there by connecting and hanging up.
        if caller.has_spoken:
            log(f"Turned {caller.peer} away: {reason}.")
        self._waiting.remove(caller)
        caller.connection.close()
