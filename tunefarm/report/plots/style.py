"""What all figures share. Everything is set on the axes at hand; matplotlib's global style is left alone."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from tunefarm.core.records import JobState, JobStatus
from tunefarm.report.data import timeline
from tunefarm.report.data.quantities import counted

# Okabe and Ito's palette, which stays distinct under each kind of colour blindness.
BLUE, ORANGE, GREEN, RED, PINK, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
INK, GREY, PALE = "#1f2328", "#636c76", "#c4c9cf"
SHADES: dict[str, dict[str, Any]] = {
    timeline.WAITING: {"facecolor": "#f9e3b2", "edgecolor": ORANGE},
    timeline.SILENT: {"facecolor": "#f5e4ed", "edgecolor": PINK, "hatch": "//"},
    timeline.STOPPED: {"facecolor": "#e8eaed", "edgecolor": PALE, "hatch": ".."},
}
WIDTH_IN, HEIGHT_IN = 10.0, 4.4
NARROW_IN = 3.6
"""The width for a phone, where text keeps its size and the layout changes."""
SMALL_PT = 9
_NARROW_TITLE, _NARROW_LINE = 33, 48
"""Characters in a line."""


def is_narrow(ax: Axes) -> bool:
    return bool(ax.figure.bbox.width / ax.figure.dpi <= NARROW_IN + 0.01)


def wrapped(text: str, narrow: bool, width: int = _NARROW_LINE) -> str:
    return textwrap.fill(text, width) if narrow else text


def plain(text: object, limit: int = 48) -> str:
    """Someone else's text as a label: on one line, of bounded length, and never read as mathematics."""
    line = "".join(character if character.isprintable() else " " for character in str(text))
    if len(line) > limit:
        line = f"{line[: limit - 1]}…"
    return line.replace("$", r"\$")


def new_axes(height_in: float = HEIGHT_IN, layout: str = "constrained") -> Axes:
    # Imported here because pages and files are drawn without pyplot, which would keep every figure alive.
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(WIDTH_IN, height_in), layout=layout)
    return figure.add_subplot() if layout == "constrained" else figure.add_axes((0, 0, 1, 1))


def caption(status: JobStatus) -> str:
    trials = counted(status.trials_done, "trial")
    if status.state != JobState.DONE:
        state = f"still {status.state}" if status.state in (JobState.RUNNING, JobState.WAITING) else status.state
        trials = f"{state}, {status.trials_done:,} of {counted(status.trials_budget, 'trial')}"
    return " · ".join((plain(status.name, 32), plain(status.device or "no board yet", 60), trials))


def heading(ax: Axes, title: str, subtitle: str) -> None:
    if is_narrow(ax):
        lines = wrapped(subtitle, True).splitlines()
        # Blank lines keep room under the title, where the subtitle goes.
        room = "\n" * len(lines)
        top = ax.figure.suptitle(wrapped(title, True, _NARROW_TITLE) + room, x=0.01, ha="left", size=11, weight="bold")
        ax.annotate("\n".join(lines), (0, 0), xycoords=top, va="bottom", fontsize=SMALL_PT, color=GREY).set_in_layout(
            False
        )
        return
    ax.set_title(title, loc="left", fontsize=12, fontweight="bold", pad=22)
    place: dict[str, Any] = {"xycoords": "axes fraction", "xytext": (0, 8), "textcoords": "offset points"}
    ax.annotate(subtitle, (0, 1), fontsize=SMALL_PT, color=GREY, **place).set_in_layout(False)


def tidy(ax: Axes, grid: Any = "y") -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(PALE)
    ax.tick_params(labelsize=SMALL_PT, color=PALE)
    if grid:
        ax.grid(axis=grid, color=PALE, alpha=0.4, linewidth=0.6)
    ax.set_axisbelow(True)


def nothing(ax: Axes, what: str, status: JobStatus | None = None) -> Axes:
    """Says that there is nothing to draw and, if the job knows, why."""
    width = _NARROW_TITLE if is_narrow(ax) else 90
    lines = [*textwrap.wrap(what, width), *textwrap.wrap(plain(status.reason, 300) if status else "", width)]
    ax.text(0.5, 0.5, "\n".join(lines), transform=ax.transAxes, ha="center", va="center", color=GREY)
    ax.set_axis_off()
    return ax


def legend(ax: Axes, entries: dict[str, Artist], **options: Any) -> None:
    """Below the axis label, where it hides no data."""
    if is_narrow(ax) and "loc" not in options:
        columns = 1 if max(map(len, entries)) > _NARROW_LINE // 3 else 2
        look: dict[str, Any] = {"loc": "outside lower left", "ncols": columns, "frameon": False, "fontsize": SMALL_PT}
        ax.figure.legend(list(entries.values()), [wrapped(label, True, _NARROW_LINE - 6) for label in entries], **look)
        return
    below: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4.2, "ncols": 4}
    ax.legend(list(entries.values()), list(entries), frameon=False, fontsize=SMALL_PT, **{**below, **options})


def plain_ticks(axis: Axis, bins: int = 8, integer: bool = False) -> None:
    if is_narrow(axis.axes):
        bins = min(bins, 5)
    axis.set_major_locator(MaxNLocator(bins, integer=integer, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))


def log_ticks(axis: Axis, low: float, high: float, suffix: str = "") -> None:
    """A few round numbers, written out, whether the axis spans five decades or a tenth of one."""
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks: Sequence[float] = []
    for steps in ((1,), (1, 3), (1, 2, 5)):
        ticks = [value for decade in decades for step in steps if low <= (value := step * 10.0**decade) <= high]
        if len(ticks) >= 3:
            break
    else:
        ticks = list(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(low, high))
    ticks = [tick for tick in ticks if low <= tick <= high]
    is_crowded = is_narrow(axis.axes) and len(ticks) > 5
    axis.set_major_locator(FixedLocator(ticks[::2] if is_crowded else ticks))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}{suffix}"))


def bar_height(ax: Axes) -> float:
    """In rows. A narrow figure has each row's words above its bar."""
    return 0.2 if is_narrow(ax) else 0.72


def row_labels(ax: Axes, names: Sequence[str], remarks: Sequence[str]) -> None:
    """Names each row, from the top down, with a remark at its other end, or under its name in a narrow figure."""
    rows = range(len(names))
    place: dict[str, Any] = {"xycoords": ax.get_yaxis_transform(), "textcoords": "offset points", "fontsize": SMALL_PT}
    ax.tick_params(axis="y", length=0)
    if is_narrow(ax):
        ax.set_yticks([])
        ax.set_ylim(len(names) - 0.7, -0.85)
        for row, name, remark in zip(rows, names, remarks, strict=True):
            words = f"{name}\n{remark}".strip()
            ax.annotate(words, (0, row - bar_height(ax) / 2), (3, 2), va="bottom", **place).set_in_layout(False)
        return
    ax.set_yticks(rows, names)
    ax.set_ylim(len(names) - 0.4, -0.6)
    for row, remark in zip(rows, remarks, strict=True):
        ax.annotate(remark, (1, row), (6, 0), va="center", **place)


def chart_height_in(narrow: bool) -> float:
    return 5.6 if narrow else HEIGHT_IN


def rows_height_in(rows: int, narrow: bool) -> float:
    return 2.0 + (0.56 if narrow else 0.28) * max(rows, 2)
