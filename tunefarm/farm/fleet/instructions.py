"""Trying a GPU's special instructions on known answers. One that fails is done without."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

from tunefarm.compiler.variants.known_answers import trial_of
from tunefarm.core.device import Device
from tunefarm.core.errors import CompileError, Rejected
from tunefarm.core.precision import FORMATS, Precision
from tunefarm.core.runner import UNTIMED, Measurement, MeasureRequest
from tunefarm.core.tuning import Outcome
from tunefarm.farm.builders import calls
from tunefarm.target.instructions import Instruction, half_multiplier, instructions_of

_TIMEOUT_S = 20
_TRIES = 3
"""A try is counted before it is made, so an instruction that takes the board down runs out of them too."""


class InstructionTrials:
    """Remembers each board's results, so that its next lease costs nothing."""

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self._requests: dict[tuple[Device, Instruction], MeasureRequest | None] = {}
        self._tries = Counter[tuple[str, Device, Instruction]]()
        self._passed: set[tuple[str, Device, Instruction]] = set()
        self._lock = threading.Lock()

    def settled(
        self, board: str, device: Device, measure: Callable[[MeasureRequest], Measurement], builders: Executor
    ) -> Device:
        """Without each instruction that this precision's kernels would use and that fails on the board."""
        while device.gpu:
            used = [Instruction.CP_ASYNC, half_multiplier(device.gpu) if FORMATS[self._precision].is_narrow else None]
            works = partial(self._works, board, device, measure, builders)
            failed = next((each for each in instructions_of(device.gpu) if each in used and not works(each)), None)
            if failed is None:
                break
            device = replace(device, gpu=replace(device.gpu, failed=tuple(sorted((*device.gpu.failed, failed.value)))))
        return device

    def _works(
        self,
        board: str,
        device: Device,
        measure: Callable[[MeasureRequest], Measurement],
        builders: Executor,
        instruction: Instruction,
    ) -> bool:
        trial, request = (board, device, instruction), self._request(device, instruction, builders)
        while request and trial not in self._passed and self._tries[trial] < _TRIES:
            self._tries[trial] += 1
            if measure(request).outcome == Outcome.OK:
                self._passed.add(trial)
        return trial in self._passed

    def _request(self, device: Device, instruction: Instruction, builders: Executor) -> MeasureRequest | None:
        """None if the host's compiler refuses the instruction."""
        with self._lock:
            if (device, instruction) not in self._requests:
                task, schedule = trial_of(instruction)
                checks = builders.submit(calls.checks_of, task)
                try:
                    build = builders.submit(calls.build_candidate, task, schedule, device).result()
                    self._requests[device, instruction] = checks.result().varied.request(build, UNTIMED, _TIMEOUT_S)
                except (CompileError, Rejected):
                    self._requests[device, instruction] = None
            return self._requests[device, instruction]
