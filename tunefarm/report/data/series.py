"""What the figures and pages show of a job's timings. Nothing here draws."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tunefarm.core.records import TrialKind
from tunefarm.core.tuning import Outcome
from tunefarm.report.data.results import JobResults


def own_trials(job: JobResults) -> pd.DataFrame:
    """Without those from before a `--retarget`, or of an older revision, whose timings are of other code."""
    return job.trials[job.trials["current_device"]]


def heaviest_first(tasks: pd.DataFrame) -> pd.DataFrame:
    return tasks.sort_values("share", ascending=False, kind="stable")


def is_profiled(job: JobResults) -> bool:
    """Whether its kernels were timed inside the model."""
    return bool(job.tasks["in_model_ms"].notna().any())


def kernels(job: JobResults) -> pd.DataFrame:
    """The timed tasks that the model runs, the slowest first. Every ranking of layers on a page comes from here.

    `run_ms` is the time of all a task's calls in one run, and `run_gflops` its speed in that time.
    """
    tasks = heaviest_first(job.tasks[job.tasks["weight"] > 0].dropna(subset="share"))
    run_ms = tasks["in_model_ms"].fillna(tasks["weight"] * tasks["best_ms"])
    return tasks.assign(run_ms=run_ms, run_gflops=tasks["weight"] * tasks["flops"] / run_ms / 1e6)


def _best_so_far(latencies_ms: NDArray[np.float64], default_ms: float, best_ms: float) -> NDArray[np.float64]:
    """It starts at the default and never passes the best, as `status` has both: a first timing may have been lucky."""
    return np.fmin.accumulate(np.fmin(np.maximum(latencies_ms, np.nan_to_num(best_ms)), default_ms))


def _candidates_ms(trials: pd.DataFrame) -> NDArray[np.float64]:
    return trials["latency_ms"].mask(trials["kind"] == TrialKind.DEFAULT).to_numpy(float)


def model_curve(trials: pd.DataFrame, tasks: pd.DataFrame) -> pd.DataFrame:
    """The trials, with `model_ms`: the sum of each task's best kernel so far, as often as the model runs it.

    A default schedule counts from the start, whenever it was timed, since an export would have used it. The sum
    covers the tasks that have a timing by now, and is missing until all of those have one.
    """
    trials = trials[trials["current_device"]]
    total_ms = np.zeros(len(trials)) if trials["latency_ms"].notna().any() else np.full(len(trials), np.nan)
    latency_ms, rows_by_task = _candidates_ms(trials), trials.groupby("workload").indices
    for task in tasks.to_dict("records"):
        rows = np.asarray(rows_by_task.get(task["workload"], ()), dtype=int)
        own_ms = np.full(len(trials), np.nan)
        own_ms[rows] = latency_ms[rows]
        so_far_ms = _best_so_far(own_ms, task["baseline_ms"], task["best_ms"])
        total_ms += task["weight"] * (np.nan_to_num(task["best_ms"]) if np.isnan(so_far_ms).all() else so_far_ms)
    return trials.assign(model_ms=total_ms).dropna(subset="model_ms")


def corners(curve: pd.DataFrame) -> pd.DataFrame:
    """The rows that a step line needs: the first, each gain, and the last."""
    keep = np.array(curve["model_ms"].diff() != 0)
    keep[-1:] = True
    return curve[keep]


def task_curve(job: JobResults, task: Mapping[Any, Any]) -> pd.DataFrame:
    """One task's trials, with `number`, the count of its search trials, and `best_ms`, the fastest so far.

    The default's row has the time that `status` gives it, so that every figure means the same by "default".
    """
    trials = own_trials(job)
    trials = trials[trials["workload"] == str(task["workload"])]
    timed_default = (trials["kind"] == TrialKind.DEFAULT) & trials["latency_ms"].notna()
    latency_ms = trials["latency_ms"].mask(timed_default, task["baseline_ms"])
    return trials.assign(
        number=(trials["kind"] == TrialKind.SEARCH).astype("int64").cumsum(),
        latency_ms=latency_ms,
        best_ms=np.fmin.accumulate(np.fmin(latency_ms.to_numpy(float), task["baseline_ms"])),
    )


def predictions(job: JobResults) -> pd.DataFrame:
    """Timed trials that had a prediction, with `predicted` and `measured` as multiples of their task's fastest.

    In milliseconds, a model that only knew big layers from small ones would look perfect.
    """
    trials = own_trials(job)
    fastest_ms = trials.groupby("workload")["latency_ms"].transform("min")
    trials = trials.assign(predicted=trials["predicted_ms"] / fastest_ms, measured=trials["latency_ms"] / fastest_ms)
    return trials[(trials["predicted"] > 0) & (trials["measured"] > 0)]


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
            "last_fault": faults["message"].last().reindex(names).fillna(""),
        }
    )
