"""Kernels for a GPU that is not known yet: PTX that any later driver takes, launched from any kind of CPU."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tvm import tirx

from tunefarm.compiler.binary.codegen import generate_kernel
from tunefarm.compiler.cuda.routes import assemble, make_ptx
from tunefarm.compiler.cuda.toolchains import portable_toolchain
from tunefarm.core.device import Cpu, Device, Gpu
from tunefarm.core.tuning import KernelCode
from tunefarm.target.gpu_code import dotted, newest_ptx, release, with_source


def _portable_ptx(source: str, gpu: Gpu, oldest_cuda: str) -> bytes:
    """A later compiler's PTX is restated in the older language, and ptxas confirms that it uses nothing newer."""
    chain = portable_toolchain(gpu, oldest_cuda)
    ptx = make_ptx(chain.compiler, source, gpu.arch)
    if chain.assembler and chain.compiler.version > release(oldest_cuda):
        stated = f".version {dotted(newest_ptx(release(oldest_cuda)))}".encode()
        ptx = re.sub(rb"^\.version \d+\.\d+", stated, ptx, count=1, flags=re.MULTILINE)
        # From PTX 8.3, this hint says which bytes of a load are used.
        ptx = re.sub(rb'\.pragma "used_bytes_mask \w+";', b"", ptx)
        assemble(chain.assembler, ptx, gpu.arch, check_only=True)
    return with_source(ptx, source)


def portable_codes(
    functions: Mapping[str, tirx.PrimFunc], device: Device, oldest_cuda: str, cpus: Sequence[Cpu]
) -> list[list[KernelCode]]:
    """For each CPU, the code of each function."""
    assert device.gpu is not None
    ptx_of: dict[str, bytes] = {}
    codes: list[list[KernelCode]] = [[] for _ in cpus]
    for name, function in functions.items():
        for cpu, listed in zip(cpus, codes, strict=True):
            code = generate_kernel(function, name, replace(device, cpu=cpu))
            assert code.device is not None
            if (source := code.device.source) not in ptx_of:
                ptx_of[source] = _portable_ptx(source, device.gpu, oldest_cuda)
            listed.append(replace(code, device=replace(code.device, format="ptx", code=ptx_of[source])))
    return codes
