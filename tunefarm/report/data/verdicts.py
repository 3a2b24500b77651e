"""What tuning gained, and whether more is worth it, in words. `status` shows these too, so it imports nothing heavy."""

from tunefarm.core.model_timing import ModelTiming
from tunefarm.core.records import JobStatus, TaskStatus
from tunefarm.report.data.quantities import MISSING, number
from tunefarm.store.results import NOTABLE_GAIN

_FEWEST_TRIALS_A_TASK = 8
_TASKS_NAMED = 3


def speed_up(timed: JobStatus | ModelTiming) -> str:
    """Short enough for a table. It gives a ratio only where the interval rules out 1."""
    if timed.speedup is None or timed.speedup_range is None:
        return MISSING
    low, high = timed.speedup_range
    return "none measured" if low <= 1 <= high else f"{timed.speedup:.2f}×"


def speed_up_in_full(timed: JobStatus | ModelTiming) -> str:
    if timed.speedup is None or timed.speedup_range is None:
        return "The whole model has not been timed against its default schedules, so no speed-up is known."
    low, high = timed.speedup_range
    if low == high == 1:
        return "No gain was measured: its kernels are the default ones, which is 1.00×."
    ratio = f"{timed.speedup:.2f}× (95% interval {low:.2f} to {high:.2f})"
    against = f"against {number(timed.default_model_ms, ' ms')} with default schedules"
    if low <= 1 <= high:
        return f"No gain was measured: {ratio} {against} is within the noise."
    return f"Tuning {'gained' if low > 1 else 'made it slower:'} {ratio}, {against}."


def whole_model(timed: JobStatus | ModelTiming) -> str:
    spread = timed.model_range_ms and " (samples from {} to {})".format(*map(number, timed.model_range_ms))
    return f"{number(timed.model_ms, ' ms')}{spread or ''}"


def moving_tasks(status: JobStatus) -> list[TaskStatus]:
    """Those that the last quarter of the trials made faster, the one that saved the model most time first."""

    def saved_ms(task: TaskStatus) -> float:
        gain = task.recent_gain or 0
        return task.weight * (task.best_ms or 0) * gain / (1 - gain)

    moving = [task for task in status.tasks if task.weight and (task.recent_gain or 0) >= NOTABLE_GAIN]
    return sorted(moving, key=saved_ms, reverse=True)


def improvement(status: JobStatus) -> str:
    if status.recent_gain is None:
        return "There are too few results to tell whether more tuning would help."
    recent = status.trials_done // 4
    text = f"The last quarter of the trials ({recent:,}) took {status.recent_gain:.1%} off the sum of kernels"
    if status.recent_gain >= NOTABLE_GAIN:
        text += ", so more are likely to help."
    elif status.trials_done < _FEWEST_TRIALS_A_TASK * len(status.tasks):
        text += ", but with so few trials a task, more may well help."
    else:
        text += ", so more are unlikely to help much."
    moving = [f"{task.name} ({task.recent_gain:.0%})" for task in moving_tasks(status)]
    if not moving:
        return f"{text} No task is still moving."
    others = f" and {len(moving) - _TASKS_NAMED} more" if len(moving) > _TASKS_NAMED else ""
    return f"{text} Still moving: {', '.join(moving[:_TASKS_NAMED])}{others}."
