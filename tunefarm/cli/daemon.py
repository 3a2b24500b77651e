"""`daemon` and `sign-in`."""

import os
import signal
import stat
import sys
import threading
from contextlib import suppress
from typing import Annotated

import typer

from tunefarm.cli.farms import Server, server_url
from tunefarm.cli.flags import Given, flags_of
from tunefarm.cli.options import Results
from tunefarm.cli.text import one_line, say


def _log(message: str) -> None:
    # Losing its terminal, or the disk under its log, must not stop the daemon.
    with suppress(OSError):
        print(one_line(message), flush=True)


def _make_log_private() -> bool:
    """Closes a log file to other users. False if they can still read the log, as they may the system's journal."""
    try:
        log = os.fstat(sys.stdout.fileno())
        if stat.S_ISREG(log.st_mode) and log.st_mode & (stat.S_IRGRP | stat.S_IROTH):
            os.fchmod(sys.stdout.fileno(), log.st_mode & stat.S_IRWXU)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") != f"{log.st_dev}:{log.st_ino}"


def daemon(flags: Annotated[Given, flags_of("tunefarm.core.config:DaemonConfig")], results: Results = None) -> None:
    """Run queued jobs, take over interrupted ones, and serve the API and the dashboard."""
    stop, received = threading.Event(), []

    def on_signal(number: int, _: object) -> None:
        received.append(number)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)

    from tunefarm.core.config import DaemonConfig, check, farm_config, results_folder
    from tunefarm.daemon.service import serve

    config = farm_config()
    config = config.model_copy(update={"daemon": check(DaemonConfig, config.daemon.model_dump() | flags)})
    serve(results_folder(results), config, stop, _log, _make_log_private())
    if signal.SIGINT in received:
        raise typer.Exit(130)


def sign_in(
    server: Server = None,
    header: Annotated[bool, typer.Option("--header", help="Print an Authorization header for curl instead.")] = False,
) -> None:
    """Print a link that signs a browser in to the daemon's dashboard."""
    from tunefarm.core.address import Address
    from tunefarm.core.config import farm_config
    from tunefarm.daemon.access import LINK_TERMS
    from tunefarm.daemon.client import RemoteFarm
    from tunefarm.daemon.handshake import from_this_machine

    config = farm_config().daemon
    with RemoteFarm(server_url(None, server) or str(from_this_machine(Address(config.host, config.port)))) as farm:
        if header:
            print(f"Authorization: Bearer {farm.session_key()}")
        else:
            print(farm.sign_in_link())
            say(f"This link {LINK_TERMS}.")
