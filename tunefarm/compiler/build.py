"""A candidate, from its knobs to a library that a board can load."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import tvm
from tvm import tirx

from tunefarm.compiler.binary.codegen import generate_kernel
from tunefarm.compiler.binary.link import link_library
from tunefarm.compiler.binary.range_checks import with_range_checks
from tunefarm.compiler.cuda.routes import compile_device_code
from tunefarm.compiler.graph.definition import Origin, definition_of
from tunefarm.compiler.loops.generic import generic_function
from tunefarm.compiler.loops.operators.call import Unsupported
from tunefarm.compiler.reference import checks_of
from tunefarm.compiler.variants.registry import kernel_for, real_flops
from tunefarm.compiler.verdict import compiler_verdicts
from tunefarm.core.arrays import make, relative_error
from tunefarm.core.device import Device
from tunefarm.core.refusals import shapes_text
from tunefarm.core.runner import Check
from tunefarm.core.tuning import Build, Schedule, Task


def build_candidate(task: Task, schedule: Schedule, device: Device) -> Build:
    """Raises Rejected if the device could not launch it, and CompileError if a compiler refuses it."""
    started = time.perf_counter()
    with compiler_verdicts():
        kernel = kernel_for(task, schedule, device)
        scheduled = kernel.scheduled()
    scheduled_at = time.perf_counter()
    code = generate_kernel(scheduled.mod["main"], task.kernel, device)
    code = compile_device_code(with_range_checks(code, definition_of(task), device.gpu), device.gpu)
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
    """Runs a generic task's definition on this machine. Raises InputError unless it matches the reference."""
    definition = definition_of(task)
    origin = definition.origin
    assert origin is not None
    read = shapes_text((each.dtype, each.shape) for each in definition.inputs)
    with _refusing(origin, f"tunefarm has no kernel for it with these attributes and inputs ({read})"):
        module = tirx.build(generic_function(definition), "llvm")
    with _refusing(origin, f"ONNX Runtime, which checks every kernel, cannot run it on its inputs ({read})"):
        checks = checks_of(task)
    for kind, check in zip(("varied", "bright, flat"), checks, strict=True):
        with _refusing(origin, f"its kernel fails on {kind} inputs"):
            off = _error(module, check)
        if off > check.tolerance:
            raise origin.refusal(
                f"on {kind} inputs, its kernel differs from ONNX Runtime by {off:.2g} of the largest value"
            )


@contextmanager
def _refusing(origin: Origin, cause: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError):
        raise
    except Unsupported as error:
        raise origin.refusal(str(error)) from error
    except Exception as error:  # TVM and ONNX Runtime raise every kind, in words that mean nothing to a user.
        raise origin.refusal(cause) from error


def _error(module: tvm.runtime.Module, check: Check) -> float:
    inputs = [tvm.runtime.tensor(make(operand)) for operand in check.inputs.values()]
    outputs = [tvm.runtime.tensor(np.ones(output.shape, output.dtype)) for output in check.outputs]
    module["main"](*inputs, *outputs)
    results = [output.numpy() for output in outputs]
    return max(
        relative_error(result, np.frombuffer(expected.data, result.dtype))
        for result, expected in zip(results, check.expected, strict=True)
    )
