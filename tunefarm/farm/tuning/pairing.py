"""Timing two whole models in turn. Each sample is a process of its own, on whichever of a job's boards is free."""

import json
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tunefarm.compiler.graph.plan import Plan, read_plan
from tunefarm.core.arrays import Array, make, mean_error, relative_error
from tunefarm.core.errors import BoardLost, BoardRefused, HostFault, TunefarmError, Untrusted
from tunefarm.core.program import ChosenKernel, SelfTest
from tunefarm.core.records import Job
from tunefarm.core.runner import Board, Runner, Turns
from tunefarm.core.tuning import Task
from tunefarm.farm.builders import calls
from tunefarm.farm.fleet.admitted_board import AdmittedBoard
from tunefarm.farm.fleet.board_work import BoardWork, Followup, raising
from tunefarm.farm.tuning import timing
from tunefarm.farm.tuning.kernels import CallAll, job_model
from tunefarm.farm.tuning.pipeline import Pipeline
from tunefarm.store.database import Database
from tunefarm.store.events import note_once

Kernels = Mapping[Task, ChosenKernel]

_TRIES = 10
_MEMORY_OVER_BUNDLES = 2
_SEEDED = (
    "The job's boards are stock TVM servers, so the whole model is timed and checked there with seeded weights. "
    "For a check with your own, use the agent or --trust-stock-servers."
)


class WrongOutput(TunefarmError):
    pass


def wrong_output(test: SelfTest, outputs: Mapping[str, Array]) -> str | None:
    for name, reference in test.outputs.items():
        if not (rounding := test.rounding.get(name)):
            if (error := relative_error(outputs[name], reference)) > test.tolerance:
                return f"output {name} is off by {error:.2g} of its largest value"
        elif rounding.limit:
            error = mean_error(outputs[name], reference, rounding.typical, rounding.unordered, rounding.part_values)
            if error > rounding.limit:
                return f"output {name} is off by {error:.2g}, where rounding explains at most {rounding.limit:.2g},"
    return None


def turns_of(
    runner: Runner,
    folders: Sequence[Path],
    inputs: Mapping[str, Array],
    span_ms: float,
    *,
    swapped: bool,
    each_call: bool = False,
) -> list[Turns]:
    """Every other sample should be `swapped`, since being loaded first may help a bundle or harm it."""
    order = -1 if swapped else 1
    needed_bytes = sum(json.loads((one / "graph.json").read_text())["memory"]["bytes"] for one in folders)
    if _MEMORY_OVER_BUNDLES * needed_bytes <= (runner.board.device.memory_bytes or np.inf):
        return runner.take_turns(folders[::order], inputs, span_ms, each_call)[::order]
    # They do not fit together, so each has one long turn.
    apart = [runner.take_turns([folder], inputs, span_ms, each_call)[0] for folder in folders[::order]]
    return [replace(one, times_ms=np.median(one.times_ms, axis=0, keepdims=True)) for one in apart[::order]]


class Sample(NamedTuple):
    board: str
    times_ms: list[Array]
    """For each model, a row for each turn, with the model's time or with each call's."""
    took_s: float


Enough = Callable[[list[Sample], float], bool]
"""Is given the samples so far, and the seconds that they took."""


def enough_samples(enough: Enough, take: Callable[[int], Sample]) -> list[Sample]:
    """`take` is given each sample's number. The first one's time does not count, since it also sends the bundles."""
    samples = [take(0)]
    while not enough(samples, sum(one.took_s for one in samples[1:])):
        samples.append(take(len(samples)))
    return samples


@dataclass(frozen=True)
class Pair:
    """The bundles of one model or two, and how to sample them."""

    folders: Sequence[Path]
    inputs: Mapping[str, Array]
    model_ms: float
    each_call: bool = False
    tests: Sequence[SelfTest] = ()
    """For each bundle, or none. They differ only where the models keep other layers in float32."""

    def sample(self, runner: Runner, number: int) -> Sample:
        started = time.monotonic()
        span_ms = timing.sample_span_ms(self.model_ms)
        turns = turns_of(runner, self.folders, self.inputs, span_ms, swapped=number % 2 == 1, each_call=self.each_call)
        for test, one in zip(self.tests, turns, strict=False):
            if test.inputs == self.tests[0].inputs and (fault := wrong_output(test, one.outputs)):
                raise WrongOutput(f"{fault} on {runner.board.name}")
        return Sample(runner.board.identity, [one.times_ms for one in turns], time.monotonic() - started)


class WholeModels:
    """Writes a job's bundles as they are needed, and samples them."""

    def __init__(self, database: Database, job: Job, pipeline: Pipeline, call_all: CallAll) -> None:
        """`call_all` has builders that can read the job's folder."""
        self._database, self._job, self._pipeline, self._call_all = database, job, pipeline, call_all
        self._folder = job.folder / "final-run"
        self._seeded = False
        self._tests: dict[Path, SelfTest] = {}

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def sample(
        self, models: Sequence[Kernels], enough: Enough, plans: Sequence[Plan] = (), each_call: bool = False
    ) -> list[Sample]:
        """The weights are seeded from the moment that no board may have the user's."""
        if self._pipeline.has_only_untrusted_boards():
            self._seed()
        try:
            return enough_samples(enough, partial(self._take, self.pair(models, plans, each_call)))
        except Untrusted:
            self._seed()
            return enough_samples(enough, partial(self._take, self.pair(models, plans, each_call)))

    def pair(self, models: Sequence[Kernels], plans: Sequence[Plan] = (), each_call: bool = False) -> Pair:
        """`plans` are in place of the job's stored one. Only the bundles of the latest pair stay on the disk."""
        source = replace(job_model(self._database, self._job), seeded=self._seeded)
        sides = list(zip(models, plans or [read_plan(source.plan)] * len(models), strict=True))
        folders = [self._folder / self._name(kernels, plan) for kernels, plan in sides]
        for old in set(self._folder.glob("*")) - set(folders):
            shutil.rmtree(old)
            self._tests.pop(old, None)
        new = {folder: side for folder, side in zip(folders, sides, strict=True) if folder not in self._tests}
        writes = [
            partial(calls.write_bundle, replace(source, plan=plan.to_json()), kernels, None, folder)
            for folder, (kernels, plan) in new.items()
        ]
        try:
            self._tests.update(zip(new, self._call_all(writes), strict=True))
        except TunefarmError as error:
            # Their code has run, so it is the host's fault if they cannot be made.
            if type(error) is TunefarmError:
                raise HostFault(str(error)) from error
            raise
        model_ms = sum(task.calls * (kernel.latency_ms or 0) for task, kernel in models[0].items())
        tests = [self._tests[folder] for folder in folders]
        inputs = {name: make(operand) for name, operand in tests[0].inputs.items()}
        return Pair(folders, inputs, model_ms, each_call, tests)

    def _name(self, kernels: Kernels, plan: Plan) -> str:
        return f"{hash((self._seeded, plan.kept, *sorted(kernel.code.hash for kernel in kernels.values()))):x}"

    def _seed(self) -> None:
        self._seeded = True
        note_once(self._database, self._job.id, _SEEDED)

    def _take(self, pair: Pair, number: int) -> Sample:
        """A sample that a lost link cuts short is taken again, and spends nothing."""
        taken: list[Sample] = []

        def run(board: AdmittedBoard) -> Followup:
            try:
                with board.quiet():
                    return partial(taken.append, pair.sample(board.runner, number))
            except (BoardLost, BoardRefused):
                raise
            except TunefarmError as error:
                return raising(error)

        self._pipeline.measure(BoardWork(run, _give_up, timing.sample_limit_s(pair.model_ms), _TRIES))
        self._pipeline.drain()
        return taken[0]


def _give_up(board: Board, cause: str) -> Followup:
    message = (
        f"The whole model takes board {board.name} down each time: {cause} Check its memory and its power supply, "
        "then resume the job. The trials are kept."
    )
    return raising(TunefarmError(message))
