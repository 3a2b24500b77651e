"""From a task and a schedule to TVM's terms: an unscheduled function, and the trace that schedules it."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.kernels import cpu_direct, cpu_winograd, gpu_conv, join, sliding
from tunefarm.compiler.kernels.generic import apply_generic, generic_function
from tunefarm.compiler.loops.kernel_body import KernelBody
from tunefarm.core.device import Device
from tunefarm.core.errors import TunefarmError
from tunefarm.core.operands import Packing
from tunefarm.core.tuning import Schedule, Task

_Emit = Callable[[KernelBody, Any, Mapping[str, int]], None]

_ON_CPU: dict[str, _Emit] = {
    "direct": cpu_direct.emit,
    "winograd2": partial(cpu_winograd.emit, size=2),
    "winograd4": partial(cpu_winograd.emit, size=4),
    "depthwise": sliding.emit_cpu,
    "pool": sliding.emit_cpu,
    "copy": join.emit_cpu,
}
_ON_GPU: dict[str, _Emit] = {
    "gpu_direct": gpu_conv.emit_direct,
    "gpu_gemm": gpu_conv.emit_gemm,
    "gpu_winograd2": partial(gpu_conv.emit_winograd, size=2),
    "gpu_winograd4": partial(gpu_conv.emit_winograd, size=4),
    "gpu_depthwise": sliding.emit_gpu,
    "gpu_pool": sliding.emit_gpu,
    "gpu_copy": join.emit_gpu,
}

_generic_function = lru_cache(maxsize=64)(lambda task: generic_function(definition_of(task)))


@dataclass(frozen=True)
class Kernel:
    _function: tirx.PrimFunc
    packings: Mapping[str, Packing]
    """By the name of the task's argument."""
    _apply: Callable[[s_tir.Schedule], None]

    @property
    def function(self) -> tirx.PrimFunc:
        """Serial loops. For our own variants it already has the tile sizes, since the weights' layout depends on them.

        A copy each time, because a schedule rewrites nested blocks in place.
        """
        return s_tir.renew_defs(self._function)

    def scheduled(self) -> s_tir.Schedule:
        """Its `mod["main"]` is what gets compiled, and its `trace` leads there from `function`."""
        schedule = s_tir.Schedule(self.function, error_render_level="fast")
        self._apply(schedule)
        return schedule

    @property
    def hash(self) -> str:
        described = (tvm_ffi.structural_hash(self._function), sorted(self.packings.items()))
        return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def kernel_for(task: Task, schedule: Schedule, device: Device) -> Kernel:
    definition = definition_of(task)
    if definition.operator is None:
        return Kernel(_generic_function(task), {}, partial(apply_generic, knobs=schedule.knobs))
    emit = (_ON_GPU if device.gpu else _ON_CPU).get(schedule.variant)
    if emit is None:
        raise TunefarmError(f"{task.name} has no variant {schedule.variant} on {device.label}. Tune it again.")
    body = KernelBody(definition, device)
    emit(body, definition.operator, schedule.knobs)
    return Kernel(body.nest.function(list(body.buffers.values())), body.packings, body.nest.apply)
