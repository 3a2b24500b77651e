"""Peers that have connected but not yet proved the token. None of them can keep another waiting."""

import hmac
import os
import select
import socket
import time
from typing import Callable, Dict, Generator, NamedTuple, Optional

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
from tunefarm.device.agent.settings import Settings
from tunefarm.device.agent.wire import CHALLENGE_BYTES, REFUSED, Hangup, Stream, frame_bytes, prove

MOST_CALLERS = 128


class Wish(NamedTuple):
    match_key: str
    lease_s: Optional[float]


# A handshake yields how many bytes it needs next, and is sent them.
def demand_proof(token: str, write: Callable[[bytes], None]) -> Generator[int, bytes, None]:
    """Nothing but the proof is read from a peer until that is right."""
    challenge = os.urandom(CHALLENGE_BYTES)
    write(frame_bytes(challenge))
    size = int.from_bytes((yield 8), "little")
    if size > CHALLENGE_BYTES:
        raise Hangup(f"its proof has {size} bytes")
    if not hmac.compare_digest((yield size), prove(token, challenge)):
        write(frame_bytes(REFUSED))
        raise Hangup("its token is not the one in this file")


def handshake(
    settings: Settings, registration: Optional[Registration], write: Callable[[bytes], None]
) -> Generator[int, bytes, Wish]:
    if (yield 4) != pack_int(RPC_MAGIC):
        raise Hangup("it is not an RPC client")
    size = int.from_bytes((yield 4), "little")
    if size > MAX_TEXT_BYTES:
        raise Hangup(f"it announced a text of {size} bytes")
    wish = Wish(*parse_client_key((yield size).decode("utf-8", "replace")))
    if registration and wish.match_key not in (registration.match_key, "", settings.key):
        write(pack_int(RPC_MISMATCH))
        raise Hangup("it asked for another key, or its grant is out of date")
    write(server_greeting(settings.key))
    yield from demand_proof(settings.token, write)
    return wish


class Caller:
    def __init__(
        self, connection: socket.socket, peer: str, settings: Settings, registration: Optional[Registration]
    ) -> None:
        self.connection, self.peer = connection, peer
        self.stream: Stream = open_stream(connection)
        self.due_at = time.monotonic() + NETWORK_LIMIT_S
        self.has_spoken = False
        self.wish: Optional[Wish] = None
        """Set once the caller has proved the token."""
        self._steps = handshake(settings, registration, self.stream.write)
        self._needed, self._heard = next(self._steps), b""

    def listen(self) -> None:
        """Takes what has arrived, and waits for nothing."""
        self.has_spoken = True
        data = self.connection.recv(self._needed - len(self._heard))
        if not data:
            raise Hangup("it closed the connection")
        self._heard += data
        try:
            while len(self._heard) == self._needed:
                self._needed, self._heard = self._steps.send(self._heard), b""
        except StopIteration as end:
            self.wish = end.value


class Callers:
    def __init__(self, listener: socket.socket, settings: Settings, registration: Optional[Registration]) -> None:
        self._listener, self._settings, self._registration = listener, settings, registration
        self._waiting: Dict[socket.socket, Caller] = {}

    def admit(self, wait_s: float) -> Optional[Caller]:
        """One that has just proved the token, if any. It is then the receiver's to close."""
        for connection in select.select([self._listener, *self._waiting], [], [], wait_s)[0]:
            caller = self._waiting.get(connection)
            try:
                if connection is self._listener:
                    self._accept()
                elif caller:
                    caller.listen()
            except (Hangup, OSError) as error:
                if caller:
                    self._turn_away(caller, str(error))
            if caller and caller.wish:
                del self._waiting[connection]
                self._drop_silent()
                return caller
        for caller in [caller for caller in self._waiting.values() if caller.due_at < time.monotonic()]:
            self._turn_away(caller, "its time ran out")
        return None

    def resume(self) -> None:
        """After a lease, which those who waited through it are not to blame for."""
        for caller in self._waiting.values():
            caller.due_at = time.monotonic() + NETWORK_LIMIT_S

    def _accept(self) -> None:
        connection, (peer, *_) = self._listener.accept()
        if len(self._waiting) >= MOST_CALLERS:
            oldest = min(self._waiting.values(), key=lambda caller: (caller.has_spoken, caller.due_at))
            self._turn_away(oldest, "too many are waiting")
        self._waiting[connection] = Caller(connection, peer, self._settings, self._registration)

    def _drop_silent(self) -> None:
        speaking = select.select(list(self._waiting), [], [], 0)[0]
        for caller in list(self._waiting.values()):
            if not caller.has_spoken and caller.connection not in speaking:
                self._turn_away(caller, "it said nothing")

    def _turn_away(self, caller: Caller, reason: str) -> None:
        log(f"Turned {caller.peer} away: {reason}.")
        del self._waiting[caller.connection]
        caller.connection.close()
