"""`tunefarm sim`: the real agent, or any command, on a simulated Jetson."""

import hashlib
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli import options
from tunefarm.core.errors import InputError, TunefarmError


def _agent_command(
    folder: Path, python: str | None, key: str, tracker: str | None, proxy: str | None, port: int | None
) -> list[str]:
    from tunefarm.boards.agent_file import agent_source
    from tunefarm.boards.session.keys import with_keys
    from tunefarm.boards.session.token import load_token
    from tunefarm.core.address import Address
    from tunefarm.core.config import tracker_address
    from tunefarm.device.shared.settings import Settings
    from tunefarm.sim import write_whole

    interpreter = shutil.which(python or sys.executable)
    if interpreter is None:
        raise InputError(f"--python {python} is not a program that can be run. Name a Python 3.6 or later.")
    way = f"--proxy={Address.parse(proxy)}" if proxy else f"--tracker={tracker_address(tracker)}"
    source = agent_source(with_keys(Settings(), load_token())).encode()
    agent = folder / f"agent-{hashlib.sha256(source).hexdigest()[:16]}.py"
    write_whole(agent, source)
    return [interpreter, str(agent), f"--key={key}", way, *([f"--port={port}"] if port else [])]


def sim(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Run this as on the board, and no agent.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="The key to register under.")] = None,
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
    from tunefarm.boards.catalog.profiles import profile
    from tunefarm.core.folders import cache_folder
    from tunefarm.sim import environment
    from tunefarm.sim.emulation import runnable

    device, folder = profile(board), cache_folder() / "simulated-boards"
    if command and (key or tracker or proxy or port or python):
        raise InputError("With a command, no agent is started. Leave out all options but --board.")
    if not (command or key):
        raise InputError("Give --key to start an agent, or `-- COMMAND` to run that as on the board.")
    try:
        command, cpu = runnable(command or _agent_command(folder, python, key or "", tracker, proxy, port))
        variables = environment(device, folder / device.key, cpu)
        notice = f"Simulating a {device.label}. Its timings say nothing about a real board."
        print(notice, file=sys.stdout if key else sys.stderr, flush=True)
        # Python ignores these, and a program would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        # The command takes this process's place, so whatever ends the one ends the other.
        os.execve(command[0], command, {**os.environ, **variables})
    except OSError as error:
        raise TunefarmError(f"The simulator cannot start: {error.filename}: {error.strerror}.") from error
