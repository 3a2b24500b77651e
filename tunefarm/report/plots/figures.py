"""A job's figures by name, drawn to bytes: for files, the report and the dashboard."""

import io
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tunefarm.report.data.results import JobResults
from tunefarm.report.plots import model_plots, style, time_plots, trial_plots
from tunefarm.report.plots.formats import FigureFormat
from tunefarm.report.plots.roofline import plot_roofline

_DPI, _NARROW_DPI = 150, 250
# matplotlib is not thread-safe, and the dashboard serves from several threads.
_drawing = threading.Lock()


@dataclass(frozen=True)
class _View:
    plot: Callable[..., Axes]
    height_in: Callable[[JobResults, bool], float] = lambda _, narrow: style.chart_height_in(narrow)
    lays_itself_out: bool = False


FIGURES = {
    "progress": _View(model_plots.plot_progress),
    "progress-time": _View(partial(model_plots.plot_progress, against="time")),
    "trials": _View(trial_plots.plot_trials, trial_plots.grid_height_in, lays_itself_out=True),
    "kernels": _View(model_plots.plot_kernels, model_plots.kernels_height_in),
    "roofline": _View(plot_roofline),
    "predictions": _View(trial_plots.plot_predictions),
    "boards": _View(time_plots.plot_boards, time_plots.boards_height_in),
    "time": _View(time_plots.plot_time, time_plots.time_height_in),
}


def _render(
    plot: Callable[..., Axes],
    height_in: float,
    file_format: FigureFormat,
    lays_itself_out: bool = False,
    narrow: bool = False,
) -> bytes:
    width_in, dpi = (style.NARROW_IN, _NARROW_DPI) if narrow else (style.WIDTH_IN, _DPI)
    with _drawing, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure((width_in, height_in), dpi)
        figure.set_layout_engine("none" if lays_itself_out else "constrained")
        plot(ax=figure.add_axes((0, 0, 1, 1)) if lays_itself_out else figure.add_subplot())
        buffer = io.BytesIO()
        figure.savefig(buffer, format=file_format, dpi=dpi)
    return buffer.getvalue()


def draw(job: JobResults, name: str, file_format: FigureFormat = FigureFormat.PNG, narrow: bool = False) -> bytes:
    """A `narrow` figure is for a phone."""
    view = FIGURES[name]
    return _render(partial(view.plot, job), view.height_in(job, narrow), file_format, view.lays_itself_out, narrow)


def draw_comparison(
    jobs: Sequence[JobResults], against: model_plots.Against, file_format: FigureFormat = FigureFormat.PNG
) -> bytes:
    plot = partial(model_plots.plot_comparison, jobs, against)
    return _render(plot, model_plots.comparison_height_in(jobs), file_format)


def figure_files(jobs: Sequence[JobResults], file_format: FigureFormat) -> dict[str, bytes]:
    """By file name: every figure of one job, or the comparisons of several."""
    if len(jobs) == 1:
        return {f"{name}.{file_format}": draw(jobs[0], name, file_format) for name in FIGURES}
    return {
        f"comparison.{file_format}": draw_comparison(jobs, "trials", file_format),
        f"comparison-time.{file_format}": draw_comparison(jobs, "time", file_format),
    }
