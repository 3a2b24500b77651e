"""A candidate's way from a proposal to a stored trial."""

import errno
import os
import statistics
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from tunefarm.compiler.binary.link import with_cubin
from tunefarm.compiler.spaces import FEATURE_VERSION
from tunefarm.core.errors import Rejected, StoreUnavailable, TunefarmError
from tunefarm.core.records import Job, Trial, TrialKind
from tunefarm.core.runner import Board, Expected, Measurement, MeasureRequest, Timing
from tunefarm.core.tuning import Build, KernelCode, Outcome, Task
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.local import BuildTimeout
from tunefarm.farm.fleet.board_work import BoardWork, Followup
from tunefarm.farm.fleet.drift import AdmittedBoard
from tunefarm.farm.tuning import timing
from tunefarm.farm.tuning.pipeline import Pipeline
from tunefarm.farm.tuning.restore import Restored
from tunefarm.search.proposals import Proposal
from tunefarm.store.database import Database
from tunefarm.store.trials import add_trial


def measured_code(build: Build, result: Measurement) -> KernelCode:
    return with_cubin(build.code, result.cubin) if result.cubin else build.code


def build_failure(error: BaseException) -> Outcome:
    """Raises for what is this host's fault and not the candidate's."""
    if os.strerror(errno.ENOSPC) in str(error) or "NoSpaceLeft" in str(error):
        raise StoreUnavailable("A builder's disk is full. Free some space, then resume the job.") from error
    if not isinstance(error, TunefarmError):
        raise error
    if isinstance(error, Rejected):
        return Outcome.REJECTED
    return Outcome.BUILD_TIMEOUT if isinstance(error, BuildTimeout) else Outcome.BUILD_ERROR


class Trials:
    def __init__(
        self,
        database: Database,
        job: Job,
        pipeline: Pipeline,
        restored: Restored,
        expected: Mapping[str, tuple[Expected, ...]],
    ) -> None:
        assert job.device is not None
        self.database, self.job, self.device, self.pipeline = database, job, job.device, pipeline
        self._recalled, self._search, self._expected = restored, restored.search, expected

    def timeout_s(self, task: Task) -> float:
        return timing.timeout_s(self.job.settings, self._recalled.baselines_ms.get(task.workload))

    def request(self, task: Task, build: Build, how: Timing) -> MeasureRequest:
        expected = self._expected[task.workload]
        return MeasureRequest(
            build.library, task.kernel, build.inputs, build.outputs, expected, how, self.timeout_s(task)
        )

    def propose(self, count: int, time_share: float) -> int:
        started = time.monotonic()
        proposals = self._search.propose(count, time_share)
        spent_s = time.monotonic() - started
        for proposal in proposals:
            self.start(proposal, TrialKind.SEARCH, {"propose": spent_s / len(proposals)})
        return len(proposals)

    def start(self, proposal: Proposal, kind: TrialKind, phases_s: Mapping[str, float] | None = None) -> None:
        trial = Trial(
            self.job.id,
            proposal.task.workload,
            kind,
            proposal.schedule,
            Outcome.OK,
            features=proposal.features,
            feature_version=FEATURE_VERSION,
            predicted_ms=proposal.predicted_ms,
            phases_s=phases_s or {},
        )
        call = partial(calls.build_candidate, proposal.task, proposal.schedule, self.device)
        self.pipeline.build(call, partial(self._built, proposal, trial))

    def _built(self, proposal: Proposal, trial: Trial, future: Future[Build]) -> None:
        if error := future.exception():
            self._store(proposal, replace(trial, outcome=build_failure(error), error=str(error)))()
            return
        build = future.result()
        if trial.kind == TrialKind.SEARCH and build.code_hash in self._recalled.code_hashes:
            self._search.withdraw(proposal)
            return
        self._recalled.code_hashes.add(build.code_hash)
        trial = replace(
            trial,
            variant_hash=build.variant_hash,
            code_hash=build.code_hash,
            trace=build.trace,
            resources=build.code.resources,
            phases_s={**trial.phases_s, **build.phases_s},
        )

        def give_up(board: Board, cause: str) -> Followup:
            error = f"It took a board that had just run other work down {order.tries} times. The last time: {cause}"
            return self._store(proposal, replace(trial, outcome=Outcome.BOARD_CRASH, error=error, board=board.identity))

        order = BoardWork(partial(self._measure, proposal, trial, build), give_up, self.timeout_s(proposal.task))
        self.pipeline.measure(order)

    def _measure(self, proposal: Proposal, trial: Trial, build: Build, bench: AdmittedBoard) -> Followup:
        task = proposal.task
        best_ms = float("inf") if trial.kind == TrialKind.DEFAULT else self._search.tasks[task.workload].best_ms
        result, drift = bench.steady(
            lambda drift: self.request(task, build, timing.timing(self.job.settings, best_ms, drift)), best_ms
        )
        trial = replace(
            trial,
            outcome=result.outcome,
            error=result.error,
            latency_ms=statistics.median(result.samples_ms) / drift if result.outcome == Outcome.OK else None,
            samples_ms=result.samples_ms,
            drift=drift,
            board=bench.runner.board.identity,
            sensors=result.sensors,
            phases_s={**trial.phases_s, **result.phases_s},
        )
        leads = trial.latency_ms is not None and trial.latency_ms <= best_ms
        return self._store(proposal, trial, measured_code(build, result) if leads else None)

    def _store(self, proposal: Proposal, trial: Trial, code: KernelCode | None = None) -> Followup:
        add_trial(self.database, trial, self.device, code)

        def learn() -> None:
            if trial.kind == TrialKind.DEFAULT:
                self._recalled.baselines_ms[trial.workload] = trial.latency_ms
            failure = f"{trial.outcome}: {trial.error}"
            self._search.observe(proposal, trial.latency_ms, failure, trial.kind == TrialKind.SEARCH, trial.resources)

        return learn
