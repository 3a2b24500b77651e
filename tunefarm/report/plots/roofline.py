"""Each kernel's speed against how much it computes for each byte, under the board's measured limits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from tunefarm.report.data import series
from tunefarm.report.data.quantities import number
from tunefarm.report.data.results import JobResults
from tunefarm.report.plots import style

_MARKS = {"compute": (style.BLUE, "o"), "memory": (style.ORANGE, "s"), "launch": (style.PINK, "^")}
_SIDES = np.array([(1, 0), (0, -1), (-1, 0)])
"""Where the numbers of the slowest kernels go, since their marks may coincide."""
_SMALLEST_PT2, _AREA_PT2 = 14, 1200


def _marks(job: JobResults, calls: list[dict[str, Any]]) -> pd.DataFrame:
    """A row a task, with its `rank` among all of the model's. One that computes nothing has no `gflops`."""
    first_calls = {call["task"]: call for call in reversed(calls)}
    tasks = series.kernels(job)
    moved = tasks["name"].map(lambda name: first_calls[name]["bytes"]).astype(float)
    return tasks.assign(
        rank=np.arange(1, len(tasks) + 1),
        bound=tasks["name"].map(lambda name: first_calls[name]["bound"]),
        intensity=tasks["flops"] / moved,
        gflops=tasks["run_gflops"].where((tasks["flops"] > 0) & (moved > 0) & (tasks["run_ms"] > 0)),
        area=_SMALLEST_PT2 + _AREA_PT2 * tasks["share"],
    )


def _draw_roofs(ax: Axes, peaks: Mapping[str, Any], intensity: "pd.Series[float]") -> dict[str, Artist]:
    peak = peaks["gflops"]
    widest = peaks["bandwidths"][-1]
    fastest = max(one["gb_per_s"] for one in peaks["bandwidths"])
    low = min(intensity.min(), peak / fastest) / 2
    high = max(intensity.max(), peak / widest["gb_per_s"]) * 3
    memory = f"{number(widest['gb_per_s'], ' GB/s')} over {number(widest['bytes'] / 1e6, ' MB')}"
    roofs = {f"{number(peak, ' GFLOPS')} in float32; {memory}": (widest["gb_per_s"], "-")}
    if fastest > widest["gb_per_s"]:
        roofs[f"{number(fastest, ' GB/s')} from cache"] = (fastest, ":")
    xs = np.geomspace(low, high, 400)
    ax.set_xlim(low, high)
    return {
        label: ax.plot(xs, np.minimum(peak, gb_per_s * xs), line, color=style.GREY)[0]
        for label, (gb_per_s, line) in roofs.items()
    }


def _number_the_slowest(ax: Axes, tasks: pd.DataFrame) -> dict[str, Artist]:
    key: dict[str, Artist] = {}
    for task, side in zip(tasks.to_dict("records"), _SIDES, strict=False):
        if task["gflops"] > 0:
            offset_pt = side * (7 + np.sqrt(task["area"]) / 2)
            look: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "va": "center", "weight": "bold"}
            ax.annotate(task["rank"], (task["intensity"], task["gflops"]), offset_pt, size=style.SMALL_PT, **look)
        number_mark = Line2D([], [], color=style.INK, marker=rf"$\mathbf{{{task['rank']}}}$", linestyle="", mew=0)
        key[f"{style.plain(task['name'])}, {task['share']:.0%}"] = number_mark
    return key


def plot_roofline(job: JobResults, *, ax: Axes) -> Axes:
    style.heading(ax, "Roofline: the area of a mark is its share of the time", style.caption(job.status))
    if not (job.profile and job.profile["peaks"] and series.is_profiled(job)):
        return style.nothing(ax, "A job is profiled as it ends, on a board that runs tunefarm's agent.")
    tasks = _marks(job, job.profile["kernels"])
    drawn = tasks.dropna(subset="gflops")
    if drawn.empty:
        return style.nothing(ax, "This model's kernels only move data.")
    ax.set(xscale="log", yscale="log", xlabel="operations for each byte moved", ylabel="GFLOPS")
    key = _number_the_slowest(ax, tasks)
    for bound, (colour, marker) in _MARKS.items():
        if not (chosen := drawn[drawn["bound"] == bound]).empty:
            look: dict[str, Any] = {"marker": marker, "alpha": 0.65, "edgecolors": "white"}
            ax.scatter(chosen["intensity"], chosen["gflops"], chosen["area"], colour, **look)
            key[f"{bound}-bound"] = Line2D([], [], color=colour, marker=marker, linestyle="")
    key |= _draw_roofs(ax, job.profile["peaks"], drawn["intensity"])
    peak = job.profile["peaks"]["gflops"]
    ax.set_ylim(min(drawn["gflops"].min(), peak / 20) / 2, max(drawn["gflops"].max(), peak) * 1.6)
    style.tidy(ax, "both")
    style.log_ticks(ax.xaxis, *ax.get_xlim())
    style.log_ticks(ax.yaxis, *ax.get_ylim())
    style.legend(ax, key, ncols=3)
    return ax
