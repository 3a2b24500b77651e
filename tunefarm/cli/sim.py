"""`tunefarm sim`: the real agent, on a simulated Jetson."""

import hashlib
import os
import shutil
import sys
from typing import Annotated

import typer

from tunefarm.cli import options
from tunefarm.core.errors import InputError, TunefarmError

commands = typer.Typer()


@commands.command()
def sim(
    key: Annotated[str, typer.Option(help="The key to register under.")],
    board: Annotated[str, typer.Option(metavar="NAME", help="The profile of the board to simulate.")] = "jetson-nano",
    tracker: options.Tracker = None,
    proxy: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Join through TVM's RPC proxy instead of the tracker.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Listen on this port. Default: the first free one from 9090.")
    ] = None,
    python: Annotated[
        str | None,
        typer.Option(metavar="EXE", help="The Python that runs the agent, such as a 3.6. Default: this one."),
    ] = None,
) -> None:
    """Run a simulated Jetson on this machine, to rehearse a job. Its results are right; its timings mean nothing."""
    from tunefarm.boards.agent_file import agent_source
    from tunefarm.boards.catalog.profiles import profile
    from tunefarm.boards.session.token import load_token
    from tunefarm.core.address import Address
    from tunefarm.core.config import tracker_address
    from tunefarm.core.folders import cache_folder
    from tunefarm.device.agent.settings import Settings
    from tunefarm.sim import environment, write_whole

    device = profile(board)
    interpreter = shutil.which(python or sys.executable)
    if interpreter is None:
        raise InputError(f"--python {python} is not a program that can be run. Name a Python 3.6 or later.")
    way = f"--proxy={Address.parse(proxy)}" if proxy else f"--tracker={tracker_address(tracker)}"
    source = agent_source(Settings(token=load_token())).encode()
    folder = cache_folder() / "simulated-boards"
    agent = folder / f"agent-{hashlib.sha256(source).hexdigest()[:16]}.py"
    try:
        variables = environment(device, folder / device.key)
        write_whole(agent, source)
        print(f"Simulating a {device.label}. Its timings say nothing about a real board.", flush=True)
        # The agent takes this process's place, so whatever ends the one ends the other.
        command = [interpreter, str(agent), f"--key={key}", way, *([f"--port={port}"] if port else [])]
        os.execve(interpreter, command, {**os.environ, **variables})
    except OSError as error:
        raise TunefarmError(
            f"The simulator cannot start: {error.filename or interpreter}: {error.strerror}."
        ) from error
