"""The winners of a shared history, on the kind of board that chose them. They are checked, and not contested again."""

from collections.abc import Mapping

from tunefarm.compiler.variants.space import space_for
from tunefarm.core.records import Standing
from tunefarm.core.tuning import Schedule, Task
from tunefarm.farm.tuning.trial import Trials
from tunefarm.farm.tuning.weights import schedule_bytes
from tunefarm.store.events import note_once
from tunefarm.store.history import own_standing
from tunefarm.store.measurements import kept_measurement

_INSTEAD = "So the shared trials are compared with the default schedules, which takes longer."


def _objection(trials: Trials, device_key: str, winners: Mapping[Task, Schedule]) -> str | None:
    device = trials.device
    if device_key != device.key:
        return "The history is from another device or power mode."
    if not all(space_for(task, device).applies(schedule) for task, schedule in winners.items()):
        return "The history is from a release with other kernels."
    if trials.bound.spare_bytes(schedule_bytes(task, schedule, device) for task, schedule in winners.items()) < 0:
        return "The shared winners' weights exceed this job's bound."
    return None


def _verify(trials: Trials, winners: Mapping[Task, Schedule]) -> dict[Task, Standing]:
    """By a trial of the job's own, since another job's may not have had every check, nor kept its code."""
    database, job = trials.database, trials.job
    unverified = {task: one for task, one in winners.items() if not own_standing(database, job, task.workload, one)}
    trials.measure_given(unverified.items())
    return {task: found for task, one in winners.items() if (found := own_standing(database, job, task.workload, one))}


def check_shared_winners(trials: Trials) -> dict[Task, Standing]:
    """Each task's, verified on this board. Empty if the job has none, or has to choose for itself after all."""
    database, job = trials.database, trials.job
    shared = kept_measurement(database, job.id, "shared_winners")
    if not shared or job.trials_budget:
        return {}
    tasks = {task.workload: task for task in trials.caps}
    winners = {tasks[workload]: Schedule(**one) for workload, one in shared["schedules"].items()}
    if not (objection := _objection(trials, shared["device"], winners)):
        verified = _verify(trials, winners)
        if len(verified) == len(winners):
            return verified
        objection = (
            f"The shared winner failed here for {', '.join(one.name for one in winners if one not in verified)}."
        )
    note_once(database, job.id, f"{objection} {_INSTEAD}")
    return {}
