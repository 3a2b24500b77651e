"""The end of every job: the whole model is checked, and timed in turn with its default schedules, on one board."""

import math
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tunefarm.boards.session.profiling import profile_on_board
from tunefarm.core.arrays import Array, make, mean_error, relative_error
from tunefarm.core.errors import BoardLost, BoardRefused, OutOfRange, TunefarmError
from tunefarm.core.model_timing import ModelTiming, timed_alone, timed_in_turn
from tunefarm.core.program import SelfTest
from tunefarm.core.records import Job, Standing
from tunefarm.core.runner import Board
from tunefarm.core.tuning import Task
from tunefarm.farm.builders.local import Builders
from tunefarm.farm.fleet.board_work import BoardWork, Followup
from tunefarm.farm.fleet.drift import AdmittedBoard
from tunefarm.farm.tuning import timing
from tunefarm.farm.tuning.in_model import confirm
from tunefarm.farm.tuning.merging import forget_merges
from tunefarm.farm.tuning.pipeline import Pipeline
from tunefarm.farm.tuning.selection import Selection, same_code, sum_ms
from tunefarm.store import events, jobs, results
from tunefarm.store.database import Database
from tunefarm.store.measurements import keep_measurement

_TRIES = 10
_PROFILE_S = 0.3
_PROFILE_LIMIT_S = 60
_PROFILE_TRIES = 2


class _WrongOutput(TunefarmError):
    pass


def wrong_output(test: SelfTest, outputs: Mapping[str, Array]) -> str | None:
    for name, reference in test.outputs.items():
        if not (rounding := test.rounding.get(name)):
            if (error := relative_error(outputs[name], reference)) > test.tolerance:
                return f"output {name} is off by {error:.2g} of its largest value"
        elif rounding.limit:
            error = mean_error(outputs[name], reference, rounding.typical, rounding.unordered)
            if error > rounding.limit:
                return f"output {name} is off by {error:.2g}, where rounding explains at most {rounding.limit:.2g},"
    return None


@dataclass
class Turns:
    """One board's. They outlast a lease, so a lost link costs only the pair that it cut."""

    tuned_ms: list[float] = field(default_factory=list)
    default_ms: list[float] = field(default_factory=list)
    spent_s: float = 0.0


class InTurn:
    """Each turn loads its bundle afresh, so the luck of one process's memory shows as noise and not as a gain."""

    def __init__(
        self, tuned: Path, default: Path | None, test: SelfTest, kernels_ms: float, briefly: bool = False
    ) -> None:
        self._tuned, self._default, self._test, self._briefly = tuned, default, test, briefly
        self._inputs = {name: make(operand) for name, operand in test.inputs.items()}
        self._warming, self._timed = timing.runs_in_a_turn(kernels_ms)
        self._pair_s = timing.turns_limit_s(2, self._warming + self._timed, kernels_ms)
        self._by_board: defaultdict[str, Turns] = defaultdict(Turns)
        self._work = BoardWork(self._take_turns, self._give_up, self._pair_s, _TRIES)
        self._finished: Turns | None = None
        self.default_failure: str | None = None

    def run(self, pipeline: Pipeline) -> Turns:
        while self._finished is None:
            pipeline.measure(self._work)
            pipeline.drain()
        return self._finished

    def _take_turns(self, board: AdmittedBoard) -> Followup:
        turns = self._by_board[board.runner.board.identity]
        while True:
            started = time.monotonic()
            with board.quiet():
                tuned_ms, default_ms = self._turn_ms(board, self._tuned), self._default_turn_ms(board)
            turns.tuned_ms.append(tuned_ms)
            turns.default_ms += [default_ms] if default_ms else []
            took_s = time.monotonic() - started
            turns.spent_s += took_s
            self._work.strikes = board.health.losses = 0
            if timing.enough_turns(len(turns.tuned_ms), math.inf if self._briefly else turns.spent_s):
                self._finished = turns
            if self._finished or board.runner.lease_left_s() < max(self._pair_s, 2 * took_s):
                return lambda: None

    def _turn_ms(self, board: AdmittedBoard, folder: Path) -> float:
        result = board.runner.run_bundle(folder, self._inputs, self._warming + self._timed)
        if fault := wrong_output(self._test, result.outputs):
            raise _WrongOutput(f"{fault} on {board.runner.board.name}")
        return statistics.median(result.samples_ms[self._warming :])

    def _default_turn_ms(self, board: AdmittedBoard) -> float | None:
        if self._default is None or self.default_failure:
            return None
        try:
            return self._turn_ms(board, self._default)
        except (BoardLost, BoardRefused):
            raise
        except TunefarmError as error:
            self.default_failure = f"the model failed with its default schedules: {str(error).rstrip('.')}"
            return None

    def _give_up(self, board: Board, cause: str) -> Followup:
        raise TunefarmError(
            f"The whole model takes board {board.name} down each time: {cause} Check its memory and its power supply, "
            "then resume the job. The trials are kept."
        )


def _profile(folder: Path, pipeline: Pipeline, warnings: list[str]) -> dict[str, Any] | None:
    """For the report's roofline. A job does not fail for the want of it."""
    profiles: list[dict[str, Any]] = []

    def measure(board: AdmittedBoard) -> Followup:
        try:
            with board.quiet():
                profiles.append(profile_on_board(board.runner, folder, energy=False, span_s=_PROFILE_S))
        except (BoardLost, BoardRefused):
            raise
        except TunefarmError as error:
            return give_up(board.runner.board, str(error))
        return lambda: None

    def give_up(board: Board, cause: str) -> Followup:
        return partial(warnings.append, f"The model was not profiled on {board.name}. {cause}")

    pipeline.measure(BoardWork(measure, give_up, _PROFILE_LIMIT_S, _PROFILE_TRIES))
    pipeline.drain()
    return profiles[-1] if profiles else None


def _measure(selection: Selection, folder: Path, pipeline: Pipeline) -> tuple[ModelTiming, Path]:
    """The timing, and the bundle that it is of: the defaults', if the tuned one was slower."""
    tuned, default = selection.best(), selection.defaults()
    same = default is not None and same_code(default, tuned)
    bundles = {"tuned": tuned} if same or default is None else {"tuned": tuned, "default": default}
    test = selection.write({folder / name: kernels for name, kernels in bundles.items()})
    selection.warnings += filter(None, [test.caution])
    in_turn = InTurn(folder / "tuned", folder / "default" if "default" in bundles else None, test, sum_ms(tuned))
    turns = in_turn.run(pipeline)
    if failure := ("a default schedule does not work" if default is None else in_turn.default_failure):
        selection.warnings.append(f"There is no speed-up to report, since {failure}.")
    if same or failure:
        return timed_alone(turns.tuned_ms, same), folder / "tuned"
    measured = timed_in_turn(turns.tuned_ms, turns.default_ms)
    assert measured.default_model_ms is not None
    if measured.model_ms <= measured.default_model_ms:
        return measured, folder / "tuned"
    selection.warnings.append(
        f"The whole model took {measured.model_ms:.4g} ms with the tuned kernels and {measured.default_model_ms:.4g} "
        "with the defaults, so the job keeps the defaults."
    )
    return timed_alone(turns.default_ms, same_as_default=True), folder / "default"


def _keep_defaults(database: Database, job: Job, selection: Selection) -> Selection:
    layers = selection.unmerged
    layers.choose({task: result.default for task, result in layers.results.items()})
    layers.warnings = selection.warnings
    forget_merges(database, job)
    return layers


def _measure_briefly(selection: Selection, folder: Path, pipeline: Pipeline) -> ModelTiming:
    kernels = selection.best()
    test = selection.write({folder / "tuned": kernels})
    selection.warnings += filter(None, [test.caution])
    turns = InTurn(folder / "tuned", None, test, sum_ms(kernels), briefly=True).run(pipeline)
    return timed_alone(turns.tuned_ms, same_as_default=False)


def time_whole_model(
    database: Database,
    job: Job,
    pipeline: Pipeline,
    local: Builders,
    trials: int,
    shared: Mapping[Task, Standing],
    seeded: bool,
) -> None:
    """`local` builders can read the job's folder. `shared` winners stand, and are not compared with the defaults."""
    selection, folder = Selection(database, job, partial(pipeline.call_all, builders=local)), job.folder / "final-run"
    shutil.rmtree(folder, ignore_errors=True)
    selection.model = replace(selection.model, seeded=seeded)
    selection.choose(shared)
    try:
        if timing.worth_lineups(trials) and (note := confirm(selection, folder, pipeline)):
            events.log_event(database, job.id, "note", note)
        if shared:
            measured, profile = _measure_briefly(selection, folder, pipeline), None
        else:
            measured, bundle = _measure(selection, folder, pipeline)
            profile = _profile(bundle, pipeline, selection.warnings)
            if bundle == folder / "default":
                selection = _keep_defaults(database, job, selection)
    except _WrongOutput as error:
        message = f"Each kernel is right alone, but the whole model's {error}. Do not deploy it; please report this."
        jobs.set_wrong_output(database, job.id, message)
        raise TunefarmError(message) from error
    except OutOfRange as error:
        raise OutOfRange(f"The whole model cannot be timed, since even seeded inputs overflow it. {error}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    for warning in selection.warnings:
        events.log_event(database, job.id, "note", warning)
    keep_measurement(database, job.id, "profile", profile)
    results.finish(database, job.id, {task.workload: one for task, one in selection.results.items()}, measured)
    keep_measurement(database, job.id, "shared_winners", None)
