"""Admitting a board: it must give the known answer to a kernel built for it, by the best route that it takes."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace

from tunefarm.compiler.cuda.toolchains import routes_for
from tunefarm.compiler.graph.known_answer import known_answer_task
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.device import Device
from tunefarm.core.errors import BoardRefused, HostFault, TunefarmError
from tunefarm.core.runner import Checks, Measurement, MeasureRequest, Timing
from tunefarm.core.tuning import Build, KernelCode, Outcome
from tunefarm.farm.builders import calls

_TIMING = Timing(samples=3, min_sample_ms=3)
_TIMEOUT_S = 20


@dataclass(frozen=True)
class Admitted:
    device: Device
    """With the route that worked."""
    code: KernelCode
    """The known-answer kernel, as today's compiler makes it."""


class Admission:
    """Keeps what it has built, so that a board's next lease costs one short run."""

    def __init__(self, builders: Executor) -> None:
        self.builders = builders
        self._built: dict[Device, tuple[Build, Checks]] = {}
        self._libraries: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def admit(
        self,
        device: Device,
        measure: Callable[[MeasureRequest], Measurement],
        wanted: Device | None = None,
    ) -> Admitted:
        """With `wanted`, the board must be of that class, by that route."""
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
            result = measure(checks.varied.request(build, _TIMING, _TIMEOUT_S))
            if result.outcome == Outcome.OK:
                return Admitted(routed, build.code)
            failures.append(f"{route}, it ended in {result.outcome}: {result.error}")
        # Waiting for another board cannot help a host that compiles nothing.
        kind = BoardRefused if reached_the_board else HostFault
        raise kind(f"The known-answer kernel failed: {'; '.join(failures)}") from cause

    def request_for(self, code: KernelCode, device: Device) -> MeasureRequest:
        """For a known-answer kernel of any release, on a device that has been admitted."""
        build, checks = self._build(device)
        with self._lock:
            if code.hash not in self._libraries:
                self._libraries[code.hash] = self.builders.submit(calls.link_kept, code, device).result().library
        return checks.varied.request(replace(build, code=code, library=self._libraries[code.hash]), _TIMING, _TIMEOUT_S)

    def _build(self, device: Device) -> tuple[Build, Checks]:
        with self._lock:
            if device not in self._built:
                task = known_answer_task()
                checks = self.builders.submit(calls.checks_of, task)
                schedule = space_for(task, device).default()
                build = self.builders.submit(calls.build_candidate, task, schedule, device).result()
                self._built[device], self._libraries[build.code.hash] = (build, checks.result()), build.library
            return self._built[device]


def _routed(device: Device, wanted: Device | None) -> list[Device]:
    options = [device]
    if device.gpu:
        routes = [wanted.gpu.route] if wanted and wanted.gpu else routes_for(device.gpu)
        options = [replace(device, gpu=replace(device.gpu, route=route)) for route in routes]
    if wanted and (differences := options[0].differences(wanted)):
        raise BoardRefused(
            f"It is not of this job's class: {'; '.join(differences)}. Give it a key of its own, "
            "or move the job to it with `tunefarm resume --retarget`."
        )
    return options
