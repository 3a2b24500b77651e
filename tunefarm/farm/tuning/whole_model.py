"""The end of every job: one checked, timed run of the whole model on a board."""

import shutil
import statistics
from functools import partial

from tunefarm.core.arrays import TOLERANCE, make, relative_error
from tunefarm.core.errors import TunefarmError
from tunefarm.core.records import Job
from tunefarm.core.runner import Board
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.local import Builders
from tunefarm.farm.fleet.board_work import BoardWork, Followup
from tunefarm.farm.fleet.drift import AdmittedBoard
from tunefarm.farm.tuning.pipeline import Pipeline
from tunefarm.farm.tuning.selection import Selection
from tunefarm.store import events, jobs
from tunefarm.store.database import Database

_TIMING_MS = 1000
_MOST_RUNS = 20
_TRANSFER_S = 60


def run_whole_model(database: Database, job: Job, pipeline: Pipeline, local: Builders) -> None:
    """`local` builders can read the job's folder."""
    selection = Selection(database, job, partial(pipeline.call_all, builders=local))
    for warning in selection.warnings:
        events.log_event(database, job.id, "note", warning)
    kernels_ms = sum(task.weight * (selection.kernels[task.kernel].latency_ms or 0) for task in selection.tasks)
    repeat = max(1, min(_MOST_RUNS, int(_TIMING_MS / (kernels_ms or 1))))
    folder = job.folder / "final-run"
    shutil.rmtree(folder, ignore_errors=True)
    (test,) = pipeline.call_all([partial(calls.write_bundle, selection.order(None), folder)], local)
    inputs = {name: make(operand) for name, operand in test.inputs.items()}

    def run(bench: AdmittedBoard) -> Followup:
        with bench.quiet():
            result = bench.runner.run_bundle(folder, inputs, repeat)
        for name, reference in test.outputs.items():
            if (error := relative_error(result.outputs[name], reference)) > TOLERANCE:
                raise TunefarmError(
                    f"Each kernel is right alone, but the whole model's output {name} is off by {error:.2g} of its "
                    f"largest value on {bench.runner.board.name}. Do not deploy it; please report this."
                )
        return partial(jobs.set_model_ms, database, job.id, statistics.median(result.samples_ms))

    def give_up(board: Board, cause: str) -> Followup:
        raise TunefarmError(
            f"The whole model takes board {board.name} down each time: {cause} Check its memory and its power supply, "
            "then resume the job. The trials are kept."
        )

    try:
        pipeline.measure(BoardWork(run, give_up, _TRANSFER_S + 2 * (repeat + 1) * kernels_ms / 1000, tries=10))
        pipeline.drain()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
