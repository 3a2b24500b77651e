"""What a job was doing when. Times are seconds since it first started. Nothing here draws."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tunefarm.core.records import JobState
from tunefarm.report.data.results import JobResults

TUNING, WAITING, SILENT, STOPPED = "tuning", "waiting", "no sign of life", "not running"
_ACTIVITIES: dict[str, str] = {JobState.RUNNING: TUNING, JobState.WAITING: WAITING}
_SHORTEST_SILENCE_S = 60.0
_SMALLEST_PART = 0.01


@dataclass(frozen=True)
class Span:
    activity: str
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Cost:
    group: str
    name: str
    seconds: float


def started_at(job: JobResults) -> pd.Timestamp:
    active = job.events.loc[job.events["kind"].isin(list(_ACTIVITIES)), "at"]
    return min([*active[:1], *job.trials["measured_at"].nsmallest(1)], default=job.read_at)


def wall_s(job: JobResults, times: "pd.Series[Any]") -> NDArray[np.float64]:
    return np.asarray((times - started_at(job)).dt.total_seconds(), dtype=float)


def _state_spans(job: JobResults, end_s: float) -> list[Span]:
    changes = job.events[job.events["kind"].isin(list(JobState))]
    edges_s = pairwise([*wall_s(job, changes["at"]).clip(0), end_s])
    return [
        Span(_ACTIVITIES.get(state, STOPPED), *edges) for state, edges in zip(changes["kind"], edges_s, strict=True)
    ]


def _silences(running: list[Span], signs_s: NDArray[np.float64], tuned_s: float) -> list[Span]:
    """A process that is killed outright leaves no event, but its clock stops.

    The time that the job's clock lacks is put in the longest gaps between its signs of life.
    """
    missing_s = sum(span.end_s - span.start_s for span in running) - tuned_s
    if missing_s < _SHORTEST_SILENCE_S:
        return []
    inside_s = (signs_s[(signs_s >= span.start_s) & (signs_s <= span.end_s)] for span in running)
    found = []
    for start_s, end_s in sorted(
        (gap for times in inside_s for gap in pairwise(times)), key=lambda gap: gap[0] - gap[1]
    ):
        if (length_s := min(missing_s, end_s - start_s)) < _SHORTEST_SILENCE_S:
            break
        found.append(Span(SILENT, end_s - length_s, end_s))
        missing_s -= length_s
    return sorted(found, key=lambda span: span.start_s)


def spans(job: JobResults) -> list[Span]:
    """From the job's start to its last trial or event, or to now if it is still going."""
    signs_s = np.sort(np.concatenate([wall_s(job, job.trials["measured_at"]), wall_s(job, job.events["at"])]))
    if job.status.state in _ACTIVITIES:
        signs_s = np.append(signs_s, (job.read_at - started_at(job)).total_seconds())
    signs_s = signs_s[signs_s >= 0]
    if len(signs_s) < 2:
        return []
    states = _state_spans(job, signs_s[-1])
    silences = _silences([span for span in states if span.activity == TUNING], signs_s, job.status.elapsed_s)
    found: list[Span] = []
    for span in states:
        start_s = span.start_s
        for silence in (one for one in silences if span.start_s < one.end_s <= span.end_s):
            found += [Span(TUNING, start_s, silence.start_s), silence]
            start_s = silence.end_s
        found.append(Span(span.activity, start_s, span.end_s))
    return [span for span in found if span.end_s > span.start_s]


def wall_totals(job: JobResults) -> dict[str, float]:
    """The tuning time is the job's own clock, as in `status`."""
    totals = dict.fromkeys((TUNING, WAITING, SILENT, STOPPED), 0.0)
    for span in spans(job):
        totals[span.activity] += span.end_s - span.start_s
    totals[TUNING] = job.status.elapsed_s
    return {activity: seconds for activity, seconds in totals.items() if seconds}


def _parts(phases_s: dict[str, float], whole: str, rest: str) -> dict[str, float]:
    prefix = f"{whole}."
    parts = {name.removeprefix(prefix): seconds for name, seconds in phases_s.items() if name.startswith(prefix)}
    whole_s = phases_s.get(whole, 0)
    parts = {name: seconds for name, seconds in parts.items() if seconds >= _SMALLEST_PART * whole_s}
    parts[rest] = whole_s - sum(parts.values())
    return dict(sorted(parts.items(), key=lambda part: -part[1]))


def _wall_parts(job: JobResults) -> dict[str, float]:
    """Splits the tuning time: before a run's first trial it admits boards, and after its last it times the model."""
    totals, trials_s = wall_totals(job), wall_s(job, job.trials["measured_at"])
    between_s = 0.0
    for span in spans(job):
        inside_s = trials_s[(trials_s >= span.start_s) & (trials_s <= span.end_s)]
        if span.activity == TUNING and len(inside_s):
            between_s += float(np.ptp(inside_s))
    tuned_s = totals.pop(TUNING, 0)
    return {"trials": min(between_s, tuned_s), "starting and finishing": tuned_s - between_s, **totals}


def costs(job: JobResults) -> list[Cost]:
    """The wall clock, then the work inside it. Builders and boards work at the same time, so groups don't add up."""
    groups = {
        "wall clock": _wall_parts(job),
        "search": {"propose": job.phases_s.get("propose", 0)},
        "builders": _parts(job.phases_s, "build", "other"),
        "boards": _parts(job.phases_s, "board", "transfer and other"),
    }
    return [
        Cost(group, name, seconds) for group, parts in groups.items() for name, seconds in parts.items() if seconds > 0
    ]


def board_activity(job: JobResults, names: list[str], end_s: float) -> tuple[NDArray[np.float64], ...]:
    """The edges of equal slices of time and, by board and slice, the count of trials and the highest temperature."""
    trials = job.trials.dropna(subset="board")
    # A slice holds a few trials, so that a gap in a lane means that the board was not in use.
    slices = int(np.clip(len(trials) / max(len(names), 1) / 4, 40, 400))
    lane = pd.Index(names).get_indexer(pd.Index(trials["board"]))
    column = (wall_s(job, trials["measured_at"]) / end_s * slices).astype(int).clip(0, slices - 1)
    counts, temps_c = np.zeros((len(names), slices)), np.full((len(names), slices), np.nan)
    np.add.at(counts, (lane, column), 1)
    np.fmax.at(temps_c, (lane, column), trials["temp_c"].to_numpy())
    return np.linspace(0, end_s, slices + 1, dtype=np.float64), counts, temps_c
