"""Whether more tuning is worth it, in words. `status` shows this too, so it imports nothing heavy."""

from tunefarm.core.records import JobStatus, TaskStatus

MOVING_GAIN = 0.02
"""Smaller gains are about the size of the noise in a timing."""
_FEWEST_TRIALS_A_TASK = 8
_TASKS_NAMED = 3


def moving_tasks(status: JobStatus) -> list[TaskStatus]:
    """Those that the last quarter of the trials made faster, the one that saved the model most time first."""

    def saved_ms(task: TaskStatus) -> float:
        gain = task.recent_gain or 0
        return task.weight * (task.best_ms or 0) * gain / (1 - gain)

    return sorted((task for task in status.tasks if (task.recent_gain or 0) >= MOVING_GAIN), key=saved_ms, reverse=True)


def improvement(status: JobStatus) -> str:
    if status.recent_gain is None:
        return "There are too few results to tell whether more tuning would help."
    recent = status.trials_done // 4
    text = f"The last quarter of the trials ({recent:,}) gained {status.recent_gain:.1%}"
    if status.recent_gain >= MOVING_GAIN:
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
