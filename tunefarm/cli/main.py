"""The entry point: gathers the commands, and turns errors into messages and exit statuses."""

import importlib
import io
import pkgutil
import sys

import typer

import tunefarm.cli
from tunefarm.cli.text import plain
from tunefarm.core.errors import InputError, TunefarmError


def _application() -> typer.Typer:
    app = typer.Typer(
        help="An auto-tuning farm for NVIDIA Jetson boards.", no_args_is_help=True, pretty_exceptions_enable=False
    )
    for found in pkgutil.iter_modules(tunefarm.cli.__path__):
        module = importlib.import_module(f"tunefarm.cli.{found.name}")
        if hasattr(module, "commands"):
            app.add_typer(module.commands)
    return app


def main() -> None:
    # Task names hold × and →, which a Latin-1 or ASCII terminal cannot show.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _application()(prog_name="tunefarm")
    except KeyboardInterrupt:
        sys.exit(130)
    except TunefarmError as error:
        print(f"error: {plain(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
