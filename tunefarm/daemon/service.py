"""The daemon: its timers, its listeners, and the order in which they start and stop."""

import errno
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

import uvicorn
from apscheduler.schedulers.background import BackgroundScheduler
from fastapi import FastAPI

from tunefarm.boards.tvm_rpc.services import start_proxy, start_tracker
from tunefarm.core.address import Address
from tunefarm.core.config import DaemonConfig, FarmConfig, tracker_address
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.daemon.api import application
from tunefarm.daemon.board_watch import BoardWatch
from tunefarm.daemon.guard import is_loopback
from tunefarm.daemon.presence import sole_daemon
from tunefarm.daemon.supervisor import Supervisor
from tunefarm.daemon.transfers import remove_stale
from tunefarm.daemon.webhooks import Webhooks
from tunefarm.farm.jobs.job_file import job_defaults
from tunefarm.store.database import Database
from tunefarm.store.events import list_events

Say = Callable[[str], None]

_SHORTEST_TOKEN = 8
_HTTP_GRACE_S = 3


def api_token(config: DaemonConfig) -> str | None:
    """Opening the daemon to a network is a decision, so the token must be stated and is never made here."""
    if config.token_file:
        try:
            token = Path(config.token_file).read_text(encoding="utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise InputError(f"The token file {config.token_file} cannot be read: {error.strerror}.") from error
    elif is_loopback(config.host):
        return None
    elif not (token := os.environ.get("TUNEFARM_TOKEN", "").strip()):
        raise InputError(
            f"Other machines can reach {config.host}, so the daemon needs a token. Set TUNEFARM_TOKEN or give "
            "--token-file, or leave --host out to listen on this machine only."
        )
    if len(token) < _SHORTEST_TOKEN or not (token.isascii() and token.isprintable()):
        raise InputError(f"The daemon's token must be one line of at least {_SHORTEST_TOKEN} ASCII characters.")
    return token


def _listen(config: DaemonConfig) -> socket.socket:
    where = f"The daemon cannot listen at {Address(config.host, config.port)}"
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        listener = socket.create_server((config.host, config.port), family=family)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise TunefarmError(f"{where}: the port is taken. Choose another --port.") from error
        raise InputError(
            f"{where}. --host takes an address of this machine, and --port a number above 1023."
        ) from error
    # Accepted sockets inherit it. Without it, an answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _http(app: FastAPI, listener: socket.socket, stop: threading.Event) -> Iterator[None]:
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=_HTTP_GRACE_S)
    server, failed = uvicorn.Server(config), threading.Event()

    def serve() -> None:
        try:
            server.run([listener])
        finally:
            if not server.should_exit:
                failed.set()
            stop.set()

    thread = threading.Thread(target=serve, name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(_HTTP_GRACE_S + 1)
    if failed.is_set():
        raise TunefarmError("The daemon's HTTP server has stopped; its last messages say why.")


def _host_services(config: FarmConfig, stack: ExitStack, say: Say) -> Address | None:
    """Gives the hosted tracker's address, as this machine reaches it."""
    tracker = None
    if config.daemon.host_tracker:
        tracker = stack.enter_context(start_tracker(Address.parse(config.daemon.host_tracker), say)).address
        say(f"Hosting the tracker at {tracker}.")
        tracker = Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(tracker.host, tracker.host), tracker.port)
    if config.daemon.host_proxy:
        proxy = start_proxy(Address.parse(config.daemon.host_proxy), tracker or tracker_address(), say)
        say(f"Hosting the proxy at {stack.enter_context(proxy).address}.")
    return tracker


def _event_echo(database: Database, say: Say) -> Callable[[], None]:
    after_id = max((event.id for event in list_events(database, last=1)), default=0)

    def echo() -> None:
        nonlocal after_id
        for event in list_events(database, after_id=after_id):
            after_id = event.id
            say(event.line(with_job=True))

    return echo


@contextmanager
def _timers(duties: dict[Callable[[], None], float], say: Say) -> Iterator[None]:
    """Runs each duty at once, and then at its interval in seconds."""
    troubles: dict[Callable[[], None], str] = {}

    def run(duty: Callable[[], None]) -> None:
        try:
            duty()
        except TunefarmError as error:
            if troubles.get(duty) != str(error):
                say(str(error))
            troubles[duty] = str(error)
        else:
            troubles.pop(duty, None)

    # It warns of every round that is skipped because the last one still runs, which is what is wanted here.
    logging.getLogger("apscheduler").setLevel(logging.ERROR)
    scheduler = BackgroundScheduler(timezone=UTC, job_defaults={"coalesce": True, "misfire_grace_time": None})
    for duty, every_s in duties.items():
        scheduler.add_job(run, "interval", [duty], seconds=every_s, next_run_time=datetime.now(UTC))
    scheduler.start()
    try:
        yield
    finally:
        scheduler.shutdown()


def serve(results: Path, config: FarmConfig, stop: threading.Event, say: Say) -> None:
    """Runs until `stop` is set. Nothing starts unless every port and setting is good."""
    token = api_token(config.daemon)
    job_defaults()
    with ExitStack() as stack:
        database = stack.enter_context(Database(results, "create"))
        stack.enter_context(sole_daemon(database.folder))
        remove_stale(database.folder, age_s=0)
        listener = stack.enter_context(_listen(config.daemon))
        say(f"Listening at http://{Address(config.daemon.host, listener.getsockname()[1])} for {database.folder}")
        own_tracker = _host_services(config, stack, say)
        supervisor = Supervisor(database, config.daemon)
        stack.callback(supervisor.close)
        duties: dict[Callable[[], None], float] = {
            supervisor.dispatch: 1,
            supervisor.check_heartbeats: min(10, config.daemon.hang_timeout / 3),
            _event_echo(database, say): 2,
            BoardWatch(database, own_tracker).check: 15,
            lambda: remove_stale(database.folder): 3600,
        }
        if config.webhooks:
            duties[Webhooks(database, config.webhooks).deliver] = 2
        stack.enter_context(_timers(duties, say))
        stack.enter_context(_http(application(database, config.daemon, token), listener, stop))
        stop.wait()
    say("Stopped. Unfinished jobs go on when a daemon next starts.")
