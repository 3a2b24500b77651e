"""The bytes between host and board: frames and messages."""

import json
import os
import select
import struct
import time
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Union

Bytes = Union[bytes, bytearray, memoryview]
Fields = Dict[str, Any]

PROTOCOL = 2
"""The version of the handshake, of the messages, and of the runtime's functions that the agent calls."""

# A frame's first byte. MORE also asks for a frame in return, so alone it serves as "still here" and as "go on".
LAST = b"\x00"
MORE = b"\x01"
PIECE_BYTES = 512 * 1024
MAX_FRAME_BYTES = 1 + PIECE_BYTES
MAX_MESSAGE_BYTES = 1 << 30
CHUNK_BYTES = 4 << 20
"""As much of a file as a slow card reads or writes between two signs of life."""


class Hangup(Exception):
    """The peer closed the connection, went silent, or broke the protocol."""


class Message(NamedTuple):
    fields: Fields
    blobs: List[memoryview]


def pack_message(fields: Fields, blobs: Sequence[Bytes] = ()) -> bytes:
    header = json.dumps([fields, [len(blob) for blob in blobs]]).encode()
    return b"".join([struct.pack("<I", len(header)), header, *blobs])


def unpack_message(data: Bytes) -> Message:
    view = memoryview(data)
    try:
        offset = 4 + struct.unpack_from("<I", view)[0]
        fields, sizes = json.loads(bytes(view[4:offset]).decode())
        if not isinstance(fields, dict) or min(sizes, default=0) < 0 or offset + sum(sizes) != len(view):
            raise ValueError("its parts do not add up")
        blobs = []
        for size in sizes:
            blobs.append(view[offset : offset + size])
            offset += size
    except (struct.error, ValueError, TypeError, RecursionError) as error:
        raise Hangup(f"a message is malformed: {error}") from error
    return Message(fields, blobs)


def split_message(data: bytes) -> List[bytes]:
    """The frames that carry a message."""
    starts = range(0, len(data), PIECE_BYTES)
    return [(LAST if start == starts[-1] else MORE) + data[start : start + PIECE_BYTES] for start in starts]


def add_piece(message: bytearray, frame: bytes) -> bool:
    """Appends a frame's share of a message, and tells whether that completes it."""
    if frame[:1] not in (LAST, MORE):
        raise Hangup("a frame is malformed")
    if len(message) + len(frame) > MAX_MESSAGE_BYTES:
        raise Hangup(f"a message is longer than {MAX_MESSAGE_BYTES} bytes")
    message.extend(memoryview(frame)[1:])
    return frame[:1] == LAST


def frame_bytes(body: bytes) -> bytes:
    return struct.pack("<Q", len(body)) + body


def read_frame(read: Callable[[int], bytes], limit_bytes: int = MAX_FRAME_BYTES) -> bytes:
    size = struct.unpack("<Q", read(8))[0]
    if size > limit_bytes:
        raise Hangup(f"a frame has {size} bytes, and the limit is {limit_bytes}")
    return read(size)


class Stream:
    """Two descriptors, or one socket's twice, where no wait outlasts `silence_s` or passes `deadline`."""

    def __init__(self, read_fd: int, write_fd: int, silence_s: float) -> None:
        self.read_fd = read_fd
        self.silence_s = silence_s
        self.deadline: Optional[float] = None
        self._write_fd = write_fd
        os.set_blocking(write_fd, False)

    def patience_s(self) -> float:
        left_s = self.silence_s if self.deadline is None else self.deadline - time.monotonic()
        if left_s <= 0:
            raise Hangup("its time ran out")
        return min(left_s, self.silence_s)

    def _await(self, readers: List[int], writers: List[int]) -> None:
        if not any(select.select(readers, writers, [], self.patience_s())):
            self.patience_s()
            raise Hangup(f"it was silent for {self.silence_s:g} s")

    def _receive(self, count: int) -> bytes:
        return os.read(self.read_fd, count)

    def _send(self, data: memoryview) -> int:
        return os.write(self._write_fd, data)

    def read(self, count: int) -> bytes:
        chunks = []
        while count:
            self._await([self.read_fd], [])
            try:
                chunk = self._receive(min(count, MAX_FRAME_BYTES))
            except BlockingIOError:
                continue
            except OSError as error:
                raise Hangup(f"the connection broke: {error.strerror}") from error
            if not chunk:
                raise Hangup("it closed the connection")
            chunks.append(chunk)
            count -= len(chunk)
        return b"".join(chunks)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            self._await([], [self._write_fd])
            try:
                rest = rest[self._send(rest) :]
            except BlockingIOError:
                continue
            except OSError as error:
                raise Hangup(f"the connection broke: {error.strerror}") from error
