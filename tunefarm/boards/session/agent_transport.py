"""Frames to and from an agent, over a socket that has been through TVM's handshake."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tunefarm.boards.session.token import token_path
from tunefarm.core.address import Address
from tunefarm.core.errors import BoardLost, BoardRefused
from tunefarm.device.agent.wire import ACCEPTED, CHALLENGE_BYTES, Hangup, frame_bytes, prove, read_frame

PROOF_TIMEOUT_S = 10.0


class AgentTransport:
    """Takes the socket over and proves the token. A time-out bounds a silence, so a slow link is not a lost one."""

    def __init__(self, sock: socket.socket, token: str) -> None:
        self._socket = sock
        self._peer = "an unknown address"
        with self._as_board_lost(PROOF_TIMEOUT_S):
            if sock.family in (socket.AF_INET, socket.AF_INET6):
                self._peer = str(Address(*sock.getpeername()[:2]))
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            challenge = read_frame(self._read, CHALLENGE_BYTES)
        if self.exchange(prove(token, challenge), PROOF_TIMEOUT_S) != ACCEPTED:
            self.close()
            raise BoardRefused(
                f"The agent at {self._peer} has another token. Set TUNEFARM_TOKEN to the one at the top of its file, "
                f"or give the board a new file from `tunefarm agent`, which takes the token from {token_path()}.",
                self._peer,
            )

    def exchange(self, request: bytes, timeout_s: float) -> bytes:
        with self._as_board_lost(timeout_s):
            rest = memoryview(frame_bytes(request))
            while rest:
                rest = rest[self._socket.send(rest) :]
            return read_frame(self._read)

    def close(self) -> None:
        # Unlike close, shutdown wakes a thread that is waiting on the socket.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            chunk = self._socket.recv(count - len(data))
            if not chunk:
                raise Hangup("the connection was closed")
            data += chunk
        return bytes(data)

    @contextmanager
    def _as_board_lost(self, timeout_s: float) -> Iterator[None]:
        try:
            self._socket.settimeout(timeout_s)
            yield
        except (OSError, Hangup) as error:
            self.close()
            cause = f"it was silent for {timeout_s:g} s" if isinstance(error, TimeoutError) else str(error)
            raise BoardLost(f"The agent at {self._peer} was lost: {cause}.") from error
