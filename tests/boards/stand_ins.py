"""Peers that misbehave in ways that no real server at hand can be made to."""

import json
import socket
import struct
import threading
from contextlib import contextmanager, suppress

from tunefarm.core.address import Address

MAGIC = struct.pack("<i", 0xFF271)


def sized(data):
    return struct.pack("<i", len(data)) + data


def read(sock, size):
    return sock.recv(size, socket.MSG_WAITALL)


def read_sized(sock):
    return read(sock, struct.unpack("<i", read(sock, 4))[0])


@contextmanager
def peer(serve):
    """Listens on loopback, and calls `serve(sock)` for one connection after another."""

    def loop():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as sock, suppress(OSError, struct.error):
                    serve(sock)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=loop, daemon=True).start()
        try:
            yield Address(*listener.getsockname())
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def say_nothing(sock):
    while sock.recv(4096):
        pass


def speak_http(sock):
    sock.recv(4096)
    sock.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")


def greet(sock, greeting="server:old"):
    """The server's half of the handshake. Returns the client's key."""
    read(sock, 4)
    key = read_sized(sock)
    sock.sendall(MAGIC + sized(greeting.encode()))
    return key


@contextmanager
def registered(tracker, key, address, grants=1):
    """Announces `address` to a real tracker as a server would."""
    with socket.create_connection(tracker) as sock:
        sock.sendall(struct.pack("<i", 0x2F271))
        read(sock, 4)
        puts = [[3, key, [address.port, f"{key}:{number}"], address.host] for number in range(grants)]
        for message in [[5, {"key": f"server:{key}", "addr": list(address)}], *puts]:
            sock.sendall(sized(json.dumps(message).encode()))
            assert read_sized(sock) == b"0"
        yield
