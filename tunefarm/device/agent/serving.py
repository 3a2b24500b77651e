"""The three ways in which hosts reach an agent: its own port, TVM's proxy, or its standard input."""

import errno
import hmac
import os
import select
import socket
import time
import traceback
from typing import Optional

from tunefarm.device.agent.lease import LeaseServer
from tunefarm.device.agent.registration import (
    NETWORK_LIMIT_S,
    POLL_S,
    RPC_MAGIC,
    RPC_MISMATCH,
    Backoff,
    Registration,
    log,
    open_stream,
    pack_int,
    parse_client_key,
    read_int,
    read_text,
    server_greeting,
)
from tunefarm.device.agent.settings import Settings, listen_host, split_address
from tunefarm.device.agent.station import Station
from tunefarm.device.agent.wire import (
    ACCEPTED,
    CHALLENGE_BYTES,
    REFUSED,
    Hangup,
    Stream,
    frame_bytes,
    prove,
    read_frame,
)

DEFAULT_PORTS = range(9090, 9190)


def serve_host(station: Station, stream: Stream, peer: str, lease_s: Optional[float]) -> None:
    """After TVM's handshake. Nothing but the proof is read from a peer until that is right."""
    started = time.monotonic()
    stream.deadline = started + NETWORK_LIMIT_S
    challenge = os.urandom(CHALLENGE_BYTES)
    stream.write(frame_bytes(challenge))
    if not hmac.compare_digest(read_frame(stream.read, CHALLENGE_BYTES), prove(station.settings.token, challenge)):
        stream.write(frame_bytes(REFUSED))
        raise Hangup("its token is not the one in this file")
    stream.write(frame_bytes(ACCEPTED))
    stream.silence_s = station.settings.silence_s
    stream.deadline = None if lease_s is None else started + lease_s
    log(f"Leased to {peer}.")
    try:
        log(f"Free again: {LeaseServer(station, stream).serve()}.")
    except Exception:
        # Nobody is at the board to start it again.
        log(f"Free again, after an error in the agent:\n{traceback.format_exc()}")
        station.end_worker()


def open_listener(settings: Settings) -> socket.socket:
    host = listen_host(settings)
    ports = [settings.port] if settings.port else list(DEFAULT_PORTS)
    while True:
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port = ports.pop(0)
        try:
            listener.bind((host, port))
            listener.listen(16)
        except OSError as error:
            listener.close()
            if error.errno != errno.EADDRINUSE or not ports:
                raise ValueError(
                    f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
                ) from error
        else:
            listener.setblocking(False)
            return listener


def answer_caller(station: Station, stream: Stream, peer: str, registration: Optional[Registration]) -> None:
    stream.deadline = time.monotonic() + NETWORK_LIMIT_S
    if read_int(stream) != RPC_MAGIC:
        raise Hangup("it is not an RPC client")
    offered, lease_s = parse_client_key(read_text(stream))
    if registration and offered and offered == registration.match_key:
        registration.spend()
    elif registration and offered in ("", station.settings.key):
        registration.withdraw()
    elif registration:
        stream.write(pack_int(RPC_MISMATCH))
        raise Hangup("it asked for another key, or its grant is out of date")
    stream.write(server_greeting(station.settings.key))
    serve_host(station, stream, peer, lease_s)


def serve_port(station: Station) -> None:
    settings = station.settings
    with open_listener(settings) as listener:
        host, port = listener.getsockname()[:2]
        log(f"Listening on {host}:{port}.")
        registration = Registration(settings, port) if settings.tracker else None
        while True:
            station.rest()
            if not select.select([listener], [], [], registration.tend() if registration else POLL_S)[0]:
                continue
            peer = "a caller"
            try:
                connection, (peer, *_) = listener.accept()
                with connection:
                    answer_caller(station, open_stream(connection), peer, registration)
            except (Hangup, OSError) as error:
                log(f"Turned {peer} away: {error}.")


def await_proxied_host(station: Station, stream: Stream, backoff: Backoff) -> Optional[float]:
    """The proxy stays silent until it has a host for this board. Returns the length of that host's lease."""
    stream.write(server_greeting(station.settings.key))
    log(f"Waiting at the proxy {station.settings.proxy} under the key {station.settings.key}.")
    while not select.select([stream.read_fd], [], [], POLL_S)[0]:
        backoff.succeeded()
        station.rest()
    if read_int(stream) != RPC_MAGIC:
        raise Hangup("it has no tracker, or is not an RPC proxy")
    return parse_client_key(read_text(stream))[1]


def serve_proxy(station: Station) -> None:
    address, backoff = station.settings.proxy, Backoff()
    while True:
        station.rest()
        try:
            with socket.create_connection(split_address(address), NETWORK_LIMIT_S) as connection:
                stream = open_stream(connection)
                lease_s = await_proxied_host(station, stream, backoff)
                backoff.succeeded()
                try:
                    serve_host(station, stream, "a host at the proxy", lease_s)
                except Hangup as error:
                    log(f"Turned a host away: {error}.")
        except (Hangup, OSError) as error:
            time.sleep(backoff.failed(f"The proxy at {address} does not answer ({error}). Trying until it does."))


def serve_stdio(station: Station) -> None:
    """One lease, with no token: whoever started this process can already run code here."""
    stream = Stream(os.dup(0), os.dup(1), station.settings.silence_s)
    # What a kernel or a driver prints must not land among the frames.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    LeaseServer(station, stream).serve()
