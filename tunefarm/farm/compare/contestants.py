"""The engines that take part. Each is made ready once, and then timed turn by turn."""

import hashlib
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tunefarm.bundle import read_graph, read_inputs
from tunefarm.core.comparison import Engine
from tunefarm.core.errors import TunefarmError
from tunefarm.core.pairs import sample_of
from tunefarm.core.runner import Runner
from tunefarm.device.onboard.power import NO_ENERGY, energy_of
from tunefarm.device.peers import script, script_result
from tunefarm.farm.compare.same_board import SameBoard
from tunefarm.farm.tuning.pairing import turns_of
from tunefarm.models.for_peers import as_int8

WARM_S, TIMED_S = 0.5, 2
TIMING_ONLY = "It was not calibrated, so it shows int8's speed and nothing of its accuracy"
OWN_SCALES = "It has the file's own scales"
_PROGRAM_LIMIT_S = 900
_LEAST_RUNS, _MOST_RUNS = 2, 20_000


class DidNotRun(TunefarmError):
    """With the reason, for the engine's row."""


@dataclass(frozen=True)
class Turn:
    median_ms: float
    memory_bytes: int | None
    energy: Mapping[str, float | None]
    sample: float | None = None
    """Of the tuned bundle's gain over this engine, if the two could run in one process."""


@dataclass
class Contestant:
    engine: Engine
    precision: str = "float32"
    note: str = ""
    build_s: float | None = None
    turns: list[Turn] = field(default_factory=list)
    failed: bool = False

    def prepare(self, board: SameBoard) -> None:
        """Whatever must be done before any engine is timed."""

    def turn(self, runner: Runner) -> Turn:
        """Loads the model afresh. The first turn also reads the power rail."""
        raise DidNotRun(self.note)


@dataclass(kw_only=True)
class OurBundle(Contestant):
    folder: Path
    beside: Path | None = None
    """The tuned bundle, for the default one."""

    def turn(self, runner: Runner) -> Turn:
        inputs = read_inputs(read_graph(self.folder), None)
        frame_ms = self.turns[-1].median_ms if self.turns else min(runner.run_bundle(self.folder, inputs, 2).samples_ms)
        warming, timed = (
            min(_MOST_RUNS, math.floor(1000 * span_s / max(frame_ms, 1e-3))) for span_s in (WARM_S, TIMED_S)
        )
        ran = runner.run_bundle(self.folder, inputs, warming + max(_LEAST_RUNS, timed), energy=not self.turns)
        turn = Turn(statistics.median(ran.samples_ms[warming:]), ran.memory_bytes, ran.energy or NO_ENERGY)
        if not self.beside:
            return turn
        own, tuned = turns_of(
            runner, [self.folder, self.beside], inputs, 1000 * WARM_S, swapped=len(self.turns) % 2 == 1
        )
        return replace(turn, sample=sample_of(own.times_ms[:, 0], tuned.times_ms[:, 0]))


class ProgramFiles:
    """By the names that the program will see. They are hashed once, since a build is asked about every second."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        self.readers = {self.digests[name]: partial(bytes, data) for name, data in files.items()}


NO_FILES = ProgramFiles({})


def ask_with_files(runner: Runner, request: Mapping[str, Any], files: ProgramFiles) -> dict[str, Any]:
    """For the requests about other engines."""
    return runner.ask({**request, "files": files.digests}, (), files.readers).fields


def program_request(runner: Runner, program: str, arguments: Sequence[str], **more: object) -> dict[str, Any]:
    limits = {"limit_s": _PROGRAM_LIMIT_S, "on_gpu": runner.board.device.gpu is not None, "timed": True}
    return {"request": "run_program", "program": program, "arguments": list(arguments), **limits, **more}


def program_turn(answer: Mapping[str, Any], median_ms: float) -> Turn:
    return Turn(median_ms, answer["memory_bytes"] or None, energy_of(answer["idle_mw"], answer["busy_mw"], median_ms))


@dataclass(kw_only=True)
class OnnxRuntime(Contestant):
    model: bytes = field(repr=False)
    is_quantised: bool = False
    """The model has scales of its own."""
    _files: ProgramFiles = NO_FILES

    @property
    def _quantises(self) -> bool:
        return self.precision == "int8" and not self.is_quantised

    def prepare(self, board: SameBoard) -> None:
        model = as_int8(self.model) if self._quantises else self.model
        self._files = ProgramFiles({"peer.py": script("time_onnxruntime"), "model.onnx": model})

    def turn(self, runner: Runner) -> Turn:
        device = runner.board.device
        # Its CUDA provider computes quantised layers in float, which the float model's row shows at its best.
        on_gpu = bool(device.gpu) and not self._quantises
        settings = {"on_gpu": on_gpu, "threads": device.cpu.cores, "warm_s": WARM_S, "timed_s": TIMED_S}
        request = program_request(runner, "python", ["peer.py", json.dumps(settings)], energy=not self.turns)
        answer = ask_with_files(runner, request, self._files)
        found = script_result(answer)
        if "reason" in found:
            raise DidNotRun(f"ONNX Runtime did not run: {found['reason']}")
        self.note = f"ONNX Runtime {found['version']}, {self._how(found['place'] == 'cuda', bool(device.gpu))}"
        self.build_s = found["build_s"]
        return program_turn(answer, found["median_ms"])

    def _how(self, with_cuda: bool, has_gpu: bool) -> str:
        if self._quantises:
            why = ", as its CUDA provider has no int8 convolution" if has_gpu else ""
            return f"on the CPU{why}. Its own quantiser made the model. {TIMING_ONLY}"
        if with_cuda:
            return "with CUDA, which computes quantised layers in float" if self.is_quantised else "with CUDA"
        where = "on the CPU, as it has no CUDA" if has_gpu else "on the CPU"
        return f"{where}. {OWN_SCALES}" if self.is_quantised else where
