"""Admitting a board: it must give the known answer to a kernel built for it, by the best route that it takes."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from onnx import TensorProto, helper, numpy_helper, shape_inference

from tunefarm.compiler.cuda.toolchains import routes_for
from tunefarm.compiler.spaces import space_for
from tunefarm.compiler.tasks import find_tasks
from tunefarm.core.device import Device
from tunefarm.core.errors import BoardRefused, TunefarmError
from tunefarm.core.model import Model
from tunefarm.core.runner import Measurement, MeasureRequest, Timing
from tunefarm.core.tuning import Outcome, Task
from tunefarm.farm.builders import calls

_TIMING = Timing(samples=3, min_sample_ms=3)
_TIMEOUT_S = 20


@dataclass(frozen=True)
class Admitted:
    device: Device
    """With the route that worked."""
    reference: MeasureRequest
    """The known-answer kernel, which is timed again later to follow the board's drift."""
    reference_hash: str


@cache
def reference_task() -> Task:
    """A convolution that is large enough to feel the clock, and small enough to time in a few milliseconds."""
    shape = [1, 64, 32, 32]
    weight = numpy_helper.from_array(np.ones((64, 64, 3, 3), np.float32), "weight")
    node = helper.make_node("Conv", ["input", "weight"], ["output"], kernel_shape=[3, 3], pads=[1, 1, 1, 1])
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in ("input", "output")]
    graph = helper.make_graph([node], "reference", ports[0], ports[1], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (task,) = find_tasks(Model("reference", shape_inference.infer_shapes(model).SerializeToString(), False))
    return task


class Admission:
    """Keeps what it has built, so that a board's next lease costs one short run."""

    def __init__(self, builders: Executor) -> None:
        self._builders = builders
        self._built: dict[Device, Admitted] = {}
        self._lock = threading.Lock()

    def admit(
        self,
        device: Device,
        measure: Callable[[MeasureRequest], Measurement],
        wanted: Device | None = None,
    ) -> Admitted:
        """With `wanted`, the board must be of that class, by that route."""
        failures, reached_the_board = [], False
        for routed in _routed(device, wanted):
            route = f"by the {routed.gpu.route} route" if routed.gpu else "for its CPU"
            try:
                admitted = self._build(routed)
            except TunefarmError as error:
                failures.append(f"{route}, it did not compile: {error}")
                continue
            reached_the_board = True
            result = measure(admitted.reference)
            if result.outcome == Outcome.OK:
                return admitted
            failures.append(f"{route}, it ended in {result.outcome}: {result.error}")
        # Waiting for another board cannot help a host that compiles nothing.
        kind = BoardRefused if reached_the_board else TunefarmError
        raise kind(f"The known-answer kernel failed: {'; '.join(failures)}")

    def _build(self, device: Device) -> Admitted:
        with self._lock:
            if device not in self._built:
                task = reference_task()
                expected = self._builders.submit(calls.expected_outputs, task)
                schedule = space_for(task, device).default()
                built = self._builders.submit(calls.build_candidate, task, schedule, device).result()
                request = MeasureRequest(
                    built.library, task.kernel, built.inputs, built.outputs, expected.result(), _TIMING, _TIMEOUT_S
                )
                self._built[device] = Admitted(device, request, built.code_hash)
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
