"""The progress of a job or of a calibration: a live display on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

from tunefarm.cli.farms import Farm
from tunefarm.cli.text import console, duration, milliseconds, one_line, say
from tunefarm.core.steps import Steps

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tunefarm.core.records import JobStatus

_LINE_EVERY_S = 10.0


def progress_line(status: "JobStatus") -> str:
    parts = [f"{status.trials_done}/{status.trials_budget} trials"]
    if status.latency_ms:
        parts.append(f"kernels {milliseconds(status.latency_ms)} ms in sum{' (simulated)' if status.simulated else ''}")
        if status.baseline_ms:
            parts.append(f"defaults {milliseconds(status.baseline_ms)} ms")
    elif status.state == "running":
        measured = sum(task.best_ms is not None for task in status.tasks)
        parts.append(f"{measured}/{len(status.tasks)} tasks measured")
    if status.remaining_s:
        parts.append(f"{duration(status.remaining_s)} left")
    if status.boards:
        parts.append(f"on {', '.join(status.boards)}" if len(status.boards) < 4 else f"on {len(status.boards)} boards")
    if status.state != "running":
        parts.append(status.state)
    return one_line(", ".join(parts))


def _bar(name: str, done: int, total: int, words: str) -> "RenderableType":
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    grid = Table.grid(padding=(0, 1))
    grid.add_row(name, ProgressBar(max(total, 1), done, width=20), words)
    return grid


@contextmanager
def showing_steps() -> Iterator[Steps]:
    """It shows nothing until there is a step."""
    from rich.live import Live

    output = console(sys.stderr)
    live = Live(console=output, auto_refresh=False, transient=True, redirect_stdout=False)
    is_live = sys.stderr.isatty() and not output.is_dumb_terminal
    shown_at: dict[str, float] = {}

    def show(what: str, done: int, total: int) -> None:
        count = f"{done}/{total}" if done else ""
        if is_live:
            with suppress(OSError):
                live.start()
                live.update(_bar(what, done, total, count), refresh=True)
        elif what not in shown_at or time.monotonic() >= shown_at[what] + _LINE_EVERY_S:
            shown_at[what] = time.monotonic()
            say(f"{what}: {count}" if count else f"{what}.")

    try:
        yield show
    finally:
        live.stop()


@contextmanager
def watching(farm: Farm, job: str, after_event: int, alone: bool) -> Iterator[Callable[[], None]]:
    """Gives a function that shows the news. A timer of its own would disturb a board that shares this machine.

    A job that is not `alone` gets plain lines, with its name.
    """
    from rich.live import Live

    output = console(sys.stderr)
    live = Live(console=output, auto_refresh=False, transient=True)
    is_live = alone and sys.stderr.isatty() and not output.is_dumb_terminal
    prefix = "" if alone else f"{one_line(job)}: "
    shown, shown_at = "", -_LINE_EVERY_S

    def show(at: float, line: str) -> None:
        output.print(f"{time.strftime('%H:%M:%S', time.localtime(at))} {prefix}{line}", soft_wrap=True)

    def update() -> None:
        nonlocal after_event, shown, shown_at
        # A closed terminal or pipe is no reason to stop tuning.
        with suppress(OSError):
            status = farm.status(job)
            for event in farm.events(job, after_event):
                after_event = event.id
                if event.kind not in ("queued", "paused", "done", "failed", "cancelled"):
                    show(event.at, one_line(event.line()))
            line = progress_line(status)
            if is_live:
                live.update(_bar(one_line(status.name), status.trials_done, status.trials_budget, line), refresh=True)
            elif line != shown and time.monotonic() >= shown_at + _LINE_EVERY_S:
                shown, shown_at = line, time.monotonic()
                show(time.time(), line)

    with live if is_live else nullcontext():
        yield update
