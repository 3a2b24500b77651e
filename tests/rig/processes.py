"""A command that can be killed, suspended and started again, and that never outlives the test."""

import os
import random
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tunefarm.core.folders import cache_folder
from tunefarm.core.processes import Child

_ports = random.SystemRandom()


def free_port():
    """Below the range of outgoing connections, so that none can take the port while its owner is down."""
    while True:
        port = _ports.randrange(12000, 32000)
        with suppress(OSError), socket.socket() as sock:
            sock.bind(("127.0.0.1", port))
            return port


def eventually(condition, what, timeout_s=60):
    """The first true value of `condition()`. `what` may be a function, for details that are known only afterwards."""
    deadline = time.monotonic() + timeout_s
    while True:
        before_s = time.thread_time()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what() if callable(what) else what}"
        # A costly look is taken less often, or it would take the core from what it waits for.
        time.sleep(min(0.25, max(0.02, 10 * (time.thread_time() - before_s))))


def alive(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return [process for process in processes if runs(process)]


class Process:
    """With `listens`, the command gets a socket bound there, and `{fd}` in it stands for the descriptor.

    One with an `address` stands for another machine, and has a cache of its own.
    """

    def __init__(self, command, folder, *, address=None, listens=False, env=None):
        self.command, self.folder, self.address = [str(word) for word in command], Path(folder), address
        self.link = None
        self._listens, self._env, self._child = listens, env or {}, None
        (self.folder / "tmp").mkdir(parents=True)
        self.start()

    @property
    def pid(self):
        return self._child.process.pid

    @property
    def running(self):
        return self._child is not None and self._child.process.poll() is None

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def family(self):
        """It and its descendants, but for the shell that ends them if the test dies."""
        members = []
        with suppress(psutil.NoSuchProcess):
            if self.running:
                members = [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]
        return members[:1] + [process for process in members[1:] if not self._is_watcher(process)]

    def _is_watcher(self, process):
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            return process.name() == "bash" and os.getpgid(process.pid) == self.pid
        return False

    def start(self):
        assert not self.running
        self.kill()
        env = {
            "TMPDIR": str(self.folder / "tmp"),
            "XDG_CACHE_HOME": str(self.folder / "cache") if self.address else str(cache_folder().parent),
            **self._env,
            "PYTHONPATH": str(Path(__file__).parent),
            "RIG_PYTHONPATH": self._env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")),
        }
        with ExitStack() as stack:
            log = stack.enter_context((self.folder / "log").open("ab"))
            fds = [stack.enter_context(socket.create_server(self.address)).fileno()] if self._listens else []
            command = [str(fds[0]) if word == "{fd}" else word for word in self.command]
            self._child = Child("become", command, pass_fds=fds, env=env, stdout=log, stderr=log)

    def kill(self):
        """As a power cut does, except that its connections are closed."""
        family = self.family()
        if self._child:
            self._child.kill()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        eventually(lambda: not alive(family), "killed processes to end")

    def restart(self):
        self.kill()
        self.start()

    def suspend(self):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.suspend()

    def resume(self):
        for process in reversed(self.family()):
            with suppress(psutil.NoSuchProcess):
                process.resume()
