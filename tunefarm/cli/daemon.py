"""`daemon`."""

import signal
import threading
from contextlib import suppress
from typing import Annotated

import typer

from tunefarm.cli.options import Results
from tunefarm.cli.text import one_line

commands = typer.Typer()


def _log(message: str) -> None:
    # Losing its terminal, or the disk under its log, must not stop the daemon.
    with suppress(OSError):
        print(one_line(message), flush=True)


@commands.command()
def daemon(
    host: Annotated[str | None, typer.Option(help="Default: 127.0.0.1. Any other address needs a token.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8190. With 0, any free port.")] = None,
    token_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Ask every request for this token. Else: TUNEFARM_TOKEN.")
    ] = None,
    host_tracker: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Also run TVM's tracker.")] = None,
    host_proxy: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Also run TVM's proxy.")] = None,
    results: Results = None,
) -> None:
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
    flags = {
        "host": host,
        "port": port,
        "token_file": token_file,
        "host_tracker": host_tracker,
        "host_proxy": host_proxy,
    }
    values = config.daemon.model_dump() | {name: value for name, value in flags.items() if value is not None}
    config = config.model_copy(update={"daemon": check(DaemonConfig, values, "The options cannot be used")})
    serve(results_folder(results), config, stop, _log)
    if signal.SIGINT in received:
        raise typer.Exit(130)
