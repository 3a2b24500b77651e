"""Which of a job's other limits keep it from the trials that a resume adds."""

from dataclasses import dataclass

from tunefarm.core.records import JobStatus
from tunefarm.core.settings import JobSettings
from tunefarm.search.progress import EXHAUSTED, NO_GAIN
from tunefarm.store.results import NOTABLE_GAIN


@dataclass(frozen=True)
class Limit:
    """At most `room` more trials can be made, because of `settings`, which is text such as "early_stopping = 5"."""

    room: int
    settings: str
    flags: str
    """The options that lift it."""


def binding_limit(status: JobStatus, before: JobSettings, after: JobSettings, wanted: int) -> Limit | None:
    """None if nothing is yet known to stand in the way of `wanted` more trials under the settings `after`."""
    if after.time_limit and status.elapsed_s >= after.time_limit:
        return Limit(0, f"time_limit = {after.time_limit:g} s", "--time-limit none")
    if after.until_converged and status.expected_gain is not None and status.expected_gain < NOTABLE_GAIN:
        return Limit(0, "until_converged", "--no-until-converged")
    stops_as_early = bool(after.early_stopping and after.early_stopping <= (before.early_stopping or 0))
    room = 0
    reached = set()
    for task in status.tasks:
        if not task.weight or task.stopped == EXHAUSTED:
            continue
        if stops_as_early and (task.stopped or "").endswith(NO_GAIN):
            reached.add("early_stopping")
        elif after.trials_per_task:
            reached.add("trials_per_task")
            room += max(0, after.trials_per_task - task.trials)
        else:
            return None
    if not reached or room >= wanted:
        return None
    names = sorted(reached)
    settings = " and ".join(f"{name} = {getattr(after, name)}" for name in names)
    return Limit(room, settings, " ".join(f"--{name.replace('_', '-')} none" for name in names))
