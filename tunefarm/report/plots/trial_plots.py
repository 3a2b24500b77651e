"""Figures with a mark for every trial."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D

from tunefarm.core.errors import InputError
from tunefarm.core.tuning import Outcome
from tunefarm.report.data import series
from tunefarm.report.data.results import JobResults
from tunefarm.report.plots import style


@dataclass(frozen=True)
class _Grid:
    """The layout of the panels. Lengths are in inches."""

    most_panels: int
    columns: int
    top_in: float
    bottom_in: float
    left_in: float


_GRIDS = {False: _Grid(24, 3, 0.6, 0.55, 0.7), True: _Grid(12, 1, 0.85, 0.95, 0.72)}
"""By whether the figure is narrow."""
_PANEL_IN = 2.05
_FAILED_AT = 0.96
# Without its yellow end, which is lost on white.
_BY_AGE = ListedColormap(colormaps["viridis"](np.linspace(0.8, 0, 64)))
_MARKS: dict[str, dict[str, Any]] = {
    "trial": {"color": style.SKY, "marker": "o", "linestyle": "", "markeredgewidth": 0},
    "best so far": {"color": style.BLUE, "linewidth": 1.8, "drawstyle": "steps-post"},
    "chosen": {"color": style.GREEN, "marker": "D", "linestyle": "", "markersize": 5},
    "default schedule": {"color": style.GREY, "linewidth": 1, "linestyle": "--"},
    "failed (no latency)": {"color": style.RED, "marker": "x", "linestyle": "", "markersize": 4},
}


def _dots(count: int) -> tuple[float, float]:
    """The diameter and opacity at which this many marks show both their density and each outlier."""
    return float(np.clip(50 / math.sqrt(count + 1), 1.8, 6)), float(np.clip(20 / math.sqrt(count + 1), 0.3, 0.9))


def _key() -> dict[str, Artist]:
    return {name: Line2D([], [], **look) for name, look in _MARKS.items()}


def _draw_task(ax: Axes, job: JobResults, task: Mapping[Any, Any]) -> None:
    curve = series.task_curve(job, task)
    timed, failed = curve[curve["latency_ms"] > 0], curve[curve["outcome"] != Outcome.OK]
    style.tidy(ax)
    last = max(int(curve["number"].max()), 1)
    ax.set_xlim(-0.03 * last, 1.03 * last)
    style.plain_ticks(ax.xaxis, bins=5, integer=True)
    size, alpha = _dots(len(curve))
    look = {**_MARKS["failed (no latency)"], "markersize": max(size, 3), "markeredgewidth": 0.8, "alpha": alpha}
    ax.plot(failed["number"], np.full(len(failed), _FAILED_AT), transform=ax.get_xaxis_transform(), **look)
    if timed.empty:
        ax.set_yticks([])
        ax.text(0.5, 0.5, "every trial failed", transform=ax.transAxes, ha="center", color=style.GREY)
        return
    ax.plot(timed["number"], timed["latency_ms"], markersize=size, alpha=alpha, rasterized=True, **_MARKS["trial"])
    ax.plot(curve["number"], curve["best_ms"], **_MARKS["best so far"])
    if task["baseline_ms"] > 0:
        ax.axhline(task["baseline_ms"], **_MARKS["default schedule"])
    if not math.isclose(task["best_ms"], curve["best_ms"].iloc[-1]):
        ax.plot(last, task["best_ms"], **_MARKS["chosen"])
    shown_ms = [*timed["latency_ms"], task["baseline_ms"], task["best_ms"]]
    low, high = float(np.nanmin(shown_ms)), float(np.nanmax(shown_ms))
    ratio = max(high / low, 1.5)
    low, high = low / ratio**0.07, high * ratio**0.15
    ax.set_ylim(low, high)
    ax.set_yscale("log")
    style.log_ticks(ax.yaxis, low, high)


def _panels(job: JobResults) -> pd.DataFrame:
    tried = job.tasks[job.tasks["workload"].isin(series.own_trials(job)["workload"])]
    searched = tried[tried["trials"] > 0]
    return series.heaviest_first(tried if searched.empty else searched)


def grid_height_in(job: JobResults, narrow: bool = False) -> float:
    grid = _GRIDS[narrow]
    rows = math.ceil(min(len(_panels(job)), grid.most_panels) / grid.columns)
    return grid.top_in + grid.bottom_in + _PANEL_IN * max(rows, 1.5)


def _grid_heading(ax: Axes, title: str, subtitle: str, height_in: float) -> None:
    narrow = style.is_narrow(ax)
    look: dict[str, Any] = {"transform": ax.transAxes, "va": "top", "fontsize": 11 if narrow else 12}
    title = style.wrapped(title, narrow, 33)
    top = ax.text(0.01 if narrow else 0.07, 1 - 0.1 / height_in, title, fontweight="bold", **look)
    below: dict[str, Any] = {"xycoords": top, "xytext": (0, -5), "textcoords": "offset points", "va": "top"}
    ax.annotate(style.wrapped(subtitle, narrow), (0, 0), fontsize=style.SMALL_PT, color=style.GREY, **below)


def _draw_grid(ax: Axes, job: JobResults) -> Axes:
    """Places the panels itself: a layout engine would take longer than all the drawing."""
    narrow = style.is_narrow(ax)
    grid = _GRIDS[narrow]
    tasks = _panels(job)
    height_in = grid_height_in(job, narrow)
    left = grid.left_in / (style.NARROW_IN if narrow else style.WIDTH_IN)
    shown = tasks.head(grid.most_panels)
    which = f": {len(shown)} of {len(job.tasks)} tasks" if len(shown) < len(tasks) else ""
    _grid_heading(ax, f"Each trial, timed alone{which}", style.caption(job.status), height_in)
    if shown.empty:
        return style.nothing(ax, "No trials yet.", job.status)
    ax.set_axis_off()
    columns = min(grid.columns, len(shown))
    cell_in = (height_in - grid.top_in - grid.bottom_in) / math.ceil(len(shown) / columns)
    width = (1.03 - left) / columns
    for index, task in enumerate(shown.to_dict("records")):
        row, column = divmod(index, columns)
        bottom = 1 - (grid.top_in + cell_in * (row + 1) - 0.33) / height_in
        panel = ax.inset_axes((left + column * width, bottom, width - 0.055, (cell_in - 0.6) / height_in))
        _draw_task(panel, job, task)
        unused = "" if task["weight"] else "not run: "
        title = style.plain(unused + task["name"], 42 if narrow else 126 // columns)
        panel.set_title(title, loc="left", fontsize=style.SMALL_PT, x=-0.22 if narrow else 0, y=1, pad=6)
        if column == 0:
            panel.set_ylabel("latency (ms)", fontsize=style.SMALL_PT)
        if index + columns >= len(shown):
            panel.set_xlabel("the task's trials", fontsize=style.SMALL_PT)
    style.legend(ax, _key(), loc="lower center", borderaxespad=0.2, ncols=2 if narrow else len(_MARKS))
    return ax


def plot_trials(job: JobResults, task: str | None = None, *, ax: Axes | None = None) -> Axes:
    """The latency of each trial and the best so far, for the named task, or with a panel a task inside the axes."""
    if task is None:
        return _draw_grid(ax or style.new_axes(grid_height_in(job), layout="none"), job)
    if task not in set(job.tasks["name"]):
        raise InputError(f"Job {job.status.name} has no task {task!r}. Its tasks are: {'; '.join(job.tasks['name'])}.")
    ax = ax or style.new_axes()
    style.heading(ax, style.plain(task, 80), style.caption(job.status))
    if not (series.own_trials(job)["task"] == task).any():
        return style.nothing(ax, "No trials of this task yet.", job.status)
    _draw_task(ax, job, job.tasks[job.tasks["name"] == task].to_dict("records")[0])
    ax.set(xlabel="the task's trials", ylabel="latency (ms)")
    style.legend(ax, _key(), ncols=len(_MARKS))
    return ax


def plot_predictions(job: JobResults, *, ax: Axes | None = None) -> Axes:
    """What the cost model predicted for each trial, before it ran, against what the board measured."""
    ax = ax or style.new_axes()
    predicted = series.predictions(job)
    score = job.status.rank_correlation
    ranked = "" if score is None else f": rank correlation {score:.2f} within a task"
    style.heading(ax, f"Predicted against measured{ranked}", style.caption(job.status))
    if predicted.empty:
        return style.nothing(ax, "The cost model has made no predictions yet.")
    style.tidy(ax, grid="both")
    size, alpha = _dots(len(predicted) // 3)
    look: dict[str, Any] = {"s": size**2, "alpha": alpha, "linewidths": 0, "cmap": _BY_AGE, "rasterized": True}
    dots = ax.scatter(predicted["measured"], predicted["predicted"], c=predicted["trial"], vmin=0, **look)
    for axis, letter, name in ((ax.xaxis, "x", "measured"), (ax.yaxis, "y", "predicted")):
        low, high = min(predicted[name].min(), 1) / 1.15, max(predicted[name].max(), 2) * 1.15
        ax.set(**{f"{letter}lim": (low, high), f"{letter}scale": "log"})
        axis.set_label_text(f"{name} / the task's fastest")
        style.log_ticks(axis, low, high, "×")
    exact = ax.axline((1, 1), (2, 2), color=style.INK, linewidth=1, linestyle="--")
    style.legend(ax, {"exact prediction": exact}, loc="upper left", bbox_to_anchor=(0, 1), borderaxespad=0.5)
    bar = ax.figure.colorbar(dots, cax=ax.inset_axes((1.02, 0, 0.018, 1)), label="trial")
    style.plain_ticks(bar.ax.yaxis, bins=5, integer=True)
    bar.ax.tick_params(labelsize=style.SMALL_PT)
    if bar.solids:
        bar.solids.set_alpha(1)
    return ax
