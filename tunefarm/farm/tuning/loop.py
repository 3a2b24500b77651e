"""A job's work in order: defaults, merges, results from elsewhere, the budget, the finalists, and the whole model."""

import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

from tunefarm.boards.session.connect import THIS_MACHINE, Place, connect
from tunefarm.core.address import DEFAULT_TRACKER, Address
from tunefarm.core.config import trusts_stock_servers
from tunefarm.core.errors import Untrusted
from tunefarm.core.records import Job, TrialKind
from tunefarm.core.runner import Checks, Runner
from tunefarm.core.settings import JobSettings
from tunefarm.core.tuning import Task
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.cores import HostCores, default_builders
from tunefarm.farm.builders.local import EXPORT_TIMEOUT_S, Builders, LocalBuilders
from tunefarm.farm.fleet.admission import Admission
from tunefarm.farm.fleet.board_work import Followup
from tunefarm.farm.fleet.leasing import Fleet
from tunefarm.farm.fleet.members import Members
from tunefarm.farm.tuning import merging, timing
from tunefarm.farm.tuning.finalists import Finalists
from tunefarm.farm.tuning.monitor import Monitor
from tunefarm.farm.tuning.pipeline import Pipeline
from tunefarm.farm.tuning.restore import Restored, adopt_revisions, restore
from tunefarm.farm.tuning.shared_winners import check_shared_winners
from tunefarm.farm.tuning.trial import Trials
from tunefarm.farm.tuning.weight_shares import WeightShares
from tunefarm.farm.tuning.whole_model import time_whole_model
from tunefarm.search.proposals import Proposal, Tactics
from tunefarm.search.search import Search
from tunefarm.store import devices, events, history, jobs
from tunefarm.store.database import Database
from tunefarm.store.measurements import keep_measurement
from tunefarm.store.results import NOTABLE_GAIN
from tunefarm.store.status import job_status
from tunefarm.store.trials import allow_retry

_LOOKS_A_DOUBLING = 20
_FINISHING = "The search is over. Timing the finalists again, which may raise the sum, and then the whole model."
_SEEDED = (
    "The job's boards are stock TVM servers, so the whole model is timed and checked there with seeded weights. "
    "For a check with your own, use the agent or --trust-stock-servers."
)


@dataclass(frozen=True)
class Parts:
    """What tests and benchmarks replace: hardware that is not there, and tactics to compare."""

    connector: Callable[..., Runner] = connect
    builders: Callable[[], Builders] | None = None
    tactics: Tactics | None = None


def _place(settings: JobSettings) -> Place:
    if not (settings.key or settings.server_address):
        return THIS_MACHINE
    return Place(
        settings.key,
        Address.parse(settings.tracker) if settings.tracker else DEFAULT_TRACKER,
        Address.parse(settings.server_address) if settings.server_address else None,
        trusts_stock_servers(settings.trust_stock_servers),
        seeded_only=True,
    )


def _on_whole_model(database: Database, job: Job, fleet: Fleet, phase: Callable[[bool], None]) -> None:
    """Runs a phase that sends bundles. It is told to seed their weights if no board may have the user's."""
    if not fleet.has_only_untrusted:
        with suppress(Untrusted):
            phase(False)
            return
    events.note_once(database, job.id, _SEEDED)
    phase(True)


def _builders(database: Database, job: Job, workers: int, cores: HostCores) -> Builders:
    settings = job.settings
    if isinstance(settings.builders, str):
        from tunefarm.farm.builders.dask import DaskBuilders

        return DaskBuilders(
            settings.builders, settings.build_timeout, partial(events.log_event, database, job.id, "note")
        )
    return LocalBuilders(workers, settings.build_timeout, cores.building)


class _Preparer:
    """Gives the trials and the search of a job's tasks as they now stand. A task's checks are worked out once."""

    def __init__(self, database: Database, pipeline: Pipeline, tactics: Tactics | None) -> None:
        self.database, self.pipeline, self._tactics = database, pipeline, tactics
        self._checks: dict[str, Checks] = {}

    def work_out_checks(self, tasks: Iterable[Task]) -> None:
        new = [task for task in tasks if task.workload not in self._checks]
        checks = self.pipeline.call_all([partial(calls.checks_of, task) for task in new])
        self._checks |= {task.workload: pair for task, pair in zip(new, checks, strict=True)}

    def prepare(self, job: Job, tasks: Sequence[Task] = ()) -> tuple[Trials, Restored]:
        job = replace(job, trials_budget=jobs.find_job(self.database, job.id).trials_budget)
        restored = restore(self.database, job, self._tactics, tasks)
        self.work_out_checks(progress.task for progress in restored.search.tasks.values())
        return Trials(self.database, job, self.pipeline, restored, self._checks), restored


def tune(database: Database, job: Job, stop: threading.Event, on_progress: Callable[[], None], parts: Parts) -> None:
    job = adopt_revisions(database, job)
    settings, ending = job.settings, threading.Event()
    inbox: queue.SimpleQueue[Followup] = queue.SimpleQueue()
    workers = settings.builders if isinstance(settings.builders, int) else default_builders()
    cores = HostCores(database.folder, max(workers, default_builders()), ending)
    with ExitStack() as running:
        builders = parts.builders() if parts.builders else _builders(database, job, workers, cores)
        admission = Admission(builders, settings.precision)
        members = Members(database, job, admission, cores)
        fleet = Fleet(_place(settings), members, inbox, ending, parts.connector)
        monitor = Monitor(database, job, fleet, builders, stop, on_progress)
        running.callback(monitor.save)
        running.callback(fleet.close)
        running.callback(builders.shutdown, wait=False, cancel_futures=True)
        running.callback(ending.set)
        pipeline = Pipeline(builders, fleet, inbox, monitor.tick)

        def local_builders() -> Builders:
            return parts.builders() if parts.builders else LocalBuilders(1, EXPORT_TIMEOUT_S, cores.building)

        preparer = _Preparer(database, pipeline, parts.tactics)
        preparer.work_out_checks(jobs.job_tasks(database, job.id))
        # Preparing the search takes a core. On a board that is this machine, that would inflate the norm for good.
        pipeline.wait_until(lambda: bool(members.job.device and devices.norm_ms(database, members.job.device)))
        if advice := settings.precision_advice(members.job.device):
            events.note_once(database, job.id, advice)
        merging.follow_device(database, members.job)
        trials, restored = preparer.prepare(members.job)
        monitor.rank_correlation = restored.search.rank_correlation
        if not (shared := check_shared_winners(trials, restored)):
            _measure_defaults(trials, restored)
            if layers := merging.unmeasured_layers(database, trials.job):
                _measure_defaults(*preparer.prepare(trials.job, layers))
            if not monitor.out_of_time() and (offers := merging.untried_merges(database, trials.job)):
                _choose_merges(trials.job, offers, preparer, fleet, local_builders)
                trials, restored = preparer.prepare(members.job)
                monitor.rank_correlation = restored.search.rank_correlation
            _choose_kernels(trials, restored, monitor)

        local = local_builders()
        running.callback(local.shutdown, wait=False, cancel_futures=True)
        # A board may yet join, or come back.
        admission.builders = local
        builders.shutdown(cancel_futures=True)
        last_phase = partial(time_whole_model, database, trials.job, pipeline, local, restored.search.spent, shared)
        _on_whole_model(database, job, fleet, last_phase)


def _choose_merges(
    job: Job, offers: merging.Offers, preparer: _Preparer, fleet: Fleet, builders: Callable[[], Builders]
) -> None:
    jobs.add_spare_tasks(preparer.database, job.id, list(offers))
    _measure_defaults(*preparer.prepare(job, list(offers)))
    local = builders()
    try:
        decide = partial(merging.decide_merges, preparer.database, job, offers, preparer.pipeline, local)
        _on_whole_model(preparer.database, job, fleet, decide)
    finally:
        local.shutdown(wait=False, cancel_futures=True)


def _choose_kernels(trials: Trials, restored: Restored, monitor: Monitor) -> None:
    _measure_suggestions(trials, restored.search)
    _forecast_last_phase(trials, restored.search, None)
    shares = WeightShares(trials, restored.search)
    _spend_budget(trials, restored.search, monitor, shares)
    _forecast_last_phase(trials, restored.search, monitor.elapsed_s)
    _time_finalists(trials, restored.search, shares)


def _measure_defaults(trials: Trials, restored: Restored) -> None:
    """One that any job has verified is known. One that failed gets a new try whenever the job runs."""
    for workload, progress in restored.search.tasks.items():
        if workload not in restored.defaults_ms:
            default = restored.defaults[workload]
            allow_retry(trials.database, trials.job.id, workload, default)
            progress.seen.add(default.hash)
            trials.start(Proposal(progress.task, default, progress.space.features(default)), TrialKind.DEFAULT)
    trials.pipeline.drain()


def _measure_suggestions(trials: Trials, search: Search) -> None:
    for workload, suggested in history.suggested(trials.database, trials.job.id):
        if not (progress := search.tasks.get(workload)):
            continue
        space = progress.space
        for schedule in (suggested if space.applies(suggested) else None, space.adapt(suggested)):
            if schedule and schedule.hash not in progress.seen:
                progress.seen.add(schedule.hash)
                trials.start(Proposal(progress.task, schedule, space.features(schedule)), TrialKind.RECHECK)
    trials.pipeline.drain()


def _forecast_last_phase(trials: Trials, search: Search, began_s: float | None) -> None:
    tasks_ms = [progress.best_ms for progress in search.tasks.values() if progress.leaders]
    takes_s = timing.last_phase_s(trials.job.settings, tasks_ms, search.spent if began_s else search.limits.trials)
    keep_measurement(trials.database, trials.job.id, "last_phase", {"takes_s": takes_s, "began_s": began_s})


class _Convergence:
    """Asks the job's status, so that the job stops by the very figure that its user sees."""

    def __init__(self, database: Database, job: Job) -> None:
        self._database, self._job = database, job
        self._reached, self._next_look = False, 0

    def is_reached(self, spent: int) -> bool:
        if self._job.settings.until_converged and not self._reached and spent >= self._next_look:
            self._next_look = spent + 1 + spent // _LOOKS_A_DOUBLING
            gain = job_status(self._database, self._job).expected_gain
            self._reached = gain is not None and gain < NOTABLE_GAIN
            if self._reached:
                message = f"The search has converged: another {spent:,} trials should gain about {gain:.1%}."
                events.log_event(self._database, self._job.id, "note", message)
        return self._reached


def _spend_budget(trials: Trials, search: Search, monitor: Monitor, shares: WeightShares) -> None:
    stopped: set[str] = set()
    convergence = _Convergence(trials.database, trials.job)

    def feed(room: int) -> int:
        stops = monitor.out_of_time() or convergence.is_reached(search.spent) or shares.are_due()
        started = 0 if stops else trials.propose(room)
        for workload, progress in search.tasks.items():
            if workload not in stopped and (reason := progress.stop_reason(search.limits)):
                stopped.add(workload)
                jobs.stop_task(trials.database, trials.job.id, progress.task, reason)
        return started

    trials.pipeline.drain(feed)
    if shares.are_due():
        shares.confine_search()
        trials.pipeline.drain(feed)


def _time_finalists(trials: Trials, search: Search, shares: WeightShares) -> None:
    events.log_event(trials.database, trials.job.id, "note", _FINISHING)
    fitting = shares.leaders()
    for progress in search.tasks.values():
        Finalists(trials, progress, fitting.get(progress.task, ())).start()
    trials.pipeline.drain()
