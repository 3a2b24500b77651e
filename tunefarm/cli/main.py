"""The entry point: gathers the commands, and turns errors into messages and exit statuses."""

import atexit
import errno
import gc
import importlib
import inspect
import io
import logging
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Annotated, Any, TextIO

import typer
from typer.models import CommandInfo

import tunefarm.cli
from tunefarm.cli.flags import spread
from tunefarm.cli.hints import carry_place
from tunefarm.cli.text import plain, say
from tunefarm.core.errors import InputError, TunefarmError

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def _commands(group: typer.Typer) -> Iterator[tuple[str, CommandInfo, Callable[..., Any]]]:
    """Each command and its function, by the first word that runs it."""
    for command in group.registered_commands:
        if command.callback:
            yield command.name or command.callback.__name__, command, command.callback
    for inner in group.registered_groups:
        if inner.name and inner.typer_instance:
            yield from ((inner.name, command, function) for _, command, function in _commands(inner.typer_instance))


def _parameters() -> dict[str, set[str]]:
    """The names of each command's parameters. A group of commands has those of all its members."""
    found: dict[str, set[str]] = {}
    for group in _groups():
        for word, _, function in _commands(group):
            found.setdefault(word, set()).update(inspect.signature(function).parameters)
    return found


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"tunefarm {metadata.version('tunefarm')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Those that come before a command."""


def _groups() -> list[typer.Typer]:
    modules = [
        importlib.import_module(f"tunefarm.cli.{one.name}") for one in pkgutil.iter_modules(tunefarm.cli.__path__)
    ]
    return [module.commands for module in modules if hasattr(module, "commands")]


def _application(only: str | None = None) -> typer.Typer:
    """With `only`, no other command can be run, and so none imports its option records."""
    app = typer.Typer(
        help="An auto-tuning farm for NVIDIA Jetson boards.", no_args_is_help=True, pretty_exceptions_enable=False
    )
    app.callback()(_options)
    groups = _groups()
    # Typer prepares every option of every command that it is given, which takes longer than `status` itself.
    wanted = [group for group in groups if any(word == only for word, _, _ in _commands(group))]
    for group in deepcopy(wanted or groups):
        for word, command, function in _commands(group):
            command.callback = spread(function, with_groups=only in (None, word))
        app.add_typer(group)
    return app


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))


def _flush(stream: TextIO) -> OSError | None:
    """What cannot be written is dropped, or Python would try again as it exits, and complain."""
    try:
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return error
    return None


def _run() -> None:
    try:
        command = next((word for word in sys.argv[1:] if not word.startswith("-")), "")
        _application(command)(prog_name="tunefarm")
    except KeyboardInterrupt:
        sys.exit(130)
    except TunefarmError as error:
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            _flush(sys.stdout)
            say(f"error: {error.filename or 'The output'} cannot be written: {error.strerror}. Free some space.")
        else:
            # Python would print it raw, and a library's error may quote a model's names.
            say(traceback.format_exc().rstrip())
        sys.exit(1)


def main() -> None:
    # Collecting garbage among the imports' objects, at start and at exit, is a fifth of a short command's time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    # Task names hold × and →, which a Latin-1 or ASCII terminal cannot show.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    carry_place(sys.argv[1:], _parameters())
    if logging.lastResort:
        logging.lastResort.setFormatter(_PlainFormatter())
    try:
        _run()
    finally:
        # Python has no stream for a descriptor that was closed when it started.
        if sys.stderr:
            _flush(sys.stderr)
        if sys.stdout and (error := _flush(sys.stdout)):
            if not isinstance(error, BrokenPipeError):
                say(f"error: The output cannot be written: {error.strerror}.")
            sys.exit(1)
