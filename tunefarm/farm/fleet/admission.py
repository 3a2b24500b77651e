"""Admitting a board: it must give the known answer to a kernel built for it, by the best route that it takes."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace

from tunefarm.compiler.cuda.toolchains import routes_for
from tunefarm.compiler.graph.known_answer import known_answer_task
from tunefarm.compiler.variants.known_answers import plain_schedule
from tunefarm.core.device import Device
from tunefarm.core.errors import BoardRefused, HostFault, TunefarmError
from tunefarm.core.precision import Precision
from tunefarm.core.runner import UNTIMED, Checks, Measurement, MeasureRequest
from tunefarm.core.tuning import Build, Outcome
from tunefarm.farm.builders import calls
from tunefarm.farm.fleet.instructions import InstructionTrials

_TIMEOUT_S = 20


@dataclass(frozen=True)
class Admitted:
    device: Device
    """With the route that worked, and without the instructions that did not."""
    known_answer: MeasureRequest


class Admission:
    """Keeps what it has built, so that a board's next lease costs one short run."""

    def __init__(self, builders: Executor, precision: Precision = "float32") -> None:
        self.builders, self._instructions = builders, InstructionTrials(precision)
        self._built: dict[Device, tuple[Build, Checks]] = {}
        self._lock = threading.Lock()

    def admit(
        self,
        device: Device,
        measure: Callable[[MeasureRequest], Measurement],
        wanted: Device | None = None,
        board: str = "",
    ) -> Admitted:
        """With `wanted`, the board must be of that class, by that route. `board` is its identity."""
        failures, reached_the_board, cause = [], False, None
        for routed in _routed(device, wanted):
            route = f"by the {routed.gpu.route} route" if routed.gpu else "for its CPU"
            try:
                build, checks = self._build(routed)
            except TunefarmError as error:
                failures.append(f"{route}, it did not compile: {error}")
                cause = error
                continue
            reached_the_board = True
            request = checks.varied.request(build, UNTIMED, _TIMEOUT_S)
            result = measure(request)
            if result.outcome == Outcome.OK:
                settled = self._instructions.settled(board, routed, measure, self.builders)
                return Admitted(_of_class(settled, wanted), request)
            failures.append(f"{route}, it ended in {result.outcome}: {result.error}")
        # Waiting for another board cannot help a host that compiles nothing.
        kind = BoardRefused if reached_the_board else HostFault
        raise kind(f"The known-answer kernel failed: {'; '.join(failures)}") from cause

    def _build(self, device: Device) -> tuple[Build, Checks]:
        with self._lock:
            if device not in self._built:
                task = known_answer_task()
                checks = self.builders.submit(calls.checks_of, task)
                schedule = plain_schedule(device)
                build = self.builders.submit(calls.build_candidate, task, schedule, device).result()
                self._built[device] = build, checks.result()
            return self._built[device]


def _routed(device: Device, wanted: Device | None) -> list[Device]:
    if device.gpu and not wanted:
        return [replace(device, gpu=replace(device.gpu, route=route)) for route in routes_for(device.gpu)]
    if device.gpu and wanted and wanted.gpu:
        device = replace(device, gpu=replace(device.gpu, route=wanted.gpu.route, failed=wanted.gpu.failed))
    return [_of_class(device, wanted)]


def _of_class(device: Device, wanted: Device | None) -> Device:
    if not wanted:
        return device
    device = device.using(wanted.cpu.mattr)
    if differences := device.differences(wanted):
        raise BoardRefused(
            f"It is not of this job's class: {'; '.join(differences)}. Give it a key of its own, "
            "or move the job to it with `tunefarm resume --retarget`."
        )
    return device
