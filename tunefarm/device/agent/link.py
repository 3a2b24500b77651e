"""The board's end of a lease: one frame back for each frame from the host, and never a long silence."""

import select
import time
from typing import Optional

from tunefarm.device.shared.wire import (
    MORE,
    Hangup,
    Message,
    Stream,
    add_piece,
    frame_bytes,
    read_frame,
    split_message,
    unpack_message,
)

PULSE_S = 1.0


class Link:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._owes_frame = False
        self._heard_at = time.monotonic()

    def receive(self) -> Message:
        message = bytearray()
        while not add_piece(message, self._read()):
            self._write(MORE)
        return unpack_message(message)

    def reply(self, message: bytes) -> None:
        for frame in split_message(message):
            if not self._owes_frame:
                self._read_poll()
            self._write(frame)

    def wait(self, timeout_s: float = 0.0, fd: Optional[int] = None) -> bool:
        """Whether `fd` became readable in time. Meanwhile tells the host that work goes on, and notices if it left."""
        end = time.monotonic() + timeout_s
        watched = [self._stream.read_fd] + ([] if fd is None else [fd])
        while True:
            now = time.monotonic()
            if self._owes_frame and now - self._heard_at >= PULSE_S:
                self._write(MORE)
            elif now - self._heard_at > self._stream.silence_s:
                raise Hangup(f"it was silent for {self._stream.silence_s:g} s")
            pulse_in_s = self._heard_at + PULSE_S - now if self._owes_frame else PULSE_S
            ready = select.select(watched, [], [], max(0.0, min(end - now, pulse_in_s, self._stream.patience_s())))[0]
            if self._stream.read_fd in ready:
                self._read_poll()
            if fd in ready:
                return True
            # The whole board stood still, or the host stalled in mid-frame. That time was not the kernel's.
            if time.monotonic() - now > 2 * PULSE_S:
                end += time.monotonic() - now
            if time.monotonic() >= end:
                return False

    def _read(self) -> bytes:
        frame = read_frame(self._stream.read)
        self._owes_frame, self._heard_at = True, time.monotonic()
        return frame

    def _read_poll(self) -> None:
        if self._read() != MORE:
            raise Hangup("it sent a request before the last one was answered")

    def _write(self, frame: bytes) -> None:
        self._stream.write(frame_bytes(frame))
        self._owes_frame = False
