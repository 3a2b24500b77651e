"""Timing a task's leaders and its default again, in turn and on one board, before one of them is called best."""

import statistics
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from tunefarm.core.errors import HostFault, TunefarmError
from tunefarm.core.records import Standing
from tunefarm.core.runner import Board, Measurement, Timing
from tunefarm.core.tuning import Build, Outcome
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.local import BuilderCrashed
from tunefarm.farm.fleet.board_work import BoardWork, Followup
from tunefarm.farm.fleet.drift import AdmittedBoard
from tunefarm.farm.tuning import timing
from tunefarm.farm.tuning.trial import Trials
from tunefarm.search.progress import LEADERS, TaskProgress
from tunefarm.store import standings
from tunefarm.store.kernels import kept_code

_TRIES = 10


class Finalists:
    def __init__(self, trials: Trials, progress: TaskProgress, fitting: Sequence[Standing]) -> None:
        """`fitting` are the fastest with small enough weights, where a bound rules out the fastest of all."""
        self._trials, self._task = trials, progress.task
        self._builds: list[tuple[Standing, Build]] = []
        self._absent: list[int] = []
        job, workload = trials.job, self._task.workload
        with trials.database.reading() as connection:
            self._chosen_at = standings.cutoff(connection)
            found = standings.leaders(connection, job, workload, LEADERS)
            # The default always takes part, so that tuning never makes a task slower.
            default = standings.default(connection, job, workload)
            settled = standings.is_settled(connection, job, workload)
            if fitting and fitting[0] not in found[:1]:
                settled &= standings.was_finalist(connection, fitting[0].trial_id)
        # The least of several timings of one code would pass for a gain.
        distinct = {one.code_hash: one for one in (*found, *fitting, default) if one}
        self._chosen = [] if settled else list(distinct.values())
        self._rounds = timing.finalist_rounds(job.settings, [one.latency_ms for one in self._chosen])

    def start(self) -> None:
        trials = self._trials
        for finalist in self._chosen if self._rounds else ():
            if code := kept_code(trials.database, finalist.trial_id):
                call = partial(calls.link_kept, code, trials.device)
            else:
                call = partial(calls.build_candidate, self._task, finalist.schedule, trials.device)
            trials.pipeline.build(call, partial(self._built, finalist))

    def _built(self, finalist: Standing, future: Future[Build]) -> None:
        try:
            self._builds.append((finalist, future.result()))
        except TunefarmError as error:
            if isinstance(error, HostFault) and not isinstance(error, BuilderCrashed):
                raise
            self._absent.append(finalist.trial_id)
            self._trials.note(
                self._task, f"trial {finalist.trial_id} was not timed again, as it did not build. {error}"
            )
        if len(self._builds) + len(self._absent) == len(self._chosen) and len(self._builds) > 1:
            timeout_s = 2 * self._trials.timeout_s(self._task)
            self._trials.pipeline.measure(BoardWork(self._time_in_turn, self._give_up, timeout_s, _TRIES))

    def _time_in_turn(self, board: AdmittedBoard) -> Followup:
        trials, task = self._trials, self._task
        how = Timing(1, 2 * trials.job.settings.min_sample_ms)
        requests = [trials.request(task, build, how) for _, build in self._builds]
        flat_failures = [trials.flat_failure(task, build, board) for _, build in self._builds]
        board.check_drift()
        drift = board.health.drift
        rounds = [[board.measure_confirmed(request) for request in requests] for _ in range(self._rounds)]
        results = [
            self._result(finalist, build, [*timings, *filter(None, [flat])], drift)
            for (finalist, build), flat, *timings in zip(self._builds, flat_failures, *rounds, strict=True)
        ]
        where = board.runner.board.identity
        standings.record_finalists(
            trials.database,
            trials.job,
            task.workload,
            self._chosen_at,
            results,
            board=where,
            drift=drift,
            absent=self._absent,
        )
        return lambda: None

    def _result(self, finalist: Standing, build: Build, runs: list[Measurement], drift: float) -> standings.Retiming:
        samples_ms = [sample for run in runs for sample in run.samples_ms]
        failures = [run for run in runs if run.outcome != Outcome.OK]
        for run in failures[:1]:
            self._trials.note(
                self._task, f"trial {finalist.trial_id} ended in {run.outcome} as a finalist. {run.error}"
            )
        latency_ms = None if failures else statistics.median(samples_ms) / drift
        wrong = any(run.outcome == Outcome.WRONG_RESULT for run in failures)
        return standings.Retiming(finalist.trial_id, samples_ms, latency_ms, build.code, wrong)

    def _give_up(self, board: Board, cause: str) -> Followup:
        message = f"its finalists were not timed again, as board {board.name} was lost each time. {cause}"
        return partial(self._trials.note, self._task, message)
