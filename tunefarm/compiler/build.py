"""A candidate, from its decisions to a library that a board can load."""

import hashlib
import json
import math
import time
from collections.abc import Iterable
from dataclasses import replace

from tvm import tirx

from tunefarm.compiler.binary.codegen import compile_kernel
from tunefarm.compiler.binary.link import link_library
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.onnx_form import kernel_shape, plain_operands
from tunefarm.compiler.kernels.generic import generic_function
from tunefarm.compiler.kernels.variants import Kernel, kernel_for
from tunefarm.compiler.reference import expected_outputs
from tunefarm.core.device import Device
from tunefarm.core.operands import Operand, TensorType
from tunefarm.core.tuning import Build, Schedule, Task


def build_candidate(task: Task, schedule: Schedule, device: Device) -> Build:
    """Raises Rejected for a candidate that the device could not launch."""
    definition, started = definition_of(task), time.perf_counter()
    kernel = kernel_for(task, schedule, device)
    scheduled = kernel.scheduled()
    scheduled_at = time.perf_counter()
    code = compile_kernel(scheduled.mod["main"], task.kernel, device)
    compiled_at = time.perf_counter()
    library = link_library([code], device.cpu)
    return Build(
        code,
        library,
        _operands(task, kernel),
        tuple(TensorType(kernel_shape(definition, output), output.dtype) for output in definition.outputs),
        kernel.hash,
        json.dumps(scheduled.trace.as_json(), separators=(",", ":"), default=lambda literal: literal.value),
        hashlib.sha256(code.host_object + (code.device.code if code.device else b"")).hexdigest(),
        {
            "schedule": scheduled_at - started,
            "codegen": compiled_at - scheduled_at,
            "link": time.perf_counter() - compiled_at,
        },
    )


def variant_hash(task: Task, schedule: Schedule, device: Device) -> str:
    """`Build.variant_hash` without the build. It changes with the unscheduled function and the weights' layout."""
    return kernel_for(task, schedule, device).hash


def check_tasks(tasks: Iterable[Task]) -> None:
    """Raises InputError for the first node that TVM cannot compile, or that ONNX Runtime cannot check."""
    for task in tasks:
        origin = definition_of(task).origin
        if origin is None:
            continue
        try:
            tirx.build(generic_function(definition_of(task)), {"kind": "llvm", "opt-level": 0})
            expected_outputs(task)
        except Exception as error:  # TVM's importer and ONNX Runtime raise every kind.
            lines = str(error).strip().splitlines() or [type(error).__name__]
            raise origin.refusal(lines[0][:300]) from error


def _operands(task: Task, kernel: Kernel) -> tuple[Operand, ...]:
    definition, operands = definition_of(task), []
    for argument, operand in zip(definition.inputs, plain_operands(definition), strict=True):
        if packing := kernel.packings.get(argument.name):
            operand = replace(operand, shape=(math.prod(axis.size for axis in packing.axes),), packing=packing)
        operands.append(operand)
    return tuple(operands)
