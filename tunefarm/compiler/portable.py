"""Kernels for a GPU that is not known yet: PTX that any later driver takes, launched from any kind of CPU."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from tvm import tirx

from tunefarm.compiler.binary.codegen import generate_kernel
from tunefarm.compiler.cuda.routes import Compiled, assemble, make_ptx
from tunefarm.compiler.cuda.toolchains import portable_toolchain
from tunefarm.core.device import Cpu, Device, Gpu
from tunefarm.core.tuning import KernelCode
from tunefarm.target.gpu_code import dotted, newest_ptx, release, with_source


def portable_ptx(source: str, gpu: Gpu, oldest_arch: str, oldest_cuda: str) -> Compiled:
    """A later compiler's PTX is restated in the older language, and ptxas confirms that it uses nothing newer."""
    chain = portable_toolchain(gpu, oldest_cuda)
    ptx = make_ptx(chain.compiler, source, oldest_arch)
    if chain.assembler and chain.compiler.version > release(oldest_cuda):
        stated = f".version {dotted(newest_ptx(release(oldest_cuda)))}".encode()
        ptx = re.sub(rb"^\.version \d+\.\d+", stated, ptx, count=1, flags=re.MULTILINE)
        # From PTX 8.3, this hint says which bytes of a load are used.
        ptx = re.sub(rb'\.pragma "used_bytes_mask \w+";', b"", ptx)
        assemble(chain.assembler, ptx, gpu.arch, check_only=True)
    return Compiled("ptx", with_source(ptx, source), None)


def portable_codes(
    functions: Mapping[str, tirx.PrimFunc], device: Device, cpus: Sequence[Cpu], compiler: Callable[[str], Compiled]
) -> list[list[KernelCode]]:
    """For each CPU, the code of each function. `compiler` takes CUDA source."""
    compile_once = cache(compiler)
    codes: list[list[KernelCode]] = [[] for _ in cpus]
    for name, function in functions.items():
        for cpu, listed in zip(cpus, codes, strict=True):
            code = generate_kernel(function, name, replace(device, cpu=cpu))
            assert code.device is not None
            compiled = compile_once(code.device.source)
            listed.append(replace(code, device=replace(code.device, format=compiled.format, code=compiled.code)))
    return codes
