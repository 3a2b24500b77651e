"""One trial's path, top to bottom: proposed, built, measured, checked, stored, and learnt from."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tunefarm.compiler.graph.definition import definition_of
from tunefarm.core.errors import CompileError, Rejected
from tunefarm.core.pairs import Verdict, gain_of, sample_until, verdict
from tunefarm.core.records import Job, Trial, TrialKind
from tunefarm.core.runner import Board, Checks, Measurement, MeasureRequest, Timing
from tunefarm.core.tuning import Build, Outcome, Schedule, Task
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.local import BuilderCrashed, BuilderStarved, BuildTimeout
from tunefarm.farm.fleet.admitted_board import AdmittedBoard
from tunefarm.farm.fleet.board_work import BoardWork, Followup
from tunefarm.farm.tuning import timing
from tunefarm.farm.tuning.choice import DEEPEST, measured_options
from tunefarm.farm.tuning.pipeline import Pipeline
from tunefarm.farm.tuning.verifier import Verifier
from tunefarm.farm.tuning.weights import WeightBound, weight_bytes
from tunefarm.search.proposals import Proposal
from tunefarm.search.search import Search
from tunefarm.store import jobs, standings
from tunefarm.store.database import Database
from tunefarm.store.trials import add_trial, allow_retry

_VERDICTS: dict[type[BaseException], Outcome] = {
    Rejected: Outcome.REJECTED,
    CompileError: Outcome.BUILD_ERROR,
    BuildTimeout: Outcome.BUILD_TIMEOUT,
}
"""The only errors of a build that are the candidate's own."""
_LOST_BUILDS_IN_A_ROW = 3
_TRIES = 4
_MOST_RUNS = 2
"""Of a trial's requests, only so many can take their whole time-out."""


class _Incumbent(NamedTuple):
    """The kernel beside which a task's candidates are timed."""

    build: Build
    latency_ms: float


@dataclass(frozen=True)
class _Candidate:
    """A trial under way. Only one that spends budget has a search, and that search's proposal."""

    task: Task
    search: Search | None = None
    proposal: Proposal | None = None

    def is_twin(self, build: Build) -> bool:
        """Whether the search has already met this code. From now on it has."""
        if not self.search:
            return False
        met = self.search.tasks[self.task.workload].code_hashes
        known = build.code.hash in met
        met.add(build.code.hash)
        return known

    def withdraw(self) -> None:
        if self.search and self.proposal:
            self.search.withdraw(self.proposal)

    def observe(self, trial: Trial) -> None:
        if self.search and self.proposal:
            failure = f"{trial.outcome}: {trial.error}"
            self.search.observe(self.proposal, trial.latency_ms, failure, resources=trial.resources)


def _samples(runs: Iterable[Measurement]) -> list[float]:
    return [-math.log(ratio) for run in runs for ratio in run.ratios]


def time_candidate(
    measure: Callable[[MeasureRequest], Measurement], request: MeasureRequest
) -> tuple[list[Measurement], list[float]]:
    """As many runs as it takes to judge a candidate, and their samples against the request's incumbent, if any."""

    def enough(runs: list[Measurement]) -> bool:
        if not runs:
            return False
        cannot_win = not request.incumbent or runs[-1].outcome != Outcome.OK
        return cannot_win or timing.enough_of_candidate(_samples(runs), len(runs))

    runs = sample_until(enough, lambda: [measure(request)])
    return runs, _samples(runs)


class Trials:
    """The trials of some of a job's tasks. Only `_measure` and `_give_up` run in a board's thread."""

    def __init__(self, database: Database, job: Job, pipeline: Pipeline, checks: Mapping[Task, Checks]) -> None:
        assert job.device is not None
        self.database, self.job, self.device, self.pipeline = database, job, job.device, pipeline
        self.bound = WeightBound(list(checks), job.device, job.settings.max_weights)
        plan = self.bound.defaults()
        self.caps = self.bound.caps(plan)
        self.defaults = {task: option.schedule for task, option in plan.items()}
        jobs.set_defaults(database, job.id, {task.workload: one for task, one in self.defaults.items()})
        with database.reading() as connection:
            verified = {task: standings.default(connection, job, task.workload) for task in checks}
        self.defaults_ms = {task: one.latency_ms for task, one in verified.items() if one}
        self._checks = checks
        self._lost_builds = 0
        self._model_bytes = sum(weight_bytes(task, {}) for task in checks)
        self._incumbents: dict[Task, _Incumbent] = {}
        self.verifier = Verifier(database, job, pipeline, checks, self._timeout_s)

    def seat_incumbents(self, tasks: Iterable[Task]) -> None:
        """For tasks that are about to have trials: the leader from the history, once it has run here."""
        leaders = {}
        for task in (task for task in tasks if task not in self._incumbents):
            with self.database.reading() as connection:
                ranked = standings.leaders(connection, self.job, task.workload, DEEPEST)
            options = measured_options(self.database, self.device, task, ranked)
            within = (one.standing for one in options if one.size_bytes <= self.caps[task])
            if leader := next(within, None):
                leaders[task] = leader
        builds = self.verifier.verify(leaders.items())
        for task, leader in leaders.items():
            if leader.trial_id in builds:
                self._incumbents[task] = _Incumbent(builds[leader.trial_id], leader.latency_ms)

    # 1. The search proposes schedules, or they are given.

    def propose(self, search: Search, count: int) -> int:
        started = time.monotonic()
        proposals = search.propose(count)
        spent_s = time.monotonic() - started
        for one in proposals:
            trial = Trial(self.job.id, one.task.workload, TrialKind.SEARCH, one.schedule, Outcome.OK)
            trial = replace(trial, predicted_ms=one.predicted_ms, phases_s={"propose": spent_s / len(proposals)})
            self._start(_Candidate(one.task, search, one), trial)
        return len(proposals)

    def measure_given(self, schedules: Iterable[tuple[Task, Schedule]]) -> None:
        """Outside the budget, and even if they have failed before. A search finds the results in the store."""
        for task, schedule in schedules:
            allow_retry(self.database, self.job.id, task.workload, schedule)
            kind = TrialKind.DEFAULT if schedule == self.defaults[task] else TrialKind.RECHECK
            self._start(_Candidate(task), Trial(self.job.id, task.workload, kind, schedule, Outcome.OK))
        self.pipeline.drain()

    # 2. A builder compiles each.

    def _start(self, candidate: _Candidate, trial: Trial) -> None:
        call = partial(calls.build_candidate, candidate.task, trial.schedule, self.device)
        self.pipeline.build(call, partial(self._built, candidate, trial))

    def _built(self, candidate: _Candidate, trial: Trial, future: Future[Build]) -> None:
        if error := future.exception():
            self._not_built(candidate, trial, error)
            return
        build, self._lost_builds = future.result(), 0
        if candidate.is_twin(build):
            candidate.withdraw()
            return
        trial = replace(
            trial,
            variant_hash=build.variant_hash,
            code_hash=build.code.hash,
            trace=build.trace,
            resources=build.code.resources,
            phases_s={**trial.phases_s, **build.phases_s},
        )
        measure, give_up = partial(self._measure, candidate, trial, build), partial(self._give_up, candidate, trial)
        self.pipeline.measure(BoardWork(measure, give_up, _MOST_RUNS * self._timeout_s(candidate.task), _TRIES))

    def _not_built(self, candidate: _Candidate, trial: Trial, error: BaseException) -> None:
        """Raises what is the host's fault, which pauses the job."""
        if outcome := _VERDICTS.get(type(error)):
            self._store(candidate, replace(trial, outcome=outcome, error=str(error)))()
            return
        # A crash may be either's fault. Passing over one candidate keeps it from pausing the job at every resume.
        self._lost_builds += 1
        if not isinstance(error, BuilderCrashed | BuilderStarved) or self._lost_builds >= _LOST_BUILDS_IN_A_ROW:
            raise error
        self.verifier.note(candidate.task, f"a candidate was passed over, and nothing is held against it. {error}")
        candidate.withdraw()

    # 3. A board checks it, and times it beside the incumbent. One that would lead is checked on the flat input too.

    def _measure(self, candidate: _Candidate, trial: Trial, build: Build, board: AdmittedBoard) -> Followup:
        task, incumbent = candidate.task, self._incumbents.get(candidate.task)
        request = replace(self._request(task, build), incumbent=incumbent and self._request(task, incumbent.build))
        runs, samples = time_candidate(board.measure_confirmed, request)
        last = runs[-1]
        leads = last.outcome == Outcome.OK and (not incumbent or verdict(samples) == Verdict.WINS)
        if leads and (failure := self.verifier.flat_failure(task, build, board)):
            last, leads = failure, False
        phases_s = Counter[str]()
        for run in runs:
            phases_s.update(run.phases_s)
        trial = replace(
            trial,
            outcome=last.outcome,
            error=last.error,
            board=board.runner.board.identity,
            sensors=last.sensors,
            phases_s={**trial.phases_s, **phases_s},
        )
        if last.outcome != Outcome.OK:
            return self._store(candidate, trial)
        samples_ms = [sample for run in runs for sample in run.samples_ms]
        median_ms = statistics.median(samples_ms)
        latency_ms = incumbent.latency_ms / gain_of(samples).ratio if incumbent and samples else median_ms
        trial = replace(
            trial, latency_ms=latency_ms, samples_ms=samples_ms, drift=median_ms / latency_ms, beaten=not leads
        )
        return self._store(candidate, trial, build)

    def _request(self, task: Task, build: Build) -> MeasureRequest:
        how = Timing(self.job.settings.repeats, self.job.settings.min_sample_ms)
        request = self._checks[task].varied.request(build, how, self._timeout_s(task))
        weights = [position for position, argument in enumerate(definition_of(task).inputs) if argument.weight]
        return replace(request, reuse_bytes=dict.fromkeys(weights, self._model_bytes))

    def _timeout_s(self, task: Task) -> float:
        return timing.timeout_s(self.job.settings, self.defaults_ms.get(task))

    def _give_up(self, candidate: _Candidate, trial: Trial, board: Board, cause: str) -> Followup:
        error = f"It took a board that had just run other work down {_TRIES} times. The last time: {cause}"
        return self._store(candidate, replace(trial, outcome=Outcome.BOARD_CRASH, error=error, board=board.identity))

    # 4. The row is committed, and then the search learns from it.

    def _store(self, candidate: _Candidate, trial: Trial, build: Build | None = None) -> Followup:
        """`build` is for a trial that went well. The code of one that leads is kept."""
        trial_id = add_trial(self.database, trial, self.device, build.code if build and not trial.beaten else None)
        return partial(self._learn, candidate, replace(trial, id=trial_id), build)

    def _learn(self, candidate: _Candidate, trial: Trial, build: Build | None) -> None:
        if build and trial.latency_ms:
            self.verifier.remember(trial, build)
            incumbent = self._incumbents.get(candidate.task)
            if not trial.beaten and (not incumbent or trial.latency_ms < incumbent.latency_ms):
                self._incumbents[candidate.task] = _Incumbent(build, trial.latency_ms)
            if trial.kind == TrialKind.DEFAULT:
                self.defaults_ms[candidate.task] = trial.latency_ms
        candidate.observe(trial)
