"""A candidate, from its knobs to a library that a board can load."""

import json
import time
from dataclasses import replace

import numpy as np
import tvm
from tvm import tirx

from tunefarm.compiler.binary.codegen import compile_kernel
from tunefarm.compiler.binary.link import link_library
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.loops.generic import generic_function
from tunefarm.compiler.reference import checks_of
from tunefarm.compiler.variants.registry import kernel_for, real_flops
from tunefarm.compiler.verdict import compiler_verdicts
from tunefarm.core.arrays import make, relative_error
from tunefarm.core.device import Device
from tunefarm.core.runner import Check
from tunefarm.core.tuning import Build, Schedule, Task


def build_candidate(task: Task, schedule: Schedule, device: Device) -> Build:
    """Raises Rejected if the device could not launch it, and CompileError if a compiler refuses it."""
    started = time.perf_counter()
    with compiler_verdicts():
        kernel = kernel_for(task, schedule, device)
        scheduled = kernel.scheduled()
    scheduled_at = time.perf_counter()
    code = compile_kernel(scheduled.mod["main"], task.kernel, device)
    code = replace(code, packings=kernel.packings, flops=real_flops(task, schedule, device))
    compiled_at = time.perf_counter()
    library = link_library([code], device.cpu)
    return Build(
        code,
        library,
        kernel.hash,
        json.dumps(scheduled.trace.as_json(), separators=(",", ":"), default=lambda literal: literal.value),
        {
            "schedule": scheduled_at - started,
            "codegen": compiled_at - scheduled_at,
            "link": time.perf_counter() - compiled_at,
        },
    )


def check_generic(task: Task) -> None:
    """Runs TVM's definition of a generic task on this machine. Raises InputError unless it matches the reference."""
    definition = definition_of(task)
    assert definition.origin is not None
    try:
        module, checks = tirx.build(generic_function(definition), "llvm"), checks_of(task)
        errors = [_error(module, check) for check in checks]
    except (MemoryError, OSError):
        raise
    except Exception as error:  # TVM's importer and ONNX Runtime raise every kind.
        lines = str(error).strip().splitlines() or [type(error).__name__]
        raise definition.origin.refusal(lines[0][:300]) from error
    for kind, check, off in zip(("varied", "bright, flat"), checks, errors, strict=True):
        if off > check.tolerance:
            raise definition.origin.refusal(
                f"on {kind} inputs, TVM's kernel for it differs from the reference by {off:.2g} of the largest value"
            )


def _error(module: tvm.runtime.Module, check: Check) -> float:
    inputs = [tvm.runtime.tensor(make(operand)) for operand in check.inputs.values()]
    outputs = [tvm.runtime.tensor(np.ones(output.shape, output.dtype)) for output in check.outputs]
    module["main"](*inputs, *outputs)
    results = [output.numpy() for output in outputs]
    return max(
        relative_error(result, np.frombuffer(expected.data, result.dtype))
        for result, expected in zip(results, check.expected, strict=True)
    )
