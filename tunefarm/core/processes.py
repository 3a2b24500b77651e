"""Child processes that end with their parent, even when it is killed outright."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

# The watcher blocks on a pipe that only the parent holds open, and then kills the whole group. TVM's servers fork
# children of their own, which a parent-death signal would miss. It closes the descriptors meant for the child, so
# that the parent sees them end when the child does.
_WATCHED = '({close} read -r -u {lifeline} _; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" {lifeline}<&-'


class Child:
    """`python -m module`, in a process group of its own that Ctrl-C does not reach."""

    def __init__(
        self,
        module: str,
        arguments: Sequence[str] = (),
        *,
        pass_fds: Sequence[int] = (),
        env: Mapping[str, str] | None = None,
        stdout: int | IO[Any] | None = subprocess.DEVNULL,
        stderr: int | IO[Any] | None = subprocess.DEVNULL,
    ) -> None:
        watched, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb")
        script = _WATCHED.format(close="".join(f"exec {fd}<&-; " for fd in pass_fds), lifeline=watched)
        try:
            self.process = subprocess.Popen(
                ["bash", "-c", script, "tunefarm", sys.executable, "-P", "-m", module, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env={**os.environ, **(env or {})},
                pass_fds=(watched, *pass_fds),
                process_group=0,
            )
        finally:
            os.close(watched)

    def kill(self) -> None:
        if not self._lifeline.closed:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self._lifeline.close()
        self.process.wait()
