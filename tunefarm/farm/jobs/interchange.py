"""A job's history as MetaSchedule's database, and such a database as suggestions for a job."""

import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tunefarm.core.errors import InputError
from tunefarm.core.records import Job, Standing
from tunefarm.core.tuning import Schedule, Task
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.local import EXPORT_TIMEOUT_S, LocalBuilders
from tunefarm.farm.jobs.export import checked_weights
from tunefarm.farm.tuning.selection import Selection
from tunefarm.models.download import Progress
from tunefarm.store.database import Database
from tunefarm.store.jobs import job_tasks


@dataclass(frozen=True)
class Imported:
    suggestions: list[tuple[str, Schedule]]
    skipped: int
    """Records that failed, or that are for other layers or from another tuner."""


def _records(selection: Selection, task: Task, top: int) -> list[tuple[Task, Schedule, float]]:
    distinct: dict[str, Standing] = {}
    for standing in itertools.islice(selection.usable(task), top):
        distinct.setdefault(standing.schedule.hash, standing)
    return [(task, standing.schedule, standing.latency_ms) for standing in distinct.values()]


def export_history(
    database: Database, job: Job, folder: Path, top: int, weights: str | None = None, progress: Progress | None = None
) -> int:
    """Writes each task's `top` best records into a new folder, and returns how many that made."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} already holds something. Choose a new or an empty folder.")
    weights, _ = checked_weights(job, weights, progress)
    with LocalBuilders(1, EXPORT_TIMEOUT_S) as builders:
        selection = Selection(database, job, builders.call_all)
        order = selection.order(weights)
        if not all(kernel.trial_id for kernel in selection.kernels.values()):
            raise InputError(f"Job {job.name} has tasks with no verified trial. Let it run, or resume it.")
        records = [record for task in selection.tasks for record in _records(selection, task, top)]
        try:
            folder.absolute().parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".tunefarm-history-", dir=folder.absolute().parent) as staging:
                (written := Path(staging, "new")).mkdir()
                builders.submit(calls.write_history, order, records, written).result()
                written.replace(folder)
        except OSError as error:
            raise InputError(f"{folder} cannot be written: {error.strerror}.") from error
    return len(records)


def read_history(database: Database, job: Job, folder: Path, top: int) -> Imported:
    """The `top` fastest records of each of the job's tasks. They count only once the job has measured them."""
    with LocalBuilders(1, EXPORT_TIMEOUT_S) as builders:
        records, skipped = builders.submit(calls.read_history, folder.absolute()).result()
    by_task: dict[str, list[Schedule]] = {task.workload: [] for task in job_tasks(database, job.id)}
    for workload, schedule, _ in sorted(records, key=lambda record: record[2]):
        if workload in by_task:
            by_task[workload].append(schedule)
        else:
            skipped += 1
    suggestions = [(workload, one) for workload, schedules in by_task.items() for one in schedules[:top]]
    if not suggestions:
        raise InputError(
            f"None of the {skipped} records in {folder} is for a task of job {job.name}. A record applies only to "
            "the function that it was made for, so it must come from `tunefarm history export` of a model with "
            "some of the same layers."
        )
    return Imported(suggestions, skipped)
