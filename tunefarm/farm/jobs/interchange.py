"""A job's history as MetaSchedule's database, and such a database as suggestions for a job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tunefarm.compiler.graph.counterparts import former_workloads
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.plan import read_plan
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.device import Device
from tunefarm.core.errors import InputError
from tunefarm.core.records import Job
from tunefarm.core.staging import copy_access, staging_in
from tunefarm.core.steps import unwatched
from tunefarm.core.tuning import Schedule, Task
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.local import EXPORT_TIMEOUT_S, LocalBuilders
from tunefarm.farm.jobs.export import model_to_export, weights_file
from tunefarm.farm.jobs.precision import recalibrated
from tunefarm.farm.jobs.shared_history import SharedHistory, SharedTrial, decode_history, shared_trial
from tunefarm.farm.plans import job_plan
from tunefarm.farm.tuning.kernels import job_model
from tunefarm.models import load_model
from tunefarm.models.download import Progress
from tunefarm.store import events, standings
from tunefarm.store.database import Database
from tunefarm.store.jobs import job_tasks


def _records(database: Database, job: Job, device: Device, task: Task, top: int) -> list[tuple[Task, Schedule, float]]:
    """A record holds today's loops, so a trial of an older revision is written as its nearest schedule."""
    with database.reading() as connection:
        leaders = standings.leaders(connection, job, task.workload, top)
    space = space_for(task, device)
    found: dict[str, tuple[Task, Schedule, float]] = {}
    for leader in leaders:
        if schedule := (leader.schedule if space.applies(leader.schedule) else space.adapt(leader.schedule)):
            found.setdefault(schedule.hash, (task, schedule, leader.latency_ms))
    if not found:
        raise InputError(f"Job {job.name} has tasks with no verified trial. Let it run, or resume it.")
    return list(found.values())


def check_empty(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} already holds something. Choose a new or an empty folder.")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A draft that becomes `folder`, which must be new or empty, if the block ends well."""
    target = Path(os.path.realpath(folder))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with staging_in(target.parent) as staging:
            draft = staging / "new"
            draft.mkdir()
            yield draft
            copy_access(target, draft)
            draft.replace(target)
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}.") from error


def export_history(
    database: Database, job: Job, folder: Path, top: int, weights: str | None = None, progress: Progress | None = None
) -> None:
    """Writes each task's `top` best records into a new folder."""
    check_empty(folder)
    source = job_model(database, job, weights_file(job, weights, progress))
    if source.weights and job.settings.precision == "int8":
        model, _ = model_to_export(job, source.weights, {})
        source = replace(source, recalibration=recalibrated(job, model, read_plan(source.plan).kept, unwatched))
    records = [one for task in job_tasks(database, job.id) for one in _records(database, job, source.device, task, top)]
    with LocalBuilders(1, EXPORT_TIMEOUT_S) as builders, new_folder(folder) as draft:
        builders.submit(calls.write_history, source, records, draft).result()


def suggestions_for(database: Database, job: Job, shared: SharedHistory) -> list[tuple[str, Schedule]]:
    """A history's schedules for the job's tasks. An older one names those with trained scalars differently."""
    tasks = job_tasks(database, job.id)
    if any(task.workload not in shared.trials for task in tasks):
        plan = read_plan(job_plan(database, job))
        network = Network(load_model(job.model, base=job.folder).onnx, plan.widened)
        workloads = {task.workload for task in tasks}
        pairs = former_workloads(network, job.settings.precision, plan.kept)
        shared = shared.renamed([(old, new) for old, new in pairs if new in workloads])
    suggestions = shared.suggestions(tasks)
    if note := shared.gap_note(tasks):
        events.log_event(database, job.id, "note", note)
    return suggestions


def read_history(path: Path) -> SharedHistory:
    """A shared file, or the folder of a MetaSchedule database."""
    if not path.is_dir():
        try:
            return decode_history(path.read_bytes(), str(path))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    with LocalBuilders(1, EXPORT_TIMEOUT_S) as builders:
        records, _ = builders.submit(calls.read_history, path.absolute()).result()
    trials: dict[str, list[SharedTrial]] = {}
    for workload, schedule, seconds in sorted(records, key=lambda record: record[2]):
        trials.setdefault(workload, []).append(shared_trial(schedule, seconds * 1000))
    return SharedHistory(trials=trials)
