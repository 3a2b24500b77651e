"""The real agent, as a child of the kit, which speaks to it as a host would."""

import os
import subprocess
import sys
from functools import partial
from typing import Callable, Optional, Sequence

from tunefarm.device.kit.examination import Failed
from tunefarm.device.shared.asking import Files, FilesLost, ask_supplying, exchange_message
from tunefarm.device.shared.wire import Bytes, Fields, Hangup, Message, Stream, frame_bytes, pack_message, read_frame

_SILENCE_S = 60.0


class OwnAgent:
    """One that dies is started again for the next request. All that it keeps goes into `scratch`."""

    def __init__(self, program: str, scratch: str, runtime: str, read: Callable[[str], bytes]) -> None:
        self._program, self._scratch, self._runtime = program, scratch, {runtime: partial(read, runtime)}
        self._process: Optional["subprocess.Popen[bytes]"] = None

    def open(self) -> Fields:
        """Gives `gpu`, or where that is None, `gpu_error`."""
        environment = dict(os.environ, XDG_CACHE_HOME=self._scratch, TUNEFARM_CPU_ONLY="")
        command = [sys.executable, "-S", self._program, "--stdio", "--silence-limit", "600"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
        )
        assert self._process.stdin and self._process.stdout
        self._stream = Stream(self._process.stdout.fileno(), self._process.stdin.fileno(), _SILENCE_S)
        return self.ask({"request": "open", "runtime": next(iter(self._runtime))}, (), {}).fields

    def ask(self, fields: Fields, blobs: Sequence[bytes], files: Files) -> Message:
        if self._process is None:
            self.open()
        try:
            return ask_supplying(self._ask, fields, blobs, {**self._runtime, **files})
        except (Hangup, FilesLost) as error:
            self.close()
            raise Failed(f"The agent failed: {error}.") from error

    def close(self) -> None:
        if self._process is not None:
            with self._process:
                self._process.kill()
        self._process = None

    def _ask(self, fields: Fields, blobs: Sequence[Bytes]) -> Message:
        answer = exchange_message(self._exchange, pack_message(fields, blobs))
        if "fault" in answer.fields:
            raise Failed(answer.fields["fault"])
        return answer

    def _exchange(self, frame: bytes) -> bytes:
        self._stream.write(frame_bytes(frame))
        return read_frame(self._stream.read)
