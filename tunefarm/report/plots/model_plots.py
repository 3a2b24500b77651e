"""Figures of the whole model's latency."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from tunefarm.core.errors import InputError
from tunefarm.report.data import series, timeline, verdicts
from tunefarm.report.data.quantities import counted, number, time_unit
from tunefarm.report.data.results import JobResults
from tunefarm.report.plots import style
from tunefarm.report.plots.time_plots import shade_outages

Against = Literal["trials", "time"]
_MOST_KERNELS = 40


def _curve(job: JobResults, against: Against) -> pd.DataFrame:
    """With `x` in trials or in seconds."""
    if against not in ("trials", "time"):
        raise InputError(f"against must be 'trials' or 'time', not {against!r}.")
    curve = series.corners(series.model_curve(job.trials, job.tasks))
    return curve.assign(x=curve["trial"] if against == "trials" else timeline.wall_s(job, curve["measured_at"]))


def _latency_axes(ax: Axes, against: Against, end: float) -> int:
    """Labels the axes, and gives what x is to be divided by."""
    unit, size = time_unit(end) if against == "time" else ("", 1)
    style.tidy(ax)
    ax.set(xlabel=f"wall time ({unit})" if unit else "trials", ylabel="sum of kernels (ms)")
    ax.set_xlim(0, 1.02 * (end or 1) / size)
    style.plain_ticks(ax.xaxis, integer=against == "trials")
    style.plain_ticks(ax.yaxis, bins=6)
    return size


def _latency_title(job: JobResults) -> str:
    status, timed = job.status, int(job.tasks["best_ms"].count())
    if status.latency_ms is None:
        return f"Latency of the {timed} of {len(job.tasks)} tasks that have a timing" if timed else "Sum of kernels"
    if status.model_ms is None:
        return f"Sum of kernels: {number(status.latency_ms, ' ms')}"
    speed_up = f"; speed-up: {verdicts.speed_up(status)}" if status.speedup else ""
    return f"Whole model: {number(status.model_ms, ' ms')}{speed_up}"


def plot_progress(job: JobResults, against: Against = "trials", *, ax: Axes | None = None) -> Axes:
    """The sum of the best kernels so far, against trials, or against wall time with outages shaded."""
    curve, status = _curve(job, against), job.status
    ax = ax or style.new_axes()
    style.heading(ax, _latency_title(job), style.caption(status))
    if curve.empty:
        return style.nothing(ax, "No timings yet.", status)
    spans = timeline.spans(job) if against == "time" else []
    end = max([curve["x"].max(), *(span.end_s for span in spans[-1:])])
    size = _latency_axes(ax, against, end)
    xs, ys_ms = np.append(curve["x"], end) / size, np.append(curve["model_ms"], curve["model_ms"].iloc[-1])
    key: dict[str, Artist] = {}
    (key["sum of the best kernels so far"],) = ax.step(xs, ys_ms, where="post", color=style.BLUE, linewidth=2)
    if status.baseline_ms:
        key["sum of the defaults"] = ax.axhline(status.baseline_ms, color=style.GREY, linewidth=1, linestyle="--")
    for name, value_ms, marker, colour in (
        ("sum as exported", status.latency_ms, "o", style.BLUE),
        ("whole model", status.model_ms, "D", style.GREEN),
        ("whole model, defaults", status.default_model_ms, "d", style.GREY),
    ):
        if value_ms:
            (mark,) = ax.plot(end / size, value_ms, marker, color=colour, markeredgecolor="white", markersize=8)
            key[f"{name}: {number(value_ms, ' ms')}"] = mark
    ax.set_ylim(0, 1.08 * ax.dataLim.ymax)
    style.legend(ax, {**key, **shade_outages(ax, spans, size)})
    return ax


def comparison_height_in(jobs: Sequence[JobResults]) -> float:
    return style.HEIGHT_IN + 0.2 * len(jobs)


def plot_comparison(jobs: Sequence[JobResults], against: Against = "trials", *, ax: Axes | None = None) -> Axes:
    """Several jobs' latency curves."""
    curves = [_curve(job, against) for job in jobs]
    ax = ax or style.new_axes(comparison_height_in(jobs))
    style.heading(ax, "Model latency by job", "the sum of the best kernels so far")
    if all(curve.empty for curve in curves):
        return style.nothing(ax, "No timings yet.")
    size = _latency_axes(ax, against, max(curve["x"].max() for curve in curves if not curve.empty))
    colours = cycle((style.BLUE, style.ORANGE, style.GREEN, style.PINK, style.SKY, style.RED, style.INK))
    key: dict[str, Artist] = {}
    for job, curve, colour, dashes in zip(jobs, curves, colours, cycle(("-", "--", "-.", ":")), strict=False):
        (line,) = ax.step(curve["x"] / size, curve["model_ms"], where="post", color=colour, linestyle=dashes)
        line.set(linewidth=2, marker="o", markevery=slice(-1, None))
        timed = int(job.tasks["best_ms"].count())
        partial = f" for {timed} of {len(job.tasks)} tasks" if timed < len(job.tasks) else ""
        reached = "no timings" if curve.empty else number(curve["model_ms"].iloc[-1], f" ms{partial}")
        key[f"{style.caption(job.status)} · {reached}"] = line
    ax.set_ylim(0, 1.08 * ax.dataLim.ymax)
    style.legend(ax, key, ncols=1, handlelength=3.5)
    return ax


def kernels_height_in(job: JobResults, narrow: bool = False) -> float:
    return style.rows_height_in(min(len(series.kernels(job)), _MOST_KERNELS), narrow)


def _kernels_title(job: JobResults, timed: int) -> str:
    title = "Each layer inside the model" if series.is_profiled(job) else "Default against tuned, each kernel alone"
    some = f": the {_MOST_KERNELS} slowest of {timed}" if timed > _MOST_KERNELS else ""
    untimed = int((job.tasks["weight"] > 0).sum()) - timed
    return title + some + (f" ({counted(untimed, 'task')} not timed)" if untimed else "")


def _kernel_labels(task: Mapping[Any, Any]) -> tuple[str, str]:
    calls = f" ({task['weight']} calls)" if task["weight"] > 1 else ""
    parts = [number(task["run_ms"], " ms"), f"{task['share']:.0%}"]
    parts += [f"{task['speedup']:.1f}×"] if task["speedup"] > 0 else []
    parts += [number(task["run_gflops"], " GFLOPS")] if task["flops"] else []
    return style.plain(task["name"], 44 - len(calls)) + calls, " · ".join(parts)


def plot_kernels(job: JobResults, *, ax: Axes | None = None) -> Axes:
    """Each kernel's time in one run of the model, with its share, its gain over its default, and its GFLOPS.

    The times are those inside the model. A job that has none shows each kernel alone, beside its default.
    """
    ax = ax or style.new_axes(kernels_height_in(job))
    kernels = series.kernels(job)
    style.heading(ax, _kernels_title(job, len(kernels)), style.caption(job.status))
    if kernels.empty:
        return style.nothing(ax, "No timings yet.", job.status)
    tasks = kernels.head(_MOST_KERNELS)
    style.tidy(ax, grid="x")
    rows = np.arange(len(tasks))
    height = style.bar_height(ax)
    if series.is_profiled(job):
        ax.barh(rows, tasks["run_ms"], height, color=style.BLUE)
        label = f"ms of the whole model's {number(job.status.model_ms)}; × is the gain over the default"
    else:
        default = ax.barh(rows, (tasks["baseline_ms"] * tasks["weight"]).fillna(0), height, color=style.PALE)
        tuned = ax.barh(rows, tasks["run_ms"], 0.56 * height, color=style.BLUE)
        style.legend(ax, {"default schedule": default[0], "tuned": tuned[0]})
        label = "time of all its calls, timed alone (ms)"
    names, remarks = zip(*map(_kernel_labels, tasks.to_dict("records")), strict=True)
    style.row_labels(ax, names, remarks)
    style.plain_ticks(ax.xaxis, bins=6)
    ax.set_xlabel(style.wrapped(label, style.is_narrow(ax), 40))
    return ax
