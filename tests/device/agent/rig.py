"""Real agents as child processes, and a host's side of them."""

import os
import re
import socket
import subprocess
import sys
import time

import psutil

from tunefarm.boards.session.agent_transport import AgentTransport, secure
from tunefarm.boards.session.client import BoardClient
from tunefarm.boards.tvm_rpc.handshake import greet
from tunefarm.core.arrays import TOLERANCES, make
from tunefarm.core.operands import Operand, TensorType
from tunefarm.core.runner import Expected, MeasureRequest, Timing

TOKEN = "the-token-of-these-tests"
QUICK = Timing(samples=2, min_sample_ms=1)


def until(condition, limit_s=30):
    deadline = time.monotonic() + limit_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def request(library, kernel, *, size=1000, seed=1, timing=QUICK, timeout_s=20):
    operand = Operand((size,), seed)
    expected = Expected((2 * make(operand)).tobytes())
    return MeasureRequest(
        library, kernel, (operand,), (TensorType((size,)),), (expected,), timing, timeout_s, TOLERANCES["float32"]
    )


class Counting:
    """A transport that counts what passes through another."""

    def __init__(self, inner):
        self.inner, self.frames, self.sent_bytes = inner, 0, 0

    def exchange(self, request, timeout_s):
        self.frames += 1
        self.sent_bytes += len(request)
        return self.inner.exchange(request, timeout_s)

    def close(self):
        self.inner.close()


class Agent:
    def __init__(self, python, file, folder, *flags, env=None, **options):
        folder.mkdir(exist_ok=True)
        self.cache, self._log = folder / "cache", folder / "log"
        environment = {**os.environ, "XDG_CACHE_HOME": str(self.cache), "LC_ALL": "C", **(env or {})}
        with self._log.open("w") as log:
            command = [python or sys.executable, "-S", file, *map(str, flags)]
            self.process = subprocess.Popen(command, stderr=log, env=environment, cwd=folder, **options)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def port(self):
        return int(until(lambda: re.search(r"Listening on .*:(\d+)", self.log))[1])

    @property
    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    @property
    def files(self):
        return sorted(path for path in self.cache.rglob("*") if path.is_file())

    def dial(self):
        return socket.create_connection(("127.0.0.1", self.port), 20)

    def greeted(self, lease_s=300):
        """The socket, and the salt in the agent's greeting."""
        sock = self.dial()
        return sock, greet(sock, "", lease_s, time.monotonic() + 20).salt

    def secured(self, lease_s=300, token=TOKEN):
        sock, salt = self.greeted(lease_s)
        return secure(sock, f"127.0.0.1:{self.port}", token, salt)

    def transport(self, lease_s=300, token=TOKEN):
        return AgentTransport(self.secured(lease_s, token), f"127.0.0.1:{self.port}")

    def client(self, lease_s=300, transport=None):
        return BoardClient(transport or self.transport(lease_s), f"127.0.0.1:{self.port}", "agent", lease_s, True)

    def stop(self):
        self.process.kill()
        self.process.wait()
