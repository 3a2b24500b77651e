"""A TCP relay that can stall, cut, delay and record what passes through it."""

import socket
import struct
import threading
import time
from contextlib import suppress

from tunefarm.core.address import Address


class Relay:
    def __init__(self, target, listen=("127.0.0.1", 0)):
        self.target = target
        self.delay_s = 0.0
        self.recording = None
        self._listener = socket.create_server(listen)
        self.address = Address(*self._listener.getsockname())
        self._flowing = threading.Event()
        self._flowing.set()
        self._sockets = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def stall(self):
        """Nothing passes, not even the end of a connection, and nothing is lost. New connections hang."""
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def cut(self):
        """Resets every open connection at both ends. New ones work."""
        for sock in tuple(self._sockets):
            self._sockets.discard(sock)
            with suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                # Wakes the thread that reads it, which would otherwise keep it open.
                sock.shutdown(socket.SHUT_RD)
            sock.close()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
        self.resume()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                self._sockets.add(near)
                threading.Thread(target=self._carry, args=(near,), daemon=True).start()

    def _carry(self, near):
        self._flowing.wait()
        with near, suppress(OSError), socket.create_connection(self.target) as far:
            self._sockets.add(far)
            for sock in (near, far):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
            back.start()
            self._pump(near, far)
            back.join()
        self._sockets -= {sock for sock in tuple(self._sockets) if sock.fileno() < 0}

    def _pump(self, source, sink):
        ending = socket.SHUT_WR
        try:
            while data := source.recv(1 << 20):
                time.sleep(self.delay_s)
                self._flowing.wait()
                if self.recording is not None:
                    self.recording += data
                sink.sendall(data)
        except OSError:
            ending = socket.SHUT_RDWR
        self._flowing.wait()
        if source in self._sockets:
            with suppress(OSError):
                sink.shutdown(ending)


class Link:
    """All the relays that one board's traffic passes through, as its one network cable."""

    def __init__(self, relays):
        self.relays = relays

    def stall(self):
        for relay in self.relays:
            relay.stall()

    def resume(self):
        for relay in self.relays:
            relay.resume()

    def cut(self):
        for relay in self.relays:
            relay.cut()

    def record(self):
        for relay in self.relays:
            relay.recording = bytearray()

    def recording(self):
        """All that has passed either way since `record`."""
        return b"".join(bytes(relay.recording) for relay in self.relays)

    def delay(self, delay_s):
        for relay in self.relays:
            relay.delay_s = delay_s
