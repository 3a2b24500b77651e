"""TensorRT as a contestant: its engine is built on the board, kept there, and timed by trtexec."""

import hashlib
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tunefarm.core.runner import Runner
from tunefarm.farm.compare import contestants, trtexec
from tunefarm.farm.compare.contestants import (
    NO_FILES,
    Contestant,
    DidNotRun,
    ProgramFiles,
    Turn,
    ask_with_files,
    program_request,
    program_turn,
)
from tunefarm.farm.compare.same_board import SameBoard
from tunefarm.models.for_peers import as_float16, as_int8
from tunefarm.target.limits import capability

_POLL_S = 1.0
_PROGRESS_S = 30.0
_MOST_STARTS = 2
_FIRST_WITH_TF32 = 80


def cancel_build(runner: Runner, key: str | None = None) -> bool:
    """With no key, whichever is running. A key's engine is dropped even if its build has ended."""
    return bool(ask_with_files(runner, {"request": "engine", "action": "cancel", "key": key}, NO_FILES)["cancelled"])


@dataclass(kw_only=True)
class TensorRt(Contestant):
    model: bytes = field(repr=False)
    is_quantised: bool = False
    """The model has scales of its own."""
    _release: trtexec.Release = (0, 0)
    _key: str = ""

    @property
    def _on_dla(self) -> bool:
        return self.engine == "tensorrt-dla"

    def prepare(self, board: SameBoard) -> None:
        banner = board.do(partial(self._run, ["--help"], timed=False))
        if (release := trtexec.release_of(banner["output"])) is None:
            said = trtexec.failure(banner["status"], banner["output"]) if banner["status"] else "it is older than 8.0"
            raise DidNotRun(f"trtexec names no TensorRT release: {said}")
        self._release, gpu = release, board.board.device.gpu
        with_tf32 = self.precision == "float32" and gpu and capability(gpu.arch) >= _FIRST_WITH_TF32
        self.note = f"TensorRT {release[0]}.{release[1]}{', which may round to TF32' if with_tf32 else ''}"
        if self._on_dla and release in trtexec.WITHOUT_DLA:
            raise DidNotRun(f"{self.note} cannot use a DLA.")
        arguments = trtexec.build_arguments(release, self.precision, self._on_dla)
        # An engine is tuned to its board's clocks, and loads only in the very release that built it.
        made_by = [board.board.device.key, trtexec.banner(banner["output"]), self.precision, arguments]
        self._key = hashlib.sha256(repr(made_by).encode() + self.model).hexdigest()
        ended = self._await_build(board, arguments, self._typed_model())
        if ended["status"] != 0:
            board.do(partial(cancel_build, key=self._key))
            raise DidNotRun(f"{self.note} did not build the model: {trtexec.failure(ended['status'], ended['output'])}")
        self.build_s = trtexec.build_s(ended["output"]) or ended["elapsed_s"]
        self.note = ". ".join([self.note, *self._remarks(ended["output"])])

    def _typed_model(self) -> bytes:
        if self._release < trtexec.STRONGLY_TYPED or self.is_quantised or self.precision == "float32":
            return self.model
        return as_float16(self.model) if self.precision == "float16" else as_int8(self.model, for_tensorrt=True)

    def _remarks(self, build_output: str) -> list[str]:
        remarks = [trtexec.placement(build_output)] if self._on_dla else []
        if self.precision == "int8":
            remarks.append(contestants.OWN_SCALES if self.is_quantised else contestants.TIMING_ONLY)
            if self._release >= trtexec.STRONGLY_TYPED and not self.is_quantised:
                remarks.append("Only its convolutions and products are int8, and the rest is float32")
        return remarks

    def turn(self, runner: Runner) -> Turn:
        arguments = trtexec.run_arguments(self._release, contestants.WARM_S, contestants.TIMED_S, self._on_dla)
        answer = self._run(arguments, runner, engine=self._key, energy=not self.turns)
        median_ms = trtexec.median_ms(answer["output"])
        if answer["status"] != 0 or median_ms is None:
            raise DidNotRun(
                f"{self.note} did not run its engine: {trtexec.failure(answer['status'], answer['output'])}"
            )
        return program_turn(answer, median_ms)

    def _run(self, arguments: list[str], runner: Runner, **more: object) -> dict[str, Any]:
        return self._ask(program_request(runner, "trtexec", arguments, **more), NO_FILES, runner)

    def _ask(self, request: dict[str, Any], files: ProgramFiles, runner: Runner) -> dict[str, Any]:
        answer = ask_with_files(runner, request, files)
        if "no_program" in answer:
            raise DidNotRun(f"{answer['no_program']}. On a Jetson, `sudo apt install tensorrt` brings it.")
        return answer

    def _await_build(self, board: SameBoard, arguments: list[str], model: bytes) -> dict[str, Any]:
        """Ctrl-C stops the build. Anything else leaves it running, for the next `compare` to find."""
        request = {"request": "engine", "action": "build", "key": self._key, "program": "trtexec"}
        look = partial(self._ask, {**request, "arguments": arguments}, ProgramFiles({trtexec.MODEL: model}))
        found: dict[str, Any] = {"state": "absent"}
        starts, shown_at = 0, -_PROGRESS_S
        try:
            while (found := board.do(look))["state"] != "ended":
                starts += found.get("started", False)
                if starts > _MOST_STARTS:
                    board.do(partial(cancel_build, key=self._key))
                    raise DidNotRun(f"The board went down in each build by {self.note}. Check its memory and supply.")
                if time.monotonic() - shown_at >= _PROGRESS_S:
                    board.say(self._progress(found))
                    shown_at = time.monotonic()
                time.sleep(_POLL_S)
        except KeyboardInterrupt:
            if found["state"] == "building":
                board.say("Stopping the build. Press Ctrl-C again to leave it running.")
                board.do(partial(cancel_build, key=self._key))
            raise
        return found

    def _progress(self, found: dict[str, Any]) -> str:
        if found["state"] != "building":
            return "Waiting for another TensorRT build on the board to end."
        minutes, seconds = divmod(round(found["elapsed_s"]), 60)
        engine = f"{self.precision} TensorRT engine{' for the DLA' if self._on_dla else ''}"
        doing = f"Building the {engine}, which can take an hour: {minutes}m {seconds:02}s."
        return f"{doing} {trtexec.last_message(found['output'])}".strip()
