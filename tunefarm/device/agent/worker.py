"""The child process in which kernels run, and the agent's handle on it."""

import ctypes
import os
import resource
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, Optional, Sequence

from tunefarm.device.agent.memory import MemoryWatch
from tunefarm.device.agent.native_calls import NativeCalls
from tunefarm.device.onboard.native import OVERFLOW
from tunefarm.device.onboard.tensors import BundleError
from tunefarm.device.shared.wire import (
    MAX_MESSAGE_BYTES,
    Bytes,
    Fields,
    Hangup,
    Message,
    Stream,
    frame_bytes,
    pack_message,
    read_frame,
    unpack_message,
)

PR_SET_PDEATHSIG = 1
PIPE_SILENCE_S = 5.0
REAP_LIMIT_S = 3.0
OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)


class WorkerTimeout(Exception):
    pass


class WorkerDied(Exception):
    def __init__(self, status: Optional[int]) -> None:
        super().__init__(describe_end(status))
        # No fault in a kernel raises these signals: a person, a service manager or the lack of memory sent them.
        self.killed = status is not None and os.WIFSIGNALED(status) and os.WTERMSIG(status) in OUTSIDE_SIGNALS


class BoardFault(Exception):
    """Something is wrong with the board itself, whatever kernel it is given."""


def end_with_parent(parent_pid: int) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        os._exit(0)


def close_all_but(kept_fd: int) -> None:
    """The agent's sockets and locks must end when the agent closes them."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd != kept_fd:
            with suppress(OSError):
                os.close(fd)


def become_worker(parent_pid: int, channel_fd: int) -> None:
    end_with_parent(parent_pid)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    close_all_but(channel_fd)
    # A limit of 1, unlike 0, also keeps a crash from Ubuntu's crash reporter, which takes seconds and fills the card.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_CORE, (1, 1))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def serve_steps(channel_fd: int, runtime_path: str) -> None:
    stream = Stream(channel_fd, channel_fd, silence_s=365 * 86400)
    calls = None
    while True:
        request = unpack_message(read_frame(stream.read, MAX_MESSAGE_BYTES))
        try:
            calls = calls or NativeCalls(runtime_path)
            answer = pack_message(*getattr(calls, request.fields.pop("step"))(*request.blobs, **request.fields))
        except BundleError as error:
            answer = pack_message({"status": error.status, "error": str(error)})
        except (OSError, AttributeError) as error:
            answer = pack_message({"fault": str(error)})
        stream.write(frame_bytes(answer))


def describe_end(status: Optional[int]) -> str:
    if status is None:
        return "had ended, or is stuck in a driver"
    if not os.WIFSIGNALED(status):
        return f"exited with status {os.WEXITSTATUS(status)}"
    number = os.WTERMSIG(status)
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    hint = {"SIGKILL": ", probably for lack of memory", "SIGILL": ", an instruction that this CPU lacks"}
    return f"was killed by {name}{hint.get(name, '')}"


class Worker:
    """Forked, which takes a millisecond. That is safe because the agent has one thread and never starts CUDA."""

    def __init__(self, runtime_path: Path) -> None:
        self.kernels_run = 0
        self.bundle: Optional[Path] = None
        self._memory = MemoryWatch()
        self._socket, theirs = socket.socketpair()
        parent_pid = os.getpid()
        self._pid = os.fork()
        if not self._pid:
            try:
                become_worker(parent_pid, theirs.fileno())
                serve_steps(theirs.fileno(), str(runtime_path))
            finally:
                os._exit(1)
        theirs.close()
        self._stream = Stream(self._socket.fileno(), self._socket.fileno(), PIPE_SILENCE_S)

    @property
    def alive(self) -> bool:
        return self._socket.fileno() >= 0

    def peak_bytes(self, on_gpu: bool) -> int:
        return self._memory.look(self._pid, on_gpu)

    def call(
        self, wait: Callable[[float, int], bool], limit_s: float, request: Fields, blobs: Sequence[Bytes] = ()
    ) -> Message:
        """Asks for one of `NativeCalls`. What goes wrong also ends the worker, as its state is then unknown."""
        try:
            self._send(pack_message(request, blobs))
            if not wait(limit_s, self._stream.read_fd):
                raise WorkerTimeout(f"it did not end within {limit_s:.3g} s")
            answer = self._receive()
            if "fault" in answer.fields:
                raise BoardFault(f"The runtime cannot work on this board: {answer.fields['fault']}.")
            if "error" in answer.fields:
                raise BundleError(answer.fields["error"], status=answer.fields["status"])
        except BaseException as error:
            # After an overflow the bundle is still whole, and loading it again would compile every kernel.
            if not (isinstance(error, BundleError) and error.status == OVERFLOW):
                self.end()
            raise
        return answer

    def _send(self, message: bytes) -> None:
        try:
            self._stream.write(frame_bytes(message))
        except Hangup as error:
            raise WorkerDied(self.end()) from error

    def _receive(self) -> Message:
        try:
            return unpack_message(read_frame(self._stream.read, MAX_MESSAGE_BYTES))
        except Hangup as error:
            raise WorkerDied(self.end()) from error

    def end(self) -> Optional[int]:
        """Kills the process, and gives its wait status if it had not been ended before and does end."""
        if not self.alive:
            return None
        os.kill(self._pid, signal.SIGKILL)
        self._socket.close()
        # A process inside the GPU's driver may take long to die, and the agent must keep answering.
        give_up_at = time.monotonic() + REAP_LIMIT_S
        while time.monotonic() < give_up_at:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == self._pid:
                return status
            time.sleep(0.001)
        return None
