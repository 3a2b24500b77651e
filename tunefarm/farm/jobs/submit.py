"""Making a job. Everything is checked first, so that bad input leaves nothing behind."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tunefarm.boards.catalog.profiles import profile
from tunefarm.compiler.cuda.toolchains import routes_for
from tunefarm.compiler.graph.counterparts import former_workloads
from tunefarm.compiler.graph.merges import with_merges
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.partition import partition
from tunefarm.compiler.rounding.choices import quantisation_note
from tunefarm.compiler.variants.registry import revisions
from tunefarm.core.device import Device
from tunefarm.core.errors import InputError
from tunefarm.core.model import ModelSpec
from tunefarm.core.records import ACTIVE_STATES, Job, JobState
from tunefarm.core.settings import JobSettings
from tunefarm.core.tuning import Task
from tunefarm.farm.builders.planning import check_generic_tasks
from tunefarm.farm.builders.samples import keep_samples
from tunefarm.farm.builders.selftests import SelfTestSource
from tunefarm.farm.jobs.precision import choose_kept
from tunefarm.farm.jobs.shared_history import SharedHistory
from tunefarm.farm.tuning.choice import unmerged_tasks
from tunefarm.farm.tuning.weights import check_bound
from tunefarm.models import keep_model, load_model
from tunefarm.models.download import Progress
from tunefarm.models.ends import check_head
from tunefarm.models.loading import with_local_weights
from tunefarm.store import history, jobs
from tunefarm.store.database import Database
from tunefarm.store.events import log_event
from tunefarm.store.job_folders import new_job_folder
from tunefarm.store.measurements import keep_measurement
from tunefarm.store.model_files import share_model
from tunefarm.store.ownership import is_owned
from tunefarm.store.receipts import Receipt, note_request

_LONGEST_NAME = 100


def checked_name(database: Database, name: str | None, model_name: str) -> str:
    taken = {job.name for job in jobs.list_jobs(database)}
    if name is None:
        stem = "".join(filter(str.isprintable, model_name)).replace("/", "-").strip()[:80]
        stem = f"model-{stem}" if stem.isdecimal() or not stem else stem
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(one for one in names if one not in taken)
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable() and name == name.strip()):
        raise InputError(f"{name!r} cannot be a job's name: use 1 to {_LONGEST_NAME} printable characters.")
    if name.isdecimal() or "/" in name or name in (".", ".."):
        raise InputError(f"{name!r} cannot be a job's name: it would read as a job's id or as a path. Choose another.")
    if name in taken:
        raise jobs.name_taken(name)
    return name


def _unfinished_twin(database: Database, settings: JobSettings, tasks: Sequence[Task]) -> str | None:
    """A note for one who types a submit again after stopping it."""
    for job in reversed(jobs.list_jobs(database, (*ACTIVE_STATES, JobState.PAUSED, JobState.FAILED))):
        same_place = (job.settings.key, job.settings.server_address) == (settings.key, settings.server_address)
        if same_place and not is_owned(job.folder) and unmerged_tasks(database, job) == list(tasks):
            return (
                f"Job {job.name} is for the same layers and boards, and is {job.state}. This is a second job. "
                f"To go on with the first instead, stop this one and run `tunefarm resume {job.id}`."
            )
    return None


def profile_device(board: str, arch: str | None = None) -> Device:
    """A target that is known only by its profile, with the best route that this host offers it."""
    stated = profile(board)
    if arch and not stated.gpu:
        raise InputError(f"--board {board} has no GPU for --arch {arch}. Leave --arch out.")
    gpu = stated.gpu and replace(stated.gpu, arch=arch or stated.gpu.arch)
    return replace(stated, gpu=gpu and replace(gpu, route=routes_for(gpu)[0]))


def offline_device(settings: JobSettings) -> Device | None:
    """The target of a job that needs no board. Also refuses a stated target that no board could meet."""
    if not settings.board:
        return None
    if settings.trials == 0:
        return profile_device(settings.board, settings.arch)
    profile(settings.board)  # Refuses a name that no profile has.
    if not (settings.key or settings.server_address):
        raise InputError(
            f"Tuning for --board {settings.board} needs such a board: name it with --key or --server-address. "
            "With --trials 0, its default schedules are cross-compiled with no board."
        )
    return None


def create_job(
    database: Database,
    spec: ModelSpec,
    settings: JobSettings,
    name: str | None,
    progress: Progress | None = None,
    foreground: bool = False,
    samples: str | None = None,
    shared: SharedHistory | None = None,
    receipt: Receipt | None = None,
) -> Job:
    """With `foreground`, a daemon leaves the job alone for long enough that the caller can drive it."""
    device = offline_device(settings)
    spec = with_local_weights(spec, progress=progress)
    model = load_model(spec)
    # A shared head that does not fit is only left out, since its trials are still of use.
    if not shared:
        check_head(model, spec)
    name = checked_name(database, name, model.name)
    network = Network(model.onnx)
    choice = choose_kept(model, network, settings.precision, samples, shared.kept if shared else ())
    layers, plan = partition(network, settings.precision, choice.kept)
    if shared:
        shared = shared.renamed(former_workloads(network, settings.precision, choice.kept))
    tasks, plan = with_merges(layers, plan, lambda task: task.workload in shared.trials) if shared else (layers, plan)
    check_bound(tasks, device, settings.max_weights)
    suggested = shared.suggestions(tasks) if shared else ()
    check_generic_tasks(tasks)
    called = {task.workload for task in tasks}
    spare = [replace(task, calls=0) for task in layers if task.workload not in called]
    notes = [_unfinished_twin(database, settings, layers), shared.gap_note(tasks) if shared else None]
    notes += [*model.notes, *choice.notes, quantisation_note(network), settings.precision_advice(device)]
    state = JobState.DONE if device else JobState.QUEUED
    with new_job_folder(database, name, spec.source) as folder:
        kept = keep_model(spec, folder)
        share_model(database, folder, kept)
        keep_samples(folder, choice.samples)
        SelfTestSource(model, network, settings.precision, choice.kept).keep(folder)
        place = str(folder.relative_to(database.folder))
        with database.writing():
            job = jobs.add_job(database, name, place, kept, settings, [*tasks, *spare], state, device, revisions())
            jobs.set_plan(database, job.id, plan.to_json())
            history.suggest(database, job.id, suggested)
            if shared and (winners := shared.winners(tasks)):
                keep_measurement(database, job.id, "shared_winners", winners)
            for note in filter(None, notes):
                log_event(database, job.id, "note", note)
            note_request(database, receipt, job.id)
            if foreground:
                jobs.heartbeat(database, job.id, job.elapsed_s, None)
            return jobs.find_job(database, job.id)
