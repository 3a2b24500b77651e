"""This machine as a board: an agent in a child process, which only its parent can reach."""

import hashlib
import os
import socket
import subprocess
import sys
from pathlib import Path

from tunefarm.boards.agent_file import agent_source
from tunefarm.boards.session.agent_transport import AgentTransport
from tunefarm.core.errors import HostFault
from tunefarm.core.folders import cache_folder
from tunefarm.core.staging import replacing

ADDRESS = "localhost"
_INSTANCE = "private"
"""Part of the board's identity, which results folders hold."""
_ENDING_S = 5.0


def _agent_file() -> Path:
    source = agent_source().encode()
    path = cache_folder() / "own-agent" / f"{hashlib.sha256(source).hexdigest()[:16]}.py"
    if not (path.exists() and path.read_bytes() == source):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, mode=0o600) as file:
            file.write(source)
    return path


class OwnAgentTransport(AgentTransport):
    """The agent's standard input and output are one end of a socket pair. It ends when the other end closes."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-S", _agent_file(), "--stdio"],
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.DEVNULL,
                    env={**os.environ, "TUNEFARM_INSTANCE": _INSTANCE},
                    process_group=0,
                )
        except OSError as error:
            ours.close()
            raise HostFault(
                f"This machine's agent cannot be started from {cache_folder()}: {error.strerror}. "
                "Free some disk space or memory, or set XDG_CACHE_HOME to another folder."
            ) from error
        super().__init__(ours, ADDRESS)

    def close(self) -> None:
        super().close()
        try:
            self._process.wait(_ENDING_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
