"""The three ways in which hosts reach an agent: its own port, TVM's proxy, or its standard input."""

import errno
import os
import select
import socket
import ssl
import time
import traceback
from typing import Optional

from tunefarm.device.agent.callers import MOST_CALLERS, Callers, why_turned_away
from tunefarm.device.agent.lease import LeaseServer
from tunefarm.device.agent.registration import (
    NETWORK_LIMIT_S,
    POLL_S,
    RPC_MAGIC,
    Backoff,
    Registration,
    log,
    open_stream,
    parse_client_key,
    read_int,
    read_text,
    server_greeting,
)
from tunefarm.device.agent.state import AgentState
from tunefarm.device.shared.settings import Settings, listen_host, split_address
from tunefarm.device.shared.tls import TlsStream, pinned_context
from tunefarm.device.shared.wire import Hangup, Stream

DEFAULT_PORTS = range(9090, 9190)


def agent_context(settings: Settings) -> ssl.SSLContext:
    try:
        return pinned_context(True, settings.private_key, settings.certificate, settings.host_certificate)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{ssl.OPENSSL_VERSION} cannot load this file's keys ({error}). If that is older than 1.1.1, run "
            "`sudo apt update && sudo apt install libssl1.1`. Otherwise write the file again with `tunefarm agent`."
        ) from error


def serve_host(state: AgentState, connection: ssl.SSLSocket, peer: str, lease_s: Optional[float]) -> None:
    """For one that has proved the token."""
    stream = TlsStream(connection, state.settings.silence_s)
    stream.deadline = None if lease_s is None else time.monotonic() + lease_s
    log(f"Leased to {peer}.")
    try:
        log(f"Free again: {LeaseServer(state, stream).serve()}.")
    except Exception:
        # Nobody is at the board to start it again.
        log(f"Free again, after an error in the agent:\n{traceback.format_exc()}")
        state.end_worker()


def open_listener(settings: Settings) -> socket.socket:
    host = listen_host(settings)
    ports = [settings.port] if settings.port else list(DEFAULT_PORTS)
    while True:
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port = ports.pop(0)
        try:
            listener.bind((host, port))
            listener.listen(MOST_CALLERS)
        except OSError as error:
            listener.close()
            if error.errno != errno.EADDRINUSE or not ports:
                raise ValueError(
                    f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
                ) from error
        else:
            listener.setblocking(False)
            return listener


def serve_port(state: AgentState) -> None:
    settings = state.settings
    tls = agent_context(settings)
    with open_listener(settings) as listener:
        host, port = listener.getsockname()[:2]
        log(f"Listening on {host}:{port}.")
        registration = Registration(settings, port) if settings.tracker else None
        callers = Callers(listener, settings, registration, tls)
        while True:
            state.rest()
            caller = callers.admit(registration.tend() if registration else POLL_S)
            if caller is None:
                continue
            if registration:
                registration.lend(caller.wish.match_key)
            with caller.connection:
                serve_host(state, caller.connection, caller.peer, caller.wish.lease_s)
            callers.resume()


def await_proxied_host(state: AgentState, stream: Stream, backoff: Backoff) -> Optional[float]:
    """The proxy stays silent until it has a host for this board. Returns the length of that host's lease."""
    stream.write(server_greeting(state.settings))
    log(f"Waiting at the proxy {state.settings.proxy} under the key {state.settings.key}.")
    while not select.select([stream.read_fd], [], [], POLL_S)[0]:
        backoff.succeeded()
        state.rest()
    if read_int(stream) != RPC_MAGIC:
        raise Hangup("it has no tracker, or is not an RPC proxy")
    return parse_client_key(read_text(stream))[1]


def serve_proxied_host(
    state: AgentState, connection: socket.socket, tls: ssl.SSLContext, lease_s: Optional[float]
) -> None:
    """The connection's time-out bounds the whole of TLS's handshake."""
    try:
        secured = tls.wrap_socket(connection, server_side=True)
    except OSError as error:
        log(f"Turned a host away: {why_turned_away(error)}.")
        return
    with secured:
        serve_host(state, secured, "a host at the proxy", lease_s)


def serve_proxy(state: AgentState) -> None:
    address, backoff = state.settings.proxy, Backoff()
    tls = agent_context(state.settings)
    while True:
        state.rest()
        try:
            with socket.create_connection(split_address(address), NETWORK_LIMIT_S) as connection:
                lease_s = await_proxied_host(state, open_stream(connection), backoff)
                backoff.succeeded()
                serve_proxied_host(state, connection, tls, lease_s)
        except (Hangup, OSError) as error:
            time.sleep(backoff.failed(f"The proxy at {address} does not answer ({error}). Trying until it does."))


def serve_stdio(state: AgentState) -> None:
    """One lease, with no token: whoever started this process can already run code here."""
    stream = Stream(os.dup(0), os.dup(1), state.settings.silence_s)
    # What a kernel or a driver prints must not land among the frames.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    LeaseServer(state, stream).serve()
