"""The report's answers, as sentences."""

import math

from tunefarm.core.tuning import Outcome
from tunefarm.report.data import series, timeline, verdicts
from tunefarm.report.data.quantities import counted, duration, number
from tunefarm.report.data.results import JobResults

_NOISY = 0.1
_NOTABLE_BUILDERS = 2


def on_time(job: JobResults) -> list[str]:
    found = []
    if totals := timeline.wall_totals(job):
        parts = ", ".join(f"{duration(seconds)} {activity}" for activity, seconds in totals.items())
        found.append(f"Wall time: {parts}.")
    if searched := job.status.trials_done:
        labels = {"propose": "to propose", "build": "to build", "board": "on a board"}
        means_s = {label: job.trials[f"{phase}_s"].mean() for phase, label in labels.items()}
        if parts := ", ".join(f"{duration(mean_s)} {label}" for label, mean_s in means_s.items() if mean_s > 0):
            found.append(f"A trial took on average {parts}.")
        if (ratio := means_s["to build"] / (means_s["on a board"] or math.inf)) >= _NOTABLE_BUILDERS:
            found.append(f"So it takes about {ratio:.0f} builders to keep one board busy.")
        if tuning_s := totals.get(timeline.TUNING):
            found.append(f"While tuning, the job made {number(searched / tuning_s * 60)} trials a minute.")
    kernels = series.kernels(job)
    if len(kernels) == (job.tasks["weight"] > 0).sum() > 1:
        slowest = kernels.iloc[0]
        calls = f" ({slowest['weight']} calls)" if slowest["weight"] > 1 else ""
        whole = "the whole model's time" if series.is_profiled(job) else "the sum of kernels"
        found.insert(0, f"The slowest layer is {slowest['name']}{calls}, with {slowest['share']:.0%} of {whole}.")
    return found or ["The job has done no work yet."]


def on_trust(job: JobResults) -> list[str]:
    status, trials = job.status, series.own_trials(job)
    if job.trials.empty and status.latency_ms is None:
        return ["Nothing has been measured."]
    found = ["These timings come from a simulated board, and say nothing of a real one."] if status.simulated else []
    if status.model_ms and status.latency_ms:
        found.append(
            f"The whole model, checked and timed on the board, took {verdicts.whole_model(status)}: "
            f"{status.model_ms / status.latency_ms - 1:+.1%} against the sum of its kernels."
        )
        if abs(status.model_ms / status.latency_ms - 1) > _NOISY:
            found[-1] += (
                " Go by the whole model, unless the board was busy then: a kernel timed alone has the cache to itself, "
                "and its time goes back to the moment when its task's default was timed."
            )
        found.append(verdicts.speed_up_in_full(status))
    else:
        found.append("The whole model has not been timed on the board, so the latency is a sum of kernels.")
    if not (spreads := series.sample_spreads(job)).empty:
        found.append(
            f"A trial's repeated timings differed by {spreads.median():.1%} in the median, "
            f"and by at most {spreads.quantile(0.95):.1%} in 95% of trials."
        )
        if spreads.median() > _NOISY:
            found[-1] += " That is too noisy to rank close schedules: stop the board's other work, or raise --repeats."
    failed = int((job.trials["outcome"] != Outcome.OK).sum())
    found.append(f"Of {counted(len(job.trials), 'schedule')}, {len(job.trials) - failed:,} matched the reference.")
    if failed:
        found[-1] += f" The other {failed:,} failed, and cannot be exported."
    if earlier := len(job.trials) - len(trials):
        found.append(f"The latency figures leave out {counted(earlier, 'trial')} from an earlier device or revision.")
    return found


def on_boards(job: JobResults) -> list[str]:
    boards = series.board_summary(job)
    if boards.empty:
        return ["No board has joined."]
    faults, throttled = int(boards["faults"].sum()), int(boards["throttled"].sum())
    found = [f"{counted(len(boards), 'board')}, with {counted(faults, 'fault') if faults else 'no faults'}."]
    if boards["max_temp_c"].notna().any():
        found.append(f"The hottest, {boards['max_temp_c'].idxmax()}, reached {boards['max_temp_c'].max():.0f} °C.")
    if throttled:
        found.append(f"{counted(throttled, 'trial')} ran on a throttled board: check its fan and its power supply.")
    if tripped := int((job.trials["over_current_events"] > 0).sum()):
        found.append(f"In {counted(tripped, 'trial')} a board cut its clocks for over-current: try a lower power mode.")
    return found
