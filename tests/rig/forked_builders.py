"""Builders that are forked from one process, which has imported the compiler once for all the tests.

That import is most of what a small job's builders do. Each is still a process of its own, with the environment and the
working folder of the test that asks for it. A command that runs in a subprocess starts its builders as a user's does.
"""

import importlib
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from types import SimpleNamespace

from tunefarm.core.processes import Child

_IMPORTED = ("tunefarm.compiler.build", "tunefarm.farm.builders.planning", "tunefarm.daemon.transfers")


class ForkServer:
    """It starts when the first builder is asked for."""

    def __init__(self):
        self._lock, self._child, self._connection = threading.Lock(), None, None

    def close(self):
        if self._child:
            self._child.kill()
            self._connection.close()

    def builder(self, module, arguments, *, pass_fds, env):
        """In place of `Child`."""
        with self._lock:
            if not self._child:
                self._start(env)
            self._connection.send((module, {**os.environ, **env}, os.getcwd()))
            send_handle(self._connection, pass_fds[0], None)
            return _Builder(self, self._connection.recv())

    def end(self, pid):
        """Gives its exit status."""
        with self._lock:
            self._connection.send(pid)
            return self._connection.recv()

    def _start(self, env):
        ours, theirs = socket.socketpair()
        with theirs:
            env = {**env, "PYTHONPATH": str(Path(__file__).parents[2])}
            self._child = Child(__name__, [str(theirs.fileno())], pass_fds=[theirs.fileno()], env=env, stderr=None)
        self._connection = Connection(ours.detach())


class _Builder:
    def __init__(self, server, pid):
        self._server, self.process = server, SimpleNamespace(pid=pid, returncode=None)

    def kill(self):
        if self.process.returncode is None:
            self.process.returncode = self._server.end(self.process.pid)


def _fork(requests, module, environment, folder):
    descriptor = recv_handle(requests)
    if pid := os.fork():
        os.setpgid(pid, pid)
        os.close(descriptor)
        return pid
    try:
        requests.close()
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        importlib.import_module(module).serve(Connection(descriptor))
    finally:
        os._exit(1)


def _end(pid):
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(requests):
    before = set(os.environ.items())
    for name in _IMPORTED:
        importlib.import_module(name)
    set_by_imports = dict(os.environ.items() - before)
    while True:
        match requests.recv():
            case module, environment, folder:
                requests.send(_fork(requests, module, environment | set_by_imports, folder))
            case pid:
                requests.send(_end(pid))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
