"""TLS between a host and an agent. Each accepts one certificate alone, whose key comes from the token."""

import os
import ssl
from contextlib import contextmanager
from typing import Iterator, List

from tunefarm.device.shared.wire import Stream


@contextmanager
def piped(text: str) -> Iterator[str]:
    """A path from which a short text can be read once. `ssl` loads a key only from a path, and this is on no disk."""
    reader, writer = os.pipe()
    try:
        with os.fdopen(writer, "w") as pipe:
            pipe.write(text)
        yield f"/proc/self/fd/{reader}"
    finally:
        os.close(reader)


def pinned_context(is_server: bool, private_key: str, certificate: str, peer_certificate: str) -> ssl.SSLContext:
    """A context that shows `certificate`, and ends a handshake with any peer that lacks the other one's key."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=peer_certificate)
    with piped(certificate) as certificate_path, piped(private_key) as key_path:
        context.load_cert_chain(certificate_path, key_path)
    return context


class TlsStream(Stream):
    """A stream over a socket that has been through TLS's handshake."""

    def __init__(self, connection: ssl.SSLSocket, silence_s: float) -> None:
        super().__init__(connection.fileno(), connection.fileno(), silence_s)
        connection.setblocking(False)
        self._connection = connection

    def _await(self, readers: List[int], writers: List[int]) -> None:
        # The socket does not show what has already been decrypted.
        if not (readers and self._connection.pending()):
            super()._await(readers, writers)

    def _receive(self, count: int) -> bytes:
        try:
            return self._connection.recv(count)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
            raise BlockingIOError from error

    def _send(self, data: memoryview) -> int:
        try:
            return self._connection.send(data)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
            raise BlockingIOError from error
