"""A job's work in order: defaults, layers in float32, merges, the search, the contest, and the whole model."""

import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

from tunefarm.boards.session.connect import THIS_MACHINE, Place, connect
from tunefarm.core.address import DEFAULT_TRACKER, Address
from tunefarm.core.config import trusts_stock_servers
from tunefarm.core.records import Job, Standing
from tunefarm.core.runner import Checks, Runner
from tunefarm.core.settings import JobSettings
from tunefarm.core.tuning import Task
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.cores import HostCores, default_builders
from tunefarm.farm.builders.int8_models import is_calibrated
from tunefarm.farm.builders.local import EXPORT_TIMEOUT_S, Builders, LocalBuilders
from tunefarm.farm.fleet.admission import Admission
from tunefarm.farm.fleet.board_work import Followup
from tunefarm.farm.fleet.int8_boards import check_int8, quantised_file_note
from tunefarm.farm.fleet.leasing import Fleet
from tunefarm.farm.fleet.members import Members
from tunefarm.farm.tuning import merging, timing
from tunefarm.farm.tuning.challengers import KernelContest
from tunefarm.farm.tuning.float_layers import FloatLayers
from tunefarm.farm.tuning.kernels import KernelMaker
from tunefarm.farm.tuning.monitor import Monitor
from tunefarm.farm.tuning.pairing import WholeModels
from tunefarm.farm.tuning.pipeline import Pipeline
from tunefarm.farm.tuning.restore import adopt_revisions, restore
from tunefarm.farm.tuning.searching import measure_defaults, measure_suggestions, spend_budget
from tunefarm.farm.tuning.shared_winners import check_shared_winners
from tunefarm.farm.tuning.trial import Trials
from tunefarm.farm.tuning.whole_model import time_whole_model
from tunefarm.store import events, jobs
from tunefarm.store.database import Database
from tunefarm.store.measurements import keep_measurement

T = TypeVar("T")

_FINISHING = "The search is over. Timing its fastest kernels inside the model, which may raise the sum, then the model."


@dataclass(frozen=True)
class Parts:
    """What tests and benchmarks replace: hardware that is not there."""

    connector: Callable[..., Runner] = connect
    builders: Callable[[], Builders] | None = None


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


def _builders(database: Database, job: Job, workers: int, cores: HostCores) -> Builders:
    settings = job.settings
    if isinstance(settings.builders, str):
        from tunefarm.farm.builders.dask import DaskBuilders

        return DaskBuilders(
            settings.builders, settings.build_timeout, partial(events.log_event, database, job.id, "note")
        )
    return LocalBuilders(workers, settings.build_timeout, cores.building)


class _Run:
    """One run of a job, from its builders and boards to its last phase. `running` ends all that it starts."""

    def __init__(
        self,
        database: Database,
        job: Job,
        stop: threading.Event,
        on_progress: Callable[[], None],
        parts: Parts,
        running: ExitStack,
    ) -> None:
        self._database, self._parts, self._running = database, parts, running
        ending = threading.Event()
        inbox: queue.SimpleQueue[Followup] = queue.SimpleQueue()
        workers = job.settings.builders if isinstance(job.settings.builders, int) else default_builders()
        self._cores = HostCores(database.folder, max(workers, default_builders()), ending)
        self._builders = parts.builders() if parts.builders else _builders(database, job, workers, self._cores)
        self._admission = Admission(self._builders, job.settings.precision)
        self._members = Members(database, job, self._admission, self._cores)
        fleet = Fleet(_place(job.settings), self._members, inbox, ending, parts.connector)
        self._monitor = Monitor(database, job, fleet, self._builders, stop, on_progress)
        running.callback(self._monitor.save)
        running.callback(fleet.close)
        running.callback(self._builders.shutdown, wait=False, cancel_futures=True)
        running.callback(ending.set)
        self._pipeline = Pipeline(self._builders, fleet, inbox, self._monitor.tick)
        self._checks: dict[str, Checks] = {}
        self._trials: Trials
        """Of the tasks that the job runs, from the time that it has a board."""
        self._spent = 0
        self._winners: dict[Task, Standing] = {}

    @property
    def _job(self) -> Job:
        return self._members.job

    def run(self) -> None:
        self._meet_board()
        self._winners = check_shared_winners(self._trials)
        phases: list[Callable[[], None]]
        if self._winners:
            phases = [self._leave_builders, partial(self._time_whole_model, shared=True)]
        else:
            phases = [
                self._measure_defaults,
                self._decide_float_layers,
                self._decide_merges,
                self._search,
                self._contest_kernels,
                self._time_whole_model,
            ]
        for phase in phases:
            phase()

    def _meet_board(self) -> None:
        self._checks_of(jobs.job_tasks(self._database, self._job.id))
        self._pipeline.wait_for_board()
        job = self._job
        assert job.device is not None
        if is_calibrated(job.folder):
            check_int8(job.device)
            FloatLayers(self._database, job, self._call_locally).follow_device()
        elif job.settings.precision == "int8" and (note := quantised_file_note(job.device)):
            events.note_once(self._database, job.id, note)
        merging.follow_device(self._database, job)
        self._trials = self._trials_of(jobs.job_tasks(self._database, job.id))
        for note in filter(None, [job.settings.precision_advice(job.device), self._trials.bound.note_on_defaults()]):
            events.note_once(self._database, job.id, note)

    def _checks_of(self, tasks: Sequence[Task]) -> dict[Task, Checks]:
        new = [task for task in tasks if task.workload not in self._checks]
        checks = self._pipeline.call_all([partial(calls.checks_of, task) for task in new])
        self._checks |= {task.workload: pair for task, pair in zip(new, checks, strict=True)}
        return {task: self._checks[task.workload] for task in tasks}

    def _trials_of(self, tasks: Sequence[Task]) -> Trials:
        job = replace(self._job, trials_budget=jobs.find_job(self._database, self._job.id).trials_budget)
        return Trials(self._database, job, self._pipeline, self._checks_of(tasks))

    def _measure_defaults(self) -> None:
        measure_defaults(self._trials)
        if layers := merging.unmeasured_layers(self._database, self._job):
            measure_defaults(self._trials_of(layers))

    def _decide_float_layers(self) -> None:
        database, job = self._database, self._trials.job
        layers = FloatLayers(database, job, self._call_locally)
        if self._monitor.out_of_time() or not (offer := layers.offer()):
            return
        called = {task.workload for task in jobs.job_tasks(database, job.id)}
        new = [task for task in offer.tasks if task.workload not in called]
        jobs.add_spare_tasks(database, job.id, new)
        measure_defaults(self._trials_of(new))
        layers.decide(offer, self._models, self._maker)
        self._trials = self._trials_of(jobs.job_tasks(database, job.id))
        measure_defaults(self._trials)

    def _decide_merges(self) -> None:
        database, job = self._database, self._job
        if self._monitor.out_of_time() or not (offers := merging.untried_merges(database, job)):
            return
        jobs.add_spare_tasks(database, job.id, list(offers))
        measure_defaults(self._trials_of(list(offers)))
        merging.decide_merges(database, job, offers, self._models, self._maker)
        self._trials = self._trials_of(jobs.job_tasks(database, job.id))

    def _search(self) -> None:
        measure_suggestions(self._trials)
        search = restore(self._database, self._trials.job)
        self._monitor.rank_correlation = search.rank_correlation
        self._forecast_last_phase(self._trials.job.trials_budget, None)
        spend_budget(self._trials, search, self._monitor)
        self._spent = search.spent
        self._forecast_last_phase(search.spent, self._monitor.elapsed_s)
        events.log_event(self._database, self._job.id, "note", _FINISHING)

    def _forecast_last_phase(self, trials: int, began_s: float | None) -> None:
        forecast = {"takes_s": timing.last_phase_s(trials), "began_s": began_s}
        keep_measurement(self._database, self._job.id, "last_phase", forecast)

    def _contest_kernels(self) -> None:
        contest = KernelContest(self._trials, timing.contest_rounds(self._spent))
        self._leave_builders()
        self._winners = contest.run(self._models, self._maker)

    def _time_whole_model(self, shared: bool = False) -> None:
        job = self._trials.job
        time_whole_model(self._database, job, self._pipeline, self._models, self._maker, self._winners, shared)

    def _leave_builders(self) -> None:
        """A board may yet join, or come back, so the local builder takes over its admission."""
        self._admission.builders = self._local
        self._builders.shutdown(cancel_futures=True)

    @cached_property
    def _local(self) -> Builders:
        """Unlike a cluster's, it can read the job's folder."""
        make = self._parts.builders or partial(LocalBuilders, 1, EXPORT_TIMEOUT_S, self._cores.building)
        local = make()
        self._running.callback(local.shutdown, wait=False, cancel_futures=True)
        return local

    def _call_locally(self, work: Sequence[Callable[[], T]], /) -> list[T]:
        return self._pipeline.call_all(work, builders=self._local)

    @cached_property
    def _maker(self) -> KernelMaker:
        return KernelMaker(self._database, self._trials.device, self._call_locally)

    @cached_property
    def _models(self) -> WholeModels:
        models = WholeModels(self._database, self._job, self._pipeline, self._call_locally)
        self._running.callback(models.close)
        return models


def tune(database: Database, job: Job, stop: threading.Event, on_progress: Callable[[], None], parts: Parts) -> None:
    with ExitStack() as running:
        _Run(database, adopt_revisions(database, job), stop, on_progress, parts, running).run()
