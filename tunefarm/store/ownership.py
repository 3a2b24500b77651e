"""Which process drives a job."""

from contextlib import AbstractContextManager
from pathlib import Path

from tunefarm.core.errors import JobConflict
from tunefarm.core.locks import holding, is_held
from tunefarm.core.records import Job

OWNER_LOCK = "owner.lock"
_HANDOVER_S = 3.0
"""Time for an owner that has just been told to pause."""


def is_owned(folder: Path) -> bool:
    return is_held(folder / OWNER_LOCK)


def owning(job: Job) -> AbstractContextManager[None]:
    taken = JobConflict(f"Job {job.name} is being run by another process. Watch it with `tunefarm status`.")
    job.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return holding([job.folder / OWNER_LOCK], lambda waited_s: taken if waited_s > _HANDOVER_S else None)
