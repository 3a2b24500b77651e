"""Checking stored trials once more, on both of their task's inputs, before a job relies on them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from tunefarm.core.errors import HostFault, TunefarmError
from tunefarm.core.records import Job, Standing, Trial
from tunefarm.core.runner import UNTIMED, Board, Checks, Measurement
from tunefarm.core.tuning import Build, Outcome, Task
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.local import BuilderCrashed
from tunefarm.farm.fleet.admitted_board import AdmittedBoard
from tunefarm.farm.fleet.board_work import BoardWork, Followup
from tunefarm.farm.tuning import timing
from tunefarm.farm.tuning.pipeline import Pipeline
from tunefarm.store import standings
from tunefarm.store.database import Database
from tunefarm.store.events import log_event
from tunefarm.store.kernels import keep_code, kept_code

_TRIES = 10


class Verifier:
    def __init__(
        self,
        database: Database,
        job: Job,
        pipeline: Pipeline,
        checks: Mapping[Task, Checks],
        timeout_s: Callable[[Task], float],
    ) -> None:
        assert job.device is not None
        self._database, self._job, self._device = database, job, job.device
        self._pipeline, self._checks, self._timeout_s = pipeline, checks, timeout_s
        self._fastest: defaultdict[str, dict[int, tuple[float, Build]]] = defaultdict(dict)
        """By workload and trial, the builds that are likely to be challengers, so that they are not built twice."""

    def remember(self, trial: Trial, build: Build) -> None:
        assert trial.latency_ms is not None
        fastest = self._fastest[trial.workload]
        fastest[trial.id] = trial.latency_ms, build
        if len(fastest) > timing.MOST_ROUNDS + 1:
            del fastest[max(fastest, key=lambda trial_id: fastest[trial_id][0])]

    def flat_failure(self, task: Task, build: Build, board: AdmittedBoard) -> Measurement | None:
        request = self._checks[task].flat.request(build, UNTIMED, self._timeout_s(task))
        result = board.measure_confirmed(request)
        if result.outcome == Outcome.OK:
            return None
        return replace(result, error=f"On a bright, flat input: {result.error}")

    def verify(self, trials: Iterable[tuple[Task, Standing]]) -> dict[int, Build]:
        """By trial, those that pass. Their code is kept. A wrong one loses its standing, and any failure is noted."""
        passed: dict[int, Build] = {}
        for task, one in trials:
            check = partial(self._send, task, one.trial_id, passed)
            if remembered := self._fastest[task.workload].get(one.trial_id):
                check(remembered[1])
                continue
            if code := kept_code(self._database, one.trial_id):
                call = partial(calls.link_kept, code, self._device)
            else:
                call = partial(calls.build_candidate, task, one.schedule, self._device)
            self._pipeline.build(call, partial(self._built, task, one.trial_id, check))
        self._pipeline.drain()
        return passed

    def _built(self, task: Task, trial_id: int, check: Callable[[Build], None], future: Future[Build]) -> None:
        try:
            check(future.result())
        except TunefarmError as error:
            if isinstance(error, HostFault) and not isinstance(error, BuilderCrashed):
                raise
            self.note(task, f"trial {trial_id} is passed over, as it did not build. {error}")

    def _send(self, task: Task, trial_id: int, passed: dict[int, Build], build: Build) -> None:
        def check(board: AdmittedBoard) -> Followup:
            request = self._checks[task].varied.request(build, UNTIMED, self._timeout_s(task))
            result = board.measure_confirmed(request)
            failure = self.flat_failure(task, build, board) if result.outcome == Outcome.OK else result
            if not failure:
                with self._database.writing() as connection:
                    keep_code(connection, trial_id, build.code)
                return partial(passed.update, {trial_id: build})
            if failure.outcome == Outcome.WRONG_RESULT:
                standings.strike(self._database, trial_id)
            return partial(
                self.note, task, f"trial {trial_id} ended in {failure.outcome} when it ran again. {failure.error}"
            )

        def give_up(board: Board, cause: str) -> Followup:
            return partial(
                self.note, task, f"trial {trial_id} is passed over, as board {board.name} was lost each time. {cause}"
            )

        self._pipeline.measure(BoardWork(check, give_up, 2 * self._timeout_s(task), _TRIES))

    def note(self, task: Task, message: str) -> None:
        log_event(self._database, self._job.id, "note", f"{task.name}: {message}")
