"""Starts the agent on a stock TVM server, and carries the agent's frames over the same connection.

TVM's client takes no open socket and has no deadlines, so it runs in a child process and reaches the server through
a loopback relay here. It is needed only for the upload: after that the bridge (bridge.c) owns the server's end.
"""

import os
import secrets
import socket
import struct
import time
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from queue import Empty, Full, LifoQueue

from tunefarm.boards.agent_file import agent_source
from tunefarm.boards.tvm_rpc.handshake import MAGIC, reason, receive, receive_int, receive_sized, send, sized
from tunefarm.core.address import Address
from tunefarm.core.device import tvm_version
from tunefarm.core.errors import BoardLost, BoardRefused, TunefarmError
from tunefarm.core.processes import Child
from tunefarm.core.runner import Transport

ANSWER_S = 10.0
_CLIENT_S = 300.0
"""For our own child, which may have to import TVM and compile the bridge."""
_LENGTH = struct.Struct("<Q")
"""Starts a TVM packet and a frame of the agent's alike."""
_PIECE_BYTES = 1 << 17
"""A time-out applies to each piece of this size, so that a slow link is not a lost one."""
_TVM_GOODBYE = struct.pack("<i", 1)
_TVM_EXCEPTION = struct.pack("<i", 5)
_MARK = b"tunefarm bridge 1\n"
_CALLS_THAT_PROVE_THE_VERSION = 2


def _read(sock: socket.socket, timeout_s: float) -> bytes:
    (size,) = _LENGTH.unpack(receive(sock, _LENGTH.size, time.monotonic() + timeout_s))
    pieces = (min(_PIECE_BYTES, size - start) for start in range(0, size, _PIECE_BYTES))
    return b"".join(receive(sock, piece, time.monotonic() + timeout_s) for piece in pieces)


def _write(sock: socket.socket, body: bytes, timeout_s: float, then: bytes = b"") -> None:
    data = _LENGTH.pack(len(body)) + body + then
    for start in range(0, len(data), _PIECE_BYTES):
        send(sock, data[start : start + _PIECE_BYTES], time.monotonic() + timeout_s)


class _StockTransport:
    def __init__(self, sock: socket.socket, address: Address) -> None:
        self._sock, self._address = sock, address

    def exchange(self, request: bytes, timeout_s: float) -> bytes:
        try:
            _write(self._sock, request, timeout_s)
            reply = _read(self._sock, timeout_s)
            # When the lease runs out, the server writes a packet of its own into the stream.
            if reply.startswith(_TVM_EXCEPTION) and b"RPCSessionTimeoutError" in reply[:64]:
                raise ConnectionError("the lease ran out")
        except OSError as error:
            self.close()
            raise BoardLost(f"The board at {self._address} was lost: {reason(error)}.") from error
        return reply

    def close(self) -> None:
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)
        self._sock.close()


class _UploadFailed(Exception):
    def __init__(self, ours: bool, message: str) -> None:
        lines = message.strip().splitlines()
        super().__init__(lines[-1][:300].rstrip(".") if lines else "no reason given")
        self.ours = ours


class _Uploader:
    def __init__(self) -> None:
        self._orders, theirs = Pipe()
        with theirs:
            self.child = Child("tunefarm.boards.tvm_rpc.uploader", [str(theirs.fileno())], pass_fds=[theirs.fileno()])

    def accept(self) -> socket.socket:
        """Orders an upload, and answers the client's handshake in the server's stead."""
        key = secrets.token_hex(8)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._orders.send((listener.getsockname()[1], key, agent_source()))
            self._await(listener)
            client = listener.accept()[0]
        deadline = time.monotonic() + _CLIENT_S
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if receive_int(client, deadline) != MAGIC or receive_sized(client, 64, deadline) != f"client:{key}".encode():
            client.close()
            raise ConnectionError("another process took the relay's port")
        send(client, struct.pack("<i", MAGIC) + sized(b"server:"), deadline)
        return client

    def next_packet(self, client: socket.socket) -> bytes:
        self._await(client)
        try:
            return _read(client, _CLIENT_S)
        except OSError:
            self._await(None)
            raise

    def _await(self, sock: socket.socket | None) -> None:
        ready = wait([self._orders, sock] if sock else [self._orders], _CLIENT_S)
        if self._orders in ready:
            try:
                raise _UploadFailed(*self._orders.recv())
            except (EOFError, OSError):
                raise _UploadFailed(False, "TVM's client crashed") from None
        if not ready:
            raise _UploadFailed(False, "TVM's client hung")

    def close(self) -> None:
        self.child.kill()
        self._orders.close()


_idle: LifoQueue[_Uploader] = LifoQueue(2)


def _forget_uploaders() -> None:
    """They are the parent's."""
    global _idle
    _idle = LifoQueue(2)


os.register_at_fork(after_in_child=_forget_uploaders)


def _take_uploader() -> _Uploader:
    with suppress(Empty):
        while (uploader := _idle.get_nowait()).child.process.poll() is not None:
            uploader.close()
        return uploader
    return _Uploader()


def _old_tvm(address: Address, symptom: str) -> BoardRefused:
    return BoardRefused(
        f"The server at {address} greets but cannot be used ({symptom}). If this happens each time, it has an old "
        f"TVM: install apache-tvm=={tvm_version()} there, or run the agent (`tunefarm agent`), which needs no TVM.",
        str(address),
    )


def _upload(uploader: _Uploader, sock: socket.socket, address: Address) -> None:
    """Passes on whole packets only, because a server that is left with half of one exits with an error."""
    answers = 0
    try:
        with uploader.accept() as client:
            # TVM's client also says goodbye when it gives up on the very first answer, and reports why just after.
            while (packet := uploader.next_packet(client)) != _TVM_GOODBYE or answers < _CALLS_THAT_PROVE_THE_VERSION:
                if packet == _TVM_GOODBYE:
                    continue
                _write(client, _call(sock, address, packet, answers), _CLIENT_S)
                answers += 1
        _write(sock, _TVM_GOODBYE, ANSWER_S, then=_MARK)
    except _UploadFailed as error:
        if not answers:
            raise TunefarmError(f"TVM's RPC client does not start here: {error}. Check `import tvm.rpc`.") from error
        if error.ours:
            raise BoardRefused(f"The server at {address} cannot be used: {error}.", str(address)) from error
        raise _old_tvm(address, str(error)) from error
    except OSError as error:
        raise BoardLost(f"The board at {address} was lost while the agent was sent: {reason(error)}.") from error


def _call(sock: socket.socket, address: Address, packet: bytes, answers: int) -> bytes:
    try:
        _write(sock, packet, ANSWER_S)
        return _read(sock, ANSWER_S)
    except OSError as error:
        if answers < _CALLS_THAT_PROVE_THE_VERSION:
            raise _old_tvm(address, f"on its first call, {reason(error)}") from error
        raise


def launch_agent(sock: socket.socket, address: Address) -> Transport:
    """`sock` has been through the handshake."""
    uploader = _take_uploader()
    try:
        _upload(uploader, sock, address)
    except BaseException:
        uploader.close()
        raise
    try:
        _idle.put_nowait(uploader)
    except Full:
        uploader.close()
    return _StockTransport(sock, address)
