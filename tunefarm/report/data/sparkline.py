"""A job's latency curve as a few points, cheap enough to draw for every job on a live page."""

from dataclasses import dataclass

from tunefarm.core.records import Job
from tunefarm.report.data import series
from tunefarm.report.data.results import frame, numbered, task_frame
from tunefarm.store.database import Database
from tunefarm.store.status import job_status
from tunefarm.store.tables import timing_columns


@dataclass(frozen=True)
class Sparkline:
    points: list[tuple[float, float]]
    """Percentages of `trials` and of `top_ms`."""
    trials: int
    top_ms: float


def sparkline(database: Database, job: Job) -> Sparkline | None:
    trials = numbered(frame(timing_columns(database, job)))
    curve = series.corners(series.model_curve(trials, task_frame(job_status(database, job))))
    if curve.empty:
        return None
    top_ms, width = float(curve["model_ms"].max()), int(curve["trial"].max())
    points = zip(
        (100 * curve["trial"] / max(width, 1)).round(2), (100 * curve["model_ms"] / top_ms).round(2), strict=True
    )
    return Sparkline(list(points), width, top_ms)
