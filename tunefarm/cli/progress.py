"""A job's progress: a live display on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

from tunefarm.cli.farms import Farm
from tunefarm.cli.text import console, duration, milliseconds, one_line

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


def _display(status: "JobStatus") -> "RenderableType":
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    grid = Table.grid(padding=(0, 1))
    bar = ProgressBar(max(status.trials_budget, 1), status.trials_done, width=20)
    grid.add_row(one_line(status.name), bar, progress_line(status))
    return grid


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
                live.update(_display(status), refresh=True)
            elif line != shown and time.monotonic() >= shown_at + _LINE_EVERY_S:
                shown, shown_at = line, time.monotonic()
                show(time.time(), line)

    with live if is_live else nullcontext():
        yield update
