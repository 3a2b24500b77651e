"""One trial's path, top to bottom: proposed, built, measured, checked, stored, and learnt from."""

import statistics
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from tunefarm.compiler.graph.definition import definition_of
from tunefarm.core.errors import CompileError, Rejected
from tunefarm.core.records import Job, Trial, TrialKind
from tunefarm.core.runner import Board, Checks, Measurement, MeasureRequest, Timing
from tunefarm.core.tuning import Build, KernelCode, Outcome, Task
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.local import BuilderCrashed, BuilderStarved, BuildTimeout
from tunefarm.farm.fleet.board_work import BoardWork, Followup
from tunefarm.farm.fleet.drift import AdmittedBoard
from tunefarm.farm.tuning import timing
from tunefarm.farm.tuning.pipeline import Pipeline
from tunefarm.farm.tuning.restore import Restored
from tunefarm.farm.tuning.weights import weight_bytes
from tunefarm.search.proposals import Proposal
from tunefarm.store.database import Database
from tunefarm.store.events import log_event
from tunefarm.store.trials import add_trial

_VERDICTS: dict[type[BaseException], Outcome] = {
    Rejected: Outcome.REJECTED,
    CompileError: Outcome.BUILD_ERROR,
    BuildTimeout: Outcome.BUILD_TIMEOUT,
}
"""The only errors of a build that are the candidate's own."""
_LOST_BUILDS_IN_A_ROW = 3
_TRIES = 4
_UNTIMED = Timing(samples=1, min_sample_ms=0, cutoff_ms=0)


class Trials:
    """`_measure` and `_give_up` run in a board's thread. All else runs in the job's, which alone touches the search."""

    def __init__(
        self, database: Database, job: Job, pipeline: Pipeline, restored: Restored, checks: Mapping[str, Checks]
    ) -> None:
        assert job.device is not None
        self.database, self.job, self.device, self.pipeline = database, job, job.device, pipeline
        self._restored, self._search, self._checks = restored, restored.search, checks
        self._lost_builds = 0
        self._model_bytes = sum(weight_bytes(progress.task, {}) for progress in self._search.tasks.values())

    # 1. The search proposes schedules.

    def propose(self, count: int) -> int:
        started = time.monotonic()
        proposals = self._search.propose(count)
        spent_s = time.monotonic() - started
        for proposal in proposals:
            self.start(proposal, TrialKind.SEARCH, {"propose": spent_s / len(proposals)})
        return len(proposals)

    # 2. A builder compiles each.

    def start(self, proposal: Proposal, kind: TrialKind, phases_s: Mapping[str, float] | None = None) -> None:
        task, schedule = proposal.task, proposal.schedule
        trial = Trial(
            self.job.id,
            task.workload,
            kind,
            schedule,
            Outcome.OK,
            predicted_ms=proposal.predicted_ms,
            phases_s=phases_s or {},
        )
        call = partial(calls.build_candidate, task, schedule, self.device)
        self.pipeline.build(call, partial(self._built, proposal, trial))

    def _built(self, proposal: Proposal, trial: Trial, future: Future[Build]) -> None:
        if error := future.exception():
            self._not_built(proposal, trial, error)
            return
        build, self._lost_builds = future.result(), 0
        if trial.kind == TrialKind.SEARCH and build.code.hash in self._restored.code_hashes:
            self._search.withdraw(proposal)
            return
        self._restored.code_hashes.add(build.code.hash)
        trial = replace(
            trial,
            variant_hash=build.variant_hash,
            code_hash=build.code.hash,
            trace=build.trace,
            resources=build.code.resources,
            phases_s={**trial.phases_s, **build.phases_s},
        )
        measure, give_up = partial(self._measure, proposal, trial, build), partial(self._give_up, proposal, trial)
        self.pipeline.measure(BoardWork(measure, give_up, 2 * self.timeout_s(proposal.task), _TRIES))

    def _not_built(self, proposal: Proposal, trial: Trial, error: BaseException) -> None:
        """Raises what is the host's fault, which pauses the job."""
        if outcome := _VERDICTS.get(type(error)):
            self._store(proposal, replace(trial, outcome=outcome, error=str(error)))()
            return
        # A crash may be either's fault. Passing over one candidate keeps it from pausing the job at every resume.
        self._lost_builds += 1
        if not isinstance(error, BuilderCrashed | BuilderStarved) or self._lost_builds >= _LOST_BUILDS_IN_A_ROW:
            raise error
        self.note(proposal.task, f"a candidate was passed over, and nothing is held against it. {error}")
        if trial.kind == TrialKind.SEARCH:
            self._search.withdraw(proposal)

    # 3. A board checks it and times it. One that would lead its task is checked on the flat input too.

    def _measure(self, proposal: Proposal, trial: Trial, build: Build, board: AdmittedBoard) -> Followup:
        task = proposal.task
        best_ms = self._search.tasks[task.workload].best_ms if trial.kind == TrialKind.SEARCH else float("inf")
        result, drift = board.steady(
            lambda drift: self.request(task, build, timing.timing(self.job.settings, best_ms, drift)), best_ms
        )
        leads = result.outcome == Outcome.OK and statistics.median(result.samples_ms) / drift <= best_ms
        if leads and (failure := self.flat_failure(task, build, board)):
            result, leads = failure, False
        trial = replace(
            trial,
            outcome=result.outcome,
            error=result.error,
            latency_ms=statistics.median(result.samples_ms) / drift if result.outcome == Outcome.OK else None,
            samples_ms=result.samples_ms,
            drift=drift,
            board=board.runner.board.identity,
            sensors=result.sensors,
            phases_s={**trial.phases_s, **result.phases_s},
        )
        return self._store(proposal, trial, build.code if leads else None)

    def _give_up(self, proposal: Proposal, trial: Trial, board: Board, cause: str) -> Followup:
        error = f"It took a board that had just run other work down {_TRIES} times. The last time: {cause}"
        return self._store(proposal, replace(trial, outcome=Outcome.BOARD_CRASH, error=error, board=board.identity))

    # 4. The row is committed, and then the search learns from it.

    def _store(self, proposal: Proposal, trial: Trial, code: KernelCode | None = None) -> Followup:
        add_trial(self.database, trial, self.device, code)
        return partial(self._learn, proposal, trial)

    def _learn(self, proposal: Proposal, trial: Trial) -> None:
        if trial.kind == TrialKind.DEFAULT and trial.latency_ms:
            self._restored.defaults_ms[trial.workload] = trial.latency_ms
        failure = f"{trial.outcome}: {trial.error}"
        self._search.observe(proposal, trial.latency_ms, failure, trial.kind == TrialKind.SEARCH, trial.resources)

    # What the finalists share with a trial.

    def timeout_s(self, task: Task) -> float:
        return timing.timeout_s(self.job.settings, self._restored.defaults_ms.get(task.workload))

    def request(self, task: Task, build: Build, how: Timing) -> MeasureRequest:
        request = self._checks[task.workload].varied.request(build, how, self.timeout_s(task))
        weights = [position for position, argument in enumerate(definition_of(task).inputs) if argument.weight]
        return replace(request, reuse_bytes=dict.fromkeys(weights, self._model_bytes))

    def flat_failure(self, task: Task, build: Build, board: AdmittedBoard) -> Measurement | None:
        result = board.measure_confirmed(
            self._checks[task.workload].flat.request(build, _UNTIMED, self.timeout_s(task))
        )
        if result.outcome == Outcome.OK:
            return None
        return replace(result, error=f"On a bright, flat input: {result.error}")

    def note(self, task: Task, message: str) -> None:
        log_event(self.database, self.job.id, "note", f"{task.name}: {message}")
