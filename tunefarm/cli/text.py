"""Printing what users and boards have written, without letting it steer the terminal."""

import json
import shlex
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from tunefarm.cli.hints import with_place
from tunefarm.core.errors import InputError
from tunefarm.core.staging import replacing
from tunefarm.device.onboard import terminal

if TYPE_CHECKING:
    from rich.console import Console

_UNWRAPPED_WIDTH = 10_000
_PROSE_FIELDS = ("reason", "message", "note", "warnings")


def plain(text: str) -> str:
    """Text for a terminal: its control characters are escaped, and its hints say where the jobs are."""
    return terminal.plain(with_place(text))


def one_line(text: str) -> str:
    return plain(" ".join(text.split()))


def command(verb: str, job: str, *rest: str) -> str:
    """A command to suggest, safe to paste whatever the job is called."""
    return f"`{shlex.join(['tunefarm', verb, *([*rest, '--', job] if job.startswith('-') else [job, *rest])])}`"


def say(text: str) -> None:
    """Progress and remarks go to standard error, which leaves standard output to results."""
    # A closed pipe or a full disk is no reason to stop the work.
    with suppress(OSError):
        print(plain(text), file=sys.stderr, flush=True)


def _with_places(value: object, is_prose: bool = False) -> object:
    if isinstance(value, dict):
        return {name: _with_places(one, name in _PROSE_FIELDS) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return [_with_places(one, is_prose) for one in value]
    return with_place(value) if is_prose and isinstance(value, str) else value


def print_json(value: object) -> None:
    print(json.dumps(_with_places(value), indent=2))


def console(file: IO[str]) -> "Console":
    from rich.console import Console

    class PipeSafeConsole(Console):
        def on_broken_pipe(self) -> None:
            """Rich would end the process, and with it a job whose progress nobody reads."""
            self.quiet = True

    width = None if file.isatty() else _UNWRAPPED_WIDTH
    return PipeSafeConsole(file=file, width=width, markup=False, emoji=False, highlight=False)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], numbers: Collection[str] = ()) -> None:
    """The columns named in `numbers` are aligned to the right."""
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, justify="right" if header in numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*("-" if cell is None else one_line(str(cell)) for cell in row))
    output = console(sys.stdout)
    with output.capture() as captured:
        output.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def milliseconds(value_ms: float | None) -> str:
    if value_ms is None:
        return "-"
    return f"{value_ms:.{1 if value_ms >= 100 else 2 if value_ms >= 1 else 4}f}"


def ratio(before_ms: float | None, after_ms: float | None) -> str:
    return f"{before_ms / after_ms:.2f}×" if before_ms and after_ms else "-"


def duration(span_s: float) -> str:
    minutes, seconds = divmod(round(span_s), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def write_file(path: Path, content: bytes, remedy: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(content)
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = f"{path.parent} is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"{path} cannot be written: {cause}. {remedy}") from error
