"""One trial's path, top to bottom: proposed, built, measured, checked, stored, and learnt from."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace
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
from tunefarm.farm.tuning.restore import Restored
from tunefarm.farm.tuning.verifier import Verifier
from tunefarm.farm.tuning.weights import weight_bytes
from tunefarm.search.proposals import Proposal
from tunefarm.store import standings
from tunefarm.store.database import Database
from tunefarm.store.trials import add_trial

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


def _samples(runs: Iterable[Measurement]) -> list[float]:
    return [-math.log(ratio) for run in runs for ratio in run.ratios]


class Trials:
    """`_measure` and `_give_up` run in a board's thread. All else runs in the job's, which alone touches the search."""

    def __init__(
        self, database: Database, job: Job, pipeline: Pipeline, restored: Restored, checks: Mapping[str, Checks]
    ) -> None:
        assert job.device is not None
        self.database, self.job, self.device, self.pipeline = database, job, job.device, pipeline
        self.restored, self.search, self._checks = restored, restored.search, checks
        self._lost_builds = 0
        self._model_bytes = sum(weight_bytes(progress.task, {}) for progress in self.search.tasks.values())
        self._incumbents: dict[str, _Incumbent] = {}
        self.verifier = Verifier(database, job, pipeline, checks, self._timeout_s)

    def seat_incumbents(self, tasks: Iterable[Task]) -> None:
        """For tasks that are about to have trials: the leader from the history, once it has run here."""
        leaders = {}
        for task in (task for task in tasks if task.workload not in self._incumbents):
            with self.database.reading() as connection:
                ranked = standings.leaders(connection, self.job, task.workload, DEEPEST)
            options = measured_options(self.database, self.device, task, ranked)
            within = (one.standing for one in options if one.size_bytes <= self.restored.caps[task])
            if leader := next(within, None):
                leaders[task] = leader
        builds = self.verifier.verify(leaders.items())
        for task, leader in leaders.items():
            if leader.trial_id in builds:
                self._incumbents[task.workload] = _Incumbent(builds[leader.trial_id], leader.latency_ms)

    # 1. The search proposes schedules.

    def propose(self, count: int) -> int:
        started = time.monotonic()
        proposals = self.search.propose(count)
        spent_s = time.monotonic() - started
        for proposal in proposals:
            self._start(proposal, TrialKind.SEARCH, {"propose": spent_s / len(proposals)})
        return len(proposals)

    def start_outside_budget(self, task: Task, schedule: Schedule, kind: TrialKind) -> None:
        progress = self.search.tasks[task.workload]
        progress.seen.add(schedule.hash)
        self._start(Proposal(task, schedule, progress.space.features(schedule)), kind, {})

    # 2. A builder compiles each.

    def _start(self, proposal: Proposal, kind: TrialKind, phases_s: Mapping[str, float]) -> None:
        task, schedule = proposal.task, proposal.schedule
        trial = Trial(
            self.job.id,
            task.workload,
            kind,
            schedule,
            Outcome.OK,
            predicted_ms=proposal.predicted_ms,
            phases_s=phases_s,
        )
        call = partial(calls.build_candidate, task, schedule, self.device)
        self.pipeline.build(call, partial(self._built, proposal, trial))

    def _built(self, proposal: Proposal, trial: Trial, future: Future[Build]) -> None:
        if error := future.exception():
            self._not_built(proposal, trial, error)
            return
        build, self._lost_builds = future.result(), 0
        if trial.kind == TrialKind.SEARCH and build.code.hash in self.restored.code_hashes:
            self.search.withdraw(proposal)
            return
        self.restored.code_hashes.add(build.code.hash)
        trial = replace(
            trial,
            variant_hash=build.variant_hash,
            code_hash=build.code.hash,
            trace=build.trace,
            resources=build.code.resources,
            phases_s={**trial.phases_s, **build.phases_s},
        )
        measure, give_up = partial(self._measure, proposal, trial, build), partial(self._give_up, proposal, trial)
        self.pipeline.measure(BoardWork(measure, give_up, _MOST_RUNS * self._timeout_s(proposal.task), _TRIES))

    def _not_built(self, proposal: Proposal, trial: Trial, error: BaseException) -> None:
        """Raises what is the host's fault, which pauses the job."""
        if outcome := _VERDICTS.get(type(error)):
            self._store(proposal, replace(trial, outcome=outcome, error=str(error)))()
            return
        # A crash may be either's fault. Passing over one candidate keeps it from pausing the job at every resume.
        self._lost_builds += 1
        if not isinstance(error, BuilderCrashed | BuilderStarved) or self._lost_builds >= _LOST_BUILDS_IN_A_ROW:
            raise error
        self.verifier.note(proposal.task, f"a candidate was passed over, and nothing is held against it. {error}")
        if trial.kind == TrialKind.SEARCH:
            self.search.withdraw(proposal)

    # 3. A board checks it, and times it beside the incumbent. One that would lead is checked on the flat input too.

    def _measure(self, proposal: Proposal, trial: Trial, build: Build, board: AdmittedBoard) -> Followup:
        task, incumbent = proposal.task, self._incumbents.get(trial.workload)
        request = replace(self._request(task, build), incumbent=incumbent and self._request(task, incumbent.build))

        def enough(runs: list[Measurement]) -> bool:
            if not runs:
                return False
            return (
                not incumbent or runs[-1].outcome != Outcome.OK or timing.enough_of_candidate(_samples(runs), len(runs))
            )

        runs = sample_until(enough, lambda: [board.measure_confirmed(request)])
        last, samples = runs[-1], _samples(runs)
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
            return self._store(proposal, trial)
        samples_ms = [sample for run in runs for sample in run.samples_ms]
        median_ms = statistics.median(samples_ms)
        latency_ms = incumbent.latency_ms / gain_of(samples).ratio if incumbent and samples else median_ms
        trial = replace(
            trial, latency_ms=latency_ms, samples_ms=samples_ms, drift=median_ms / latency_ms, beaten=not leads
        )
        return self._store(proposal, trial, build)

    def _request(self, task: Task, build: Build) -> MeasureRequest:
        how = Timing(self.job.settings.repeats, self.job.settings.min_sample_ms)
        request = self._checks[task.workload].varied.request(build, how, self._timeout_s(task))
        weights = [position for position, argument in enumerate(definition_of(task).inputs) if argument.weight]
        return replace(request, reuse_bytes=dict.fromkeys(weights, self._model_bytes))

    def _timeout_s(self, task: Task) -> float:
        return timing.timeout_s(self.job.settings, self.restored.defaults_ms.get(task.workload))

    def _give_up(self, proposal: Proposal, trial: Trial, board: Board, cause: str) -> Followup:
        error = f"It took a board that had just run other work down {_TRIES} times. The last time: {cause}"
        return self._store(proposal, replace(trial, outcome=Outcome.BOARD_CRASH, error=error, board=board.identity))

    # 4. The row is committed, and then the search learns from it.

    def _store(self, proposal: Proposal, trial: Trial, build: Build | None = None) -> Followup:
        """`build` is for a trial that went well. The code of one that leads is kept."""
        trial_id = add_trial(self.database, trial, self.device, build.code if build and not trial.beaten else None)
        return partial(self._learn, proposal, replace(trial, id=trial_id), build)

    def _learn(self, proposal: Proposal, trial: Trial, build: Build | None) -> None:
        if build and trial.latency_ms:
            self.verifier.remember(trial, build)
            incumbent = self._incumbents.get(trial.workload)
            if not trial.beaten and (not incumbent or trial.latency_ms < incumbent.latency_ms):
                self._incumbents[trial.workload] = _Incumbent(build, trial.latency_ms)
            if trial.kind == TrialKind.DEFAULT:
                self.restored.defaults_ms[trial.workload] = trial.latency_ms
        failure = f"{trial.outcome}: {trial.error}"
        self.search.observe(proposal, trial.latency_ms, failure, trial.kind == TrialKind.SEARCH, trial.resources)
