"""The farm's network: `tracker`, `proxy` and `boards`."""

import signal
import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tunefarm.cli import farms, options
from tunefarm.cli.text import duration, print_json, print_table, say
from tunefarm.core.address import DEFAULT_TRACKER, Address

if TYPE_CHECKING:
    from tunefarm.boards.tvm_rpc.services import Service
    from tunefarm.boards.tvm_rpc.tracker import Queue
    from tunefarm.core.records import BoardStatus


Host = Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 lets boards on the network in.")]
Port = Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")]


def _host_until_stopped(service: "Service", what: str) -> None:
    from tunefarm.device.shared.settings import is_loopback

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with service:
        say(f"{what} listens at {service.address}. Ctrl-C stops it.")
        if is_loopback(service.address.host):
            say("Only this machine can reach it. For boards on the network, add --host 0.0.0.0.")
        while True:
            signal.pause()


def tracker(host: Host = DEFAULT_TRACKER.host, port: Port = DEFAULT_TRACKER.port) -> None:
    """Run TVM's RPC tracker, which boards register with and jobs lease them from."""
    from tunefarm.boards.tvm_rpc.services import start_tracker

    _host_until_stopped(start_tracker(Address(host, port), say), "The tracker")


def proxy(host: Host = DEFAULT_TRACKER.host, port: Port = 9090, tracker: options.Tracker = None) -> None:
    """Run TVM's RPC proxy, for boards that this host cannot reach, such as those behind NAT."""
    from tunefarm.boards.tvm_rpc.services import start_proxy
    from tunefarm.core.config import tracker_address

    address = tracker_address(tracker)
    _host_until_stopped(start_proxy(Address(host, port), address, say), f"The proxy for the tracker at {address}")


def boards(
    tracker: options.Tracker = None,
    results: options.Results = None,
    server: farms.Server = None,
    as_json: options.Json = False,
) -> None:
    """Show the tracker's keys and queues, and what jobs have seen of each board."""
    from tunefarm.boards.tvm_rpc.tracker import summary
    from tunefarm.core.config import tracker_address
    from tunefarm.core.errors import NoBoard

    address = tracker_address(tracker)
    with farms.open_farm(results, server, "read") as farm:
        seen = farm.boards(address)
    try:
        queues, trouble = summary(address), None
    except NoBoard as error:
        queues, trouble = {}, str(error)
    if as_json:
        keys = [_described(key, queue) for key, queue in queues.items()]
        print_json({"tracker": str(address), "tracker_error": trouble, "keys": keys, "boards": list(map(asdict, seen))})
        return
    if queues:
        _print_queues(queues)
    else:
        say(trouble or f"No board is registered at {address}. `tunefarm agent --key KEY` writes the file for one.")
    if queues and seen:
        print()
    if seen:
        _print_boards(seen)


def _described(key: str, queue: "Queue") -> dict[str, object]:
    servers = [{"address": str(server.address), "proxied": server.proxied} for server in queue.servers]
    return {"key": key, "free": queue.free, "pending": queue.pending, "servers": servers}


def _print_queues(queues: dict[str, "Queue"]) -> None:
    rows = []
    for key, queue in queues.items():
        servers = ", ".join(f"{'proxy ' if server.proxied else ''}{server.address}" for server in queue.servers)
        rows.append((key, queue.free, queue.pending, servers or None))
    print_table(("key", "free", "waiting", "servers"), rows, numbers=("free", "waiting"))


def _print_boards(seen: list["BoardStatus"]) -> None:
    rows = [
        (
            board.name,
            board.key,
            board.address,
            board.device,
            board.state,
            None if board.temp_c is None else f"{board.temp_c:.0f}",
            board.trials_per_hour,
            f"{duration(max(0.0, time.time() - board.last_seen_at))} ago",
            board.last_fault,
        )
        for board in seen
    ]
    headers = ("board", "key", "address", "device", "state", "°C", "trials/h", "seen", "last fault")
    print_table(headers, rows, numbers=("°C", "trials/h"))
