"""Frames to and from an agent, and the handshake in which it and this host prove the token to each other."""

import socket
import ssl
from contextlib import suppress

from tunefarm.boards.session.keys import host_context
from tunefarm.boards.session.token import token_path
from tunefarm.boards.tvm_rpc.handshake import reason
from tunefarm.core.errors import BoardLost, Untrusted
from tunefarm.device.shared.wire import Hangup, frame_bytes, read_frame

PROOF_TIMEOUT_S = 10.0
"""For the whole handshake."""


def secure(sock: socket.socket, address: str, token: str, salt: str) -> ssl.SSLSocket:
    """Takes over a socket that has been through TVM's handshake. The peer must have a key that the token stands for."""
    context = host_context(token, salt)
    try:
        sock.settimeout(PROOF_TIMEOUT_S)
        return context.wrap_socket(sock)
    except ssl.SSLCertVerificationError as error:
        raise Untrusted(
            f"The agent at {address} has another token. Set TUNEFARM_TOKEN to the token of whoever wrote its file, "
            f"or give the board a new file from `tunefarm agent`, which takes the token from {token_path()}.",
            address,
        ) from error
    except OSError as error:
        cause = "its TLS handshake failed" if isinstance(error, ssl.SSLError) else reason(error)
        raise Untrusted(
            f"What greets as an agent at {address} did not prove the token ({cause}). If the board is yours, look at "
            "its log and its link.",
            address,
        ) from error


class AgentTransport:
    """Takes the socket over. A time-out bounds a silence, so a slow link is not a lost one."""

    def __init__(self, sock: socket.socket, address: str) -> None:
        self._socket = sock
        self._address = address

    def exchange(self, request: bytes, timeout_s: float) -> bytes:
        try:
            self._socket.settimeout(timeout_s)
            rest = memoryview(frame_bytes(request))
            while rest:
                rest = rest[self._socket.send(rest) :]
            return read_frame(self._read)
        except (OSError, Hangup) as error:
            self.close()
            cause = f"it was silent for {timeout_s:g} s" if isinstance(error, TimeoutError) else str(error)
            raise BoardLost(f"The agent at {self._address} was lost: {cause}.") from error

    def close(self) -> None:
        # Unlike close, shutdown wakes a thread that is waiting on the socket. That of a TLS socket first drops the
        # encryption, so that another thread could send a piece in clear.
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        self._socket.close()

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            chunk = self._socket.recv(count - len(data))
            if not chunk:
                raise Hangup("the connection was closed")
            data += chunk
        return bytes(data)
