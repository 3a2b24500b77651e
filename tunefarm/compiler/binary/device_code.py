"""A kernel's device code, from its source to the form that a board gets. No TVM is needed."""

from dataclasses import replace

from tunefarm.compiler.cuda.routes import compile_source
from tunefarm.core.device import Gpu
from tunefarm.core.tuning import KernelCode


def compile_device_code(code: KernelCode, gpu: Gpu | None) -> KernelCode:
    """By the GPU's route. Raises Rejected."""
    if gpu is None or code.device is None:
        return code
    compiled = compile_source(code.device.source, gpu)
    device_code = replace(code.device, format=compiled.format, code=compiled.code)
    return replace(code, device=device_code, resources=compiled.resources)
