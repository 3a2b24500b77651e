"""Driving one job from wherever it stands to its end."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial

from tunefarm.boards.session.connect import Place, connect
from tunefarm.boards.session.private_farm import private_farm
from tunefarm.core.address import DEFAULT_TRACKER, Address
from tunefarm.core.errors import StoreUnavailable, TunefarmError
from tunefarm.core.records import Job, JobState, TrialKind
from tunefarm.core.runner import Runner
from tunefarm.core.settings import JobSettings
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.cores import HostCores, default_builders
from tunefarm.farm.builders.local import EXPORT_TIMEOUT_S, Builders, LocalBuilders
from tunefarm.farm.fleet.admission import Admission
from tunefarm.farm.fleet.board_work import Followup
from tunefarm.farm.fleet.leasing import Fleet
from tunefarm.farm.fleet.members import Members
from tunefarm.farm.tuning.finalists import Finalists
from tunefarm.farm.tuning.monitor import Interrupted, Monitor
from tunefarm.farm.tuning.pipeline import Pipeline
from tunefarm.farm.tuning.restore import Restored, restore
from tunefarm.farm.tuning.trial import Trials
from tunefarm.farm.tuning.whole_model import run_whole_model
from tunefarm.search.proposals import Proposal, Tactics
from tunefarm.store import events, history, jobs
from tunefarm.store.database import Database
from tunefarm.store.ownership import owning

_RESERVE_BYTES = 1 << 20
_PAUSE_PATIENCE_S = 60
_FINISHING = "The search is over. Timing the finalists again, which may raise the latency, and then the whole model."


@dataclass(frozen=True)
class Parts:
    """What tests and benchmarks replace: hardware that is not there, and tactics to compare."""

    connector: Callable[..., Runner] = connect
    builders: Callable[[], Builders] | None = None
    tactics: Tactics | None = None


def drive(
    database: Database,
    job: Job,
    *,
    stop: threading.Event,
    on_progress: Callable[[], None] = lambda: None,
    parts: Parts | None = None,
) -> JobState:
    """Returns the state that it leaves the job in: queued if `stop` ended it."""
    with owning(job), _pausing_if_unstorable(database, job, stop):
        if jobs.set_state(database, job.id, JobState.RUNNING):
            try:
                _tune(database, jobs.find_job(database, job.id), stop, on_progress, parts or Parts())
            except Interrupted:
                jobs.set_state(database, job.id, JobState.QUEUED, "Its process was stopped.")
            except StoreUnavailable:
                raise
            except TunefarmError as error:
                jobs.set_state(database, job.id, JobState.FAILED, str(error))
            else:
                jobs.set_state(database, job.id, JobState.DONE)
        return jobs.job_state(database, job.id)


@contextmanager
def _pausing_if_unstorable(database: Database, job: Job, stop: threading.Event) -> Iterator[None]:
    # Giving this file up leaves a full disk with room to record why the job stopped.
    reserve = job.folder / "reserve"
    with suppress(OSError):
        reserve.write_bytes(bytes(_RESERVE_BYTES))
    try:
        try:
            yield
        except OSError as error:
            raise StoreUnavailable(
                f"{error.filename or 'A file'} failed: {error.strerror}. Mend that, then resume."
            ) from error
        finally:
            reserve.unlink(missing_ok=True)
    except StoreUnavailable as error:
        deadline = time.monotonic() + _PAUSE_PATIENCE_S
        while time.monotonic() < deadline:
            with suppress(StoreUnavailable):
                jobs.set_state(database, job.id, JobState.PAUSED, str(error))
                break
            if stop.wait(1):
                break
        raise


def _place(settings: JobSettings) -> AbstractContextManager[Place]:
    if settings.server_address:
        return nullcontext(Place(server=Address.parse(settings.server_address)))
    if settings.key:
        return nullcontext(
            Place(settings.key, Address.parse(settings.tracker) if settings.tracker else DEFAULT_TRACKER)
        )
    return private_farm()


def _builders(database: Database, job: Job, workers: int, cores: HostCores) -> Builders:
    settings = job.settings
    if isinstance(settings.builders, str):
        from tunefarm.farm.builders.dask import DaskBuilders

        return DaskBuilders(
            settings.builders, settings.build_timeout, partial(events.log_event, database, job.id, "note")
        )
    return LocalBuilders(workers, settings.build_timeout, cores.building)


def _tune(database: Database, job: Job, stop: threading.Event, on_progress: Callable[[], None], parts: Parts) -> None:
    settings, ending = job.settings, threading.Event()
    inbox: queue.SimpleQueue[Followup] = queue.SimpleQueue()
    workers = settings.builders if isinstance(settings.builders, int) else default_builders()
    cores = HostCores(database.folder, max(workers, default_builders()), ending)
    with ExitStack() as running:
        builders = parts.builders() if parts.builders else _builders(database, job, workers, cores)
        members = Members(database, job, Admission(builders), cores)
        fleet = Fleet(partial(_place, settings), members, inbox, ending, parts.connector)
        watch = Monitor(database, job, fleet, builders, stop, on_progress)
        running.callback(watch.save)
        running.callback(fleet.close)
        running.callback(builders.shutdown, wait=False, cancel_futures=True)
        running.callback(ending.set)
        pipeline = Pipeline(builders, fleet, inbox, watch.tick)

        tasks = jobs.job_tasks(database, job.id)
        outputs = pipeline.call_all([partial(calls.expected_outputs, task) for task in tasks])
        pipeline.wait_until(lambda: members.job.device is not None)
        job = members.job
        restored = restore(database, job, parts.tactics)
        watch.rank_correlation = restored.search.rank_correlation
        expected = {task.workload: output for task, output in zip(tasks, outputs, strict=True)}
        _search(Trials(database, job, pipeline, restored, expected), restored, watch)

        builders.shutdown(cancel_futures=True)
        local = parts.builders() if parts.builders else LocalBuilders(1, EXPORT_TIMEOUT_S, cores.building)
        running.callback(local.shutdown, wait=False, cancel_futures=True)
        run_whole_model(database, job, pipeline, local)


def _search(trials: Trials, restored: Restored, watch: Monitor) -> None:
    """Defaults and results from elsewhere, then the budget, then each task's playoff."""
    search, pipeline = restored.search, trials.pipeline
    for progress in search.tasks.values():
        if progress.task.workload not in restored.baselines_ms:
            default = progress.space.default()
            trials.start(Proposal(progress.task, default, progress.space.features(default)), TrialKind.DEFAULT)
    pipeline.drain()
    for workload, schedule in history.suggested(trials.database, trials.job.id):
        progress = search.tasks[workload]
        if (adapted := progress.space.adapt(schedule)) and adapted.hash not in progress.seen:
            progress.seen.add(adapted.hash)
            trials.start(Proposal(progress.task, adapted, progress.space.features(adapted)), TrialKind.RECHECK)
    pipeline.drain()

    stopped: set[str] = set()

    def feed(room: int) -> int:
        started = trials.propose(room, watch.time_share()) if watch.time_share() < 1 else 0
        for workload, progress in search.tasks.items():
            if workload not in stopped and (reason := progress.stop_reason(search.limits)):
                stopped.add(workload)
                jobs.stop_task(trials.database, trials.job.id, progress.task, reason)
        return started

    pipeline.drain(feed)
    events.log_event(trials.database, trials.job.id, "note", _FINISHING)
    for progress in search.tasks.values():
        Finalists(trials, progress).start()
    pipeline.drain()
