"""Timing close finalists inside the whole model, where a kernel finds its input as its neighbours left it."""

import json
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from tunefarm.core.arrays import make
from tunefarm.core.errors import BoardLost, BoardRefused, TunefarmError
from tunefarm.core.program import SelfTest
from tunefarm.core.runner import Board
from tunefarm.core.tuning import Task
from tunefarm.farm.fleet.board_work import BoardWork, Followup
from tunefarm.farm.fleet.drift import AdmittedBoard
from tunefarm.farm.tuning import timing
from tunefarm.farm.tuning.lineups import MOST_LINEUPS, lineups, winners
from tunefarm.farm.tuning.pipeline import Pipeline
from tunefarm.farm.tuning.selection import Selection, sum_ms

_BOARD_KEEPS_BYTES = 384 << 20
"""Of bundles. More would be sent again for every turn."""
_TRIES = 3


def _called_kernels(folder: Path) -> list[str]:
    return [call["kernel"] for call in json.loads((folder / "graph.json").read_text())["calls"]]


class _Rounds:
    """A round profiles each bundle once, on one board. Whatever goes wrong costs only the contest."""

    def __init__(self, folders: Sequence[Path], test: SelfTest, kernels_ms: float) -> None:
        self._folders = folders
        self._inputs = {name: make(operand) for name, operand in test.inputs.items()}
        self._warming, self._profiled = timing.runs_in_a_lineup(kernels_ms)
        self._round_s = timing.turns_limit_s(len(folders), self._warming + 2 * self._profiled, kernels_ms)
        self._spent_s = 0.0
        self.times_ms: list[list[list[float]]] = []
        self.failure: str | None = None

    def run(self, pipeline: Pipeline) -> None:
        work = BoardWork(self._take_rounds, self._give_up, self._round_s, _TRIES)
        while not self._over():
            pipeline.measure(work)
            pipeline.drain()

    def _over(self) -> bool:
        return bool(self.failure) or timing.enough_rounds(len(self.times_ms), self._spent_s)

    def _take_rounds(self, board: AdmittedBoard) -> Followup:
        while True:
            started = time.monotonic()
            try:
                with board.quiet():
                    self.times_ms.append([self._turn_ms(board, folder) for folder in self._folders])
            except (BoardLost, BoardRefused):
                raise
            except TunefarmError as error:
                return self._give_up(board.runner.board, str(error))
            self._spent_s += time.monotonic() - started
            if self._over() or board.runner.lease_left_s() < self._round_s:
                return lambda: None

    def _turn_ms(self, board: AdmittedBoard, folder: Path) -> list[float]:
        profile = board.runner.run_bundle(folder, self._inputs, self._warming, profile=self._profiled).profile
        assert profile is not None
        return [call["ms"] for call in profile["calls"]]

    def _give_up(self, board: Board, cause: str) -> Followup:
        self.failure = f"on {board.name}. {cause}"
        return lambda: None


def profile_in_turn(
    folders: Sequence[Path], test: SelfTest, kernels_ms: float, pipeline: Pipeline
) -> tuple[list[list[list[float]]], str | None]:
    """Each call's time, by round and bundle; or none, and where and why that failed."""
    rounds = _Rounds(folders, test, kernels_ms)
    rounds.run(pipeline)
    return [] if rounds.failure else rounds.times_ms, rounds.failure


def confirm(selection: Selection, folder: Path, pipeline: Pipeline) -> str | None:
    """Changes the selection where a finalist is clearly faster in the model. Gives a note on what came of it."""
    best = selection.kernels({task: result.best for task, result in selection.results.items()})
    affordable = min(MOST_LINEUPS, max(1, _BOARD_KEEPS_BYTES // max(1, selection.weight_bytes(best))))
    rivals = selection.contenders(affordable)
    contested = sum(len(listed) > 1 for listed in rivals.values())
    if not contested or len(rivals) < len(best):
        return None
    bundles = {folder / f"lineup{number}": selection.kernels(one) for number, one in enumerate(lineups(rivals))}
    test = selection.write(bundles)
    rounds_ms, failure = profile_in_turn(list(bundles), test, sum_ms(best), pipeline)
    called = _called_kernels(next(iter(bundles)))
    for path in bundles:
        shutil.rmtree(path)
    if failure:
        return f"The finalists were not compared inside the whole model {failure}"

    def by_task(calls_ms: list[float]) -> dict[Task, float]:
        timed = list(zip(called, calls_ms, strict=True))
        return {task: sum(ms for kernel, ms in timed if kernel == task.kernel) for task in rivals}

    chosen = winners(rivals, [list(map(by_task, turns)) for turns in rounds_ms])
    selection.choose(chosen)
    changed = sum(chosen[task] != listed[0] for task, listed in rivals.items())
    tasks = "1 task" if contested == 1 else f"{contested} tasks"
    return f"{tasks} had close finalists. Inside the whole model, another one was faster in {changed}."
