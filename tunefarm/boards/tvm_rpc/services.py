"""TVM's tracker and proxy as child processes that are restarted when they die, and end with their owner."""

import errno
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

from tunefarm.core.address import Address
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.processes import Child

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 8.0
_STEADY_S = 10.0


def _listen(address: Address, role: str) -> socket.socket:
    try:
        family, _, _, _, where = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
        sock = socket.create_server(where, family=family, backlog=256)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        if code == errno.EADDRINUSE:
            raise TunefarmError(
                f"The {role} cannot listen at {address}: the port is taken. If a {role} runs there already, use it; "
                "otherwise choose another --port."
            ) from error
        cause = os.strerror(code).lower() if code > 0 else "the name is unknown"
        raise InputError(
            f"The {role} cannot listen at {address}: {cause}. --host takes an address of this machine, or "
            "0.0.0.0 for all of them, and --port a number above 1023."
        ) from error
    # Accepted sockets inherit these. TVM writes a message in pieces, which Nagle's algorithm would hold for 40 ms,
    # and it would never notice a peer that has lost power.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 4)):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


class Service:
    """Listens from the moment it is made (port 0 picks a free one), and keeps its port through restarts."""

    def __init__(
        self,
        role: str,
        address: Address,
        arguments: Sequence[str] = (),
        *,
        say: Callable[[str], None] = lambda message: None,
    ) -> None:
        self._role, self._arguments, self._say = role, arguments, say
        self._listener = _listen(address, role)
        self.address = Address(address.host, self._listener.getsockname()[1])
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._closing = threading.Event()
        self._lock = threading.Lock()
        self._child = self._start()
        self._keeper = threading.Thread(target=self._keep, name=role, daemon=True)
        self._keeper.start()

    @property
    def pid(self) -> int:
        return self._child.process.pid

    @property
    def last_words(self) -> str:
        """The end of what its processes have written to standard error."""
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), 1000, max(0, size - 1000)).decode(errors="replace")
        return tail.strip().rpartition("\n")[2]

    def _start(self) -> Child:
        listener = self._listener.fileno()
        arguments = [self._role, str(listener), *self._arguments]
        return Child("tunefarm.boards.tvm_rpc.serve", arguments, pass_fds=[listener], stderr=self._log)

    def _keep(self) -> None:
        pause_s = 0.0
        while True:
            started = time.monotonic()
            status = self._child.process.wait()
            failing = time.monotonic() - started < _STEADY_S
            pause_s = max(_SHORTEST_PAUSE_S, min(_LONGEST_PAUSE_S, 2 * pause_s) if failing else 0.0)
            with self._lock:
                self._child.kill()
            if self._closing.wait(pause_s):
                return
            self._say(f"The {self._role} ended with status {status} and is being restarted. {self.last_words}".strip())
            with self._lock:
                if self._closing.is_set():
                    return
                self._child = self._start()

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            self._child.kill()
        self._keeper.join()
        self._listener.close()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def start_tracker(address: Address, say: Callable[[str], None] = lambda message: None) -> Service:
    return Service("tracker", address, say=say)


def start_proxy(address: Address, tracker: Address, say: Callable[[str], None] = lambda message: None) -> Service:
    return Service("proxy", address, [str(tracker)], say=say)
