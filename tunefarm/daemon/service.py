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
from starlette.types import ASGIApp

from tunefarm.boards.session.token import load_token
from tunefarm.boards.tvm_rpc.services import start_proxy, start_tracker
from tunefarm.core.address import Address
from tunefarm.core.config import DaemonConfig, FarmConfig, stated_tracker, tracker_address
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.daemon.access import LINK_TERMS, Access
from tunefarm.daemon.api import application
from tunefarm.daemon.board_watch import BoardWatch
from tunefarm.daemon.guard import Guard
from tunefarm.daemon.handshake import checked_token, from_this_machine, read_token_file, sign_in_link
from tunefarm.daemon.presence import sole_daemon
from tunefarm.daemon.supervisor import Supervisor
from tunefarm.daemon.transfers import remove_stale
from tunefarm.daemon.webhooks import Webhooks
from tunefarm.device.shared.settings import is_loopback
from tunefarm.farm.jobs.job_file import job_defaults
from tunefarm.store.database import Database
from tunefarm.store.disks import keep_reserve
from tunefarm.store.events import list_events

Say = Callable[[str], None]

_HTTP_GRACE_S = 3


def api_token(config: DaemonConfig) -> str:
    """The token that requests must prove. Opening the daemon to a network is a decision, so there it must be stated."""
    if config.token_file:
        return read_token_file(config.token_file)
    if not (is_loopback(config.host) or os.environ.get("TUNEFARM_TOKEN", "").strip()):
        raise InputError(
            f"Other machines can reach {config.host}, so the daemon needs a token that they know. Set TUNEFARM_TOKEN "
            "or give --token-file, or leave --host out to listen on this machine only."
        )
    return checked_token(load_token())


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
def _http(app: ASGIApp, listener: socket.socket, stop: threading.Event) -> Iterator[None]:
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
        tracker = from_this_machine(tracker)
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


def _how_to_sign_in(address: Address, access: Access, with_link: bool) -> str:
    url = f"http://{from_this_machine(address)}"
    command = f"`tunefarm sign-in --server {url}`"
    if not with_link:
        return f"For a link to the dashboard, run {command}."
    return f"The dashboard: {sign_in_link(url, access.new_code())} (this link {LINK_TERMS}; {command} prints another)"


def serve(results: Path, config: FarmConfig, stop: threading.Event, say: Say, private_log: bool) -> None:
    """Runs until `stop` is set. Nothing starts unless every port and setting is good.

    With `private_log`, no other user reads what `say` is told, so it is told a sign-in link.
    """
    access = Access(api_token(config.daemon))
    job_defaults()
    with ExitStack() as stack:
        database = stack.enter_context(Database(results, "create"))
        stack.enter_context(sole_daemon(database.folder))
        remove_stale(database.folder, age_s=0)
        keep_reserve(database.folder)
        listener = stack.enter_context(_listen(config.daemon))
        address = Address(config.daemon.host, listener.getsockname()[1])
        say(f"Listening at http://{address} for {database.folder}")
        say(_how_to_sign_in(address, access, private_log))
        own_tracker = _host_services(config, stack, say)
        supervisor = Supervisor(database, config.daemon)
        stack.callback(supervisor.close)
        duties: dict[Callable[[], None], float] = {
            supervisor.dispatch: 1,
            supervisor.check_heartbeats: min(10, config.daemon.hang_timeout / 3),
            _event_echo(database, say): 2,
            BoardWatch(database, own_tracker or stated_tracker()).check: 15,
            lambda: remove_stale(database.folder): 3600,
        }
        if config.webhooks:
            duties[Webhooks(database, config.webhooks).deliver] = 2
        stack.enter_context(_timers(duties, say))
        guarded = Guard(application(database, config.daemon), access, config.daemon.max_upload_mb)
        stack.enter_context(_http(guarded, listener, stop))
        stop.wait()
    say("Stopped. Unfinished jobs go on when a daemon next starts.")
