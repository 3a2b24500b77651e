"""What the figures and pages show of a job's timings. Nothing here draws."""

import re

import numpy as np
import pandas as pd

from tunefarm.core.records import TrialKind
from tunefarm.core.tuning import Outcome
from tunefarm.report.data.results import JobResults

_FEWEST_TO_RANK = 5


def own_trials(job: JobResults) -> pd.DataFrame:
    """Without those from before a `--retarget`, whose timings are another device's."""
    return job.trials[job.trials["current_device"]]


def heaviest_first(tasks: pd.DataFrame) -> pd.DataFrame:
    return tasks.sort_values("share", ascending=False, kind="stable")


def model_curve(trials: pd.DataFrame, tasks: pd.DataFrame) -> pd.DataFrame:
    """The trials, with `model_ms`: the sum of each task's fastest first timing so far, times its weight.

    A default schedule counts from the start, whenever it was timed, since an export would have used it. The sum
    covers the tasks that have a timing by now, and is missing until all of those have one.
    """
    trials = trials[trials["current_device"]]
    total_ms = np.zeros(len(trials)) if trials["latency_ms"].notna().any() else np.full(len(trials), np.nan)
    latency_ms = trials["latency_ms"].to_numpy()
    is_default = (trials["kind"] == TrialKind.DEFAULT).to_numpy(bool)
    rows_by_task = trials.groupby("workload").indices
    for workload, weight, best_ms in zip(tasks["workload"], tasks["weight"], tasks["best_ms"], strict=True):
        rows = np.asarray(rows_by_task.get(workload, ()), dtype=int)
        if np.isnan(latency_ms[rows]).all():
            total_ms += weight * np.nan_to_num(best_ms)
            continue
        own_ms = np.full(len(trials), np.nan)
        own_ms[rows] = latency_ms[rows]
        own_ms[0] = np.fmin.reduce(latency_ms[rows[is_default[rows]]], initial=own_ms[0])
        total_ms += weight * np.fmin.accumulate(own_ms)
    return trials.assign(model_ms=total_ms).dropna(subset="model_ms")


def corners(curve: pd.DataFrame) -> pd.DataFrame:
    """The rows that a step line needs: the first, each gain, and the last."""
    keep = np.array(curve["model_ms"].diff() != 0)
    keep[-1:] = True
    return curve[keep]


def task_curve(trials: pd.DataFrame) -> pd.DataFrame:
    """One task's trials, with `step`, the count of its search trials, and `best_ms` so far."""
    return trials.assign(
        step=(trials["kind"] == TrialKind.SEARCH).astype("int64").cumsum(),
        best_ms=np.fmin.accumulate(trials["latency_ms"].to_numpy()),
    )


def predictions(job: JobResults) -> pd.DataFrame:
    """Timed trials that had a prediction, with `predicted` and `measured` as multiples of their task's fastest.

    In milliseconds, a model that only knew big layers from small ones would look perfect.
    """
    trials = own_trials(job)
    fastest_ms = trials.groupby("workload")["latency_ms"].transform("min")
    trials = trials.assign(predicted=trials["predicted_ms"] / fastest_ms, measured=trials["latency_ms"] / fastest_ms)
    return trials[(trials["predicted"] > 0) & (trials["measured"] > 0)]


def rank_correlation(predicted: pd.DataFrame) -> float | None:
    """Spearman's, within each task, averaged over the tasks by their number of trials."""
    scores, counts = [], []
    for _, task in predicted.groupby("workload"):
        if len(task) >= _FEWEST_TO_RANK and task["predicted"].nunique() > 1 and task["measured"].nunique() > 1:
            scores.append(task["predicted"].rank().corr(task["measured"].rank()))
            counts.append(len(task))
    return float(np.average(scores, weights=counts)) if scores else None


def sample_spreads(job: JobResults) -> "pd.Series[float]":
    """For each trial that was timed more than once: its samples' range over their mean."""
    repeated = (samples for samples in own_trials(job)["samples_ms"] if len(samples) > 1 and min(samples) > 0)
    return pd.Series([(max(samples) - min(samples)) * len(samples) / sum(samples) for samples in repeated], dtype=float)


def failures(job: JobResults) -> pd.DataFrame:
    """A row an outcome, the commonest first, with its commonest error."""
    failed = job.trials[job.trials["outcome"] != Outcome.OK]
    rows = [
        (outcome, len(group), group["task"].nunique(), group["error"].fillna("").value_counts().index[0])
        for outcome, group in failed.groupby("outcome")
    ]
    return pd.DataFrame(rows, columns=["outcome", "trials", "tasks", "error"]).sort_values("trials", ascending=False)


def _natural(name: str) -> str:
    """Sorts nano-2 before nano-10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(8), name)


def board_summary(job: JobResults) -> pd.DataFrame:
    """A row for each board that the job measured on or heard of, by name."""
    trials, events = job.trials.groupby("board"), job.events.dropna(subset="board")
    faults = events[events["kind"].isin(["board_lost", "board_refused", "board_set_aside"])].groupby("board")
    names = sorted({*job.trials["board"].dropna(), *events["board"]}, key=_natural)
    counts = {"trials": trials.size(), "throttled": trials["throttled"].sum(), "faults": faults.size()}
    return pd.DataFrame(
        {
            **{name: column.reindex(names, fill_value=0) for name, column in counts.items()},
            "max_temp_c": trials["temp_c"].max().reindex(names),
            "drift": trials["drift"].median().reindex(names),
            "last_fault": faults["message"].last().reindex(names).fillna(""),
        }
    )
