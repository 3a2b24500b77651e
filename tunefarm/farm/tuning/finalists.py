"""Timing a task's finalists again, in turn and on one board, before one of them is called best."""

import statistics
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from tunefarm.core.records import Standing
from tunefarm.core.runner import Timing
from tunefarm.core.tuning import Build, Outcome
from tunefarm.farm.builders import calls
from tunefarm.farm.fleet.board_work import BoardWork, Followup
from tunefarm.farm.fleet.drift import AdmittedBoard
from tunefarm.farm.tuning import timing
from tunefarm.farm.tuning.trial import Trials, build_failure, measured_code
from tunefarm.search.progress import LEADERS, TaskProgress
from tunefarm.store import standings


def _nothing(*_: object) -> Followup:
    return lambda: None


class Finalists:
    def __init__(self, trials: Trials, progress: TaskProgress) -> None:
        self._trials, self._task, self._space = trials, progress.task, progress.space
        self._builds: list[tuple[Standing, Build]] = []
        self._awaited = self._rounds = 0

    def start(self) -> None:
        finalists = self._finalists()
        self._rounds = timing.playoff_rounds(self._trials.job.settings, [one.latency_ms for one in finalists])
        for finalist in finalists if self._rounds else ():
            call = partial(calls.build_candidate, self._task, finalist.schedule, self._trials.device)
            self._trials.pipeline.build(call, partial(self._built, finalist))
            self._awaited += 1

    def _finalists(self) -> list[Standing]:
        job, workload = self._trials.job, self._task.workload
        with self._trials.database.reading() as connection:
            if standings.is_settled(connection, job, workload):
                return []
            found = standings.leaders(connection, job, workload, LEADERS)
            # The default always takes part, so that tuning never makes a task slower.
            default = standings.baseline(connection, job, workload)
        distinct = {one.schedule.hash: one for one in (*found, default) if one}
        return [one for one in distinct.values() if self._space.adapt(one.schedule) == one.schedule]

    def _built(self, finalist: Standing, future: Future[Build]) -> None:
        if error := future.exception():
            build_failure(error)
        elif future.result().variant_hash == finalist.variant_hash:
            self._builds.append((finalist, future.result()))
        self._awaited -= 1
        if not self._awaited and len(self._builds) > 1:
            timeout_s = 2 * self._trials.timeout_s(self._task)
            self._trials.pipeline.measure(BoardWork(self._time_in_turn, _nothing, timeout_s, tries=10))

    def _time_in_turn(self, bench: AdmittedBoard) -> Followup:
        how = Timing(1, 2 * self._trials.job.settings.min_sample_ms)
        requests = [self._trials.request(self._task, build, how) for _, build in self._builds]
        bench.check_drift()
        drift = bench.health.drift
        rounds = [[bench.measure(request) for request in requests] for _ in range(self._rounds)]
        results = []
        for (finalist, build), timings in zip(self._builds, zip(*rounds, strict=True), strict=True):
            samples_ms: Sequence[float] = [sample for one in timings for sample in one.samples_ms]
            sound = all(one.outcome == Outcome.OK for one in timings)
            latency_ms = statistics.median(samples_ms) / drift if sound else None
            code = measured_code(build, timings[0])
            results.append(standings.Retiming(finalist.trial_id, samples_ms, latency_ms, code))
        trials = self._trials
        standings.record_playoff(
            trials.database, trials.job, self._task.workload, bench.runner.board.identity, drift, results
        )
        return _nothing()
