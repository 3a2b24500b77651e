"""A job's progress: a live display on a terminal, plain lines anywhere else."""

import sys
import time
from typing import TYPE_CHECKING, Self

from tunefarm.cli.text import console, duration, milliseconds, one_line

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tunefarm.core.records import JobStatus
    from tunefarm.daemon.farms import Farm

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


class Watcher:
    """Draws only when `update` is called: a timer of its own would disturb a board that shares this machine."""

    def __init__(self, farm: "Farm", job: str, after_event: int = 0, alone: bool = True) -> None:
        """One that is not `alone` prints plain lines, with its job's name."""
        from rich.live import Live

        self._farm, self._job, self._after_event = farm, job, after_event
        self._line, self._line_at = "", -_LINE_EVERY_S
        self._console = console(sys.stderr)
        self._prefix = "" if alone else f"{one_line(job)}: "
        on_terminal = alone and sys.stderr.isatty() and not self._console.is_dumb_terminal
        self._live = Live(console=self._console, auto_refresh=False, transient=True) if on_terminal else None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def update(self) -> "JobStatus":
        status = self._farm.status(self._job)
        for event in self._farm.events(self._job, self._after_event):
            self._after_event = event.id
            if event.kind not in ("queued", "paused", "done", "failed", "cancelled"):
                self._print(event.at, one_line(event.line()))
        line = progress_line(status)
        if self._live:
            self._live.update(_display(status), refresh=True)
        elif line != self._line and time.monotonic() >= self._line_at + _LINE_EVERY_S:
            self._line, self._line_at = line, time.monotonic()
            self._print(time.time(), line)
        return status

    def _print(self, at: float, line: str) -> None:
        self._console.print(f"{time.strftime('%H:%M:%S', time.localtime(at))} {self._prefix}{line}", soft_wrap=True)
