"""The host's end of a lease: whole messages over a transport's frames, and a sign of life when there are none."""

import threading
from collections.abc import Sequence
from contextlib import suppress

from tunefarm.core.errors import BoardLost, InputError
from tunefarm.core.runner import Transport
from tunefarm.device.shared.asking import exchange_message
from tunefarm.device.shared.wire import (
    MAX_MESSAGE_BYTES,
    MORE,
    Bytes,
    Fields,
    Hangup,
    Message,
    pack_message,
)

SILENCE_S = 10.0
"""A working board sends a frame every second."""


class Conversation:
    def __init__(self, transport: Transport, address: str) -> None:
        self._transport, self._address = transport, address
        self._turn = threading.Lock()
        self._closed = threading.Event()
        self._loss = f"The lease of the board at {address} was closed."

    def keep_alive(self, interval_s: float) -> None:
        """The board drops a silent host, and this one may be waiting for its builders."""

        def ping() -> None:
            with suppress(BoardLost):
                while not self._closed.wait(interval_s):
                    with self._turn:
                        self._exchange(MORE)

        threading.Thread(target=ping, name=f"keep-alive {self._address}", daemon=True).start()

    def ask(self, request: Fields, blobs: Sequence[Bytes] = ()) -> Message:
        message = pack_message(request, blobs)
        if len(message) >= MAX_MESSAGE_BYTES:
            raise InputError(f"{len(message):,} bytes are too many to send to a board; the limit is 1 GiB a file.")
        with self._turn:
            try:
                return exchange_message(self._exchange, message)
            except Hangup as error:
                self.close()
                raise BoardLost(f"The board at {self._address} broke the protocol: {error}.") from error
            except BaseException:
                # After Ctrl-C in mid-request, the next answer would be this request's.
                self.close()
                raise

    def close(self) -> None:
        self._closed.set()
        self._transport.close()

    def _exchange(self, frame: bytes) -> bytes:
        if self._closed.is_set():
            raise BoardLost(self._loss)
        try:
            return self._transport.exchange(frame, SILENCE_S)
        except BoardLost as error:
            if not self._closed.is_set():
                self._loss = str(error)
                self.close()
            raise BoardLost(self._loss) from error
