"""The process behind the stand-ins: it checks code as a board's NVRTC and driver would. compiler.c is the other end."""

import os
import re
import signal
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tunefarm.core.device import Gpu
from tunefarm.core.errors import TunefarmError
from tunefarm.sim.kernels import THIS_CPU, compiled_kernels, symbol_of
from tunefarm.target import gpu_code, limits

_HEADING = struct.Struct("64sQ")


class _Refused(Exception):
    """With the name of CUDA's error, and the log."""


def _compile(request: bytes, gpu: Gpu) -> bytes:
    options, _, source = request.decode(errors="replace").partition("\n")
    cuda = gpu_code.release(gpu.cuda_version)
    arch = re.fullmatch(r"(?:--gpu-architecture|-arch)=compute_(\d\d+) ", options)
    if not arch:
        raise _Refused("NVRTC_ERROR_INVALID_OPTION", f"The simulator takes only --gpu-architecture, not: {options}")
    if header := re.search(r"^\s*#\s*include\s*(\S+)", source, re.MULTILINE):
        raise _Refused("NVRTC_ERROR_COMPILATION", f"could not open source file {header[1]}")
    if cuda < (11, 0) and (newer := re.search(r"\balignas\b|\b0x[0-9a-f.]+p[+-]?\d+", source)):
        raise _Refused("NVRTC_ERROR_COMPILATION", f"NVRTC {gpu.cuda_version} does not read {newer[0]}")
    _library(source, "NVRTC_ERROR_COMPILATION")
    lines = [f".version {gpu_code.dotted(gpu_code.newest_ptx(cuda))}", f".target sm_{arch[1]}", ".address_size 64"]
    lines += [f".visible .entry {kernel.name}() {{ trap; }}" for kernel in gpu_code.source_kernels(source)]
    return gpu_code.with_source("\n".join(lines).encode(), source)


def _load(code: bytes, gpu: Gpu) -> bytes:
    image, source = _accepted(
        code, gpu, "CUDA_ERROR_INVALID_IMAGE" if code[:1] == b"\x7f" else "CUDA_ERROR_INVALID_PTX"
    )
    lines = [os.fsencode(_library(source, "CUDA_ERROR_NOT_SUPPORTED"))]
    for kernel in gpu_code.source_kernels(source):
        figures = (kernel.threads or limits.MAX_THREADS, kernel.shared_bytes, image.entries[kernel.name])
        lines.append(" ".join(map(str, (kernel.name, symbol_of(kernel), *figures, int(kernel.synchronises)))).encode())
    return b"\n".join(lines)


def _accepted(code: bytes, gpu: Gpu, invalid: str) -> tuple[gpu_code.Image, str]:
    try:
        image, source = gpu_code.read_image(code), gpu_code.carried_source(code)
    except ValueError as error:
        raise _Refused(invalid, str(error)) from error
    if refusal := gpu_code.refusal(image, gpu):
        raise _Refused(*refusal)
    if source is None:
        raise _Refused("CUDA_ERROR_NOT_SUPPORTED", "the simulator runs only code that tunefarm built, with its source")
    kernels = gpu_code.source_kernels(source)
    if {kernel.name for kernel in kernels} != image.entries.keys():
        raise _Refused(invalid, f"the entries {', '.join(image.entries)} are not the kernels of the source")
    for kernel in kernels:
        if kernel.shared_bytes > limits.MAX_SHARED_BYTES:
            raise _Refused(invalid, f"{kernel.name} uses too much shared memory: {kernel.shared_bytes} bytes")
    return image, source


def _library(source: str, failure: str) -> Path:
    try:
        return compiled_kernels(source, replace(THIS_CPU, triple=os.environ["TUNEFARM_SIM_CPU"]))
    except (TunefarmError, OSError) as error:
        raise _Refused(failure, str(error)) from error


def _simulated_gpu() -> Gpu:
    arch, *settings = os.environ["TUNEFARM_SIM_GPU"].split()
    values = {name: int(value) for name, _, value in (setting.partition("=") for setting in settings)}
    return Gpu(arch, values["sms"], f"{values['cuda'] // 1000}.{values['cuda'] % 1000 // 10}")


def _serve() -> None:
    handlers: dict[bytes, Callable[[bytes, Gpu], bytes]] = {b"compile": _compile, b"load": _load}
    gpu = _simulated_gpu()
    while len(heading := sys.stdin.buffer.read(_HEADING.size)) == _HEADING.size:
        request, size = _HEADING.unpack(heading)
        try:
            error, body = "", handlers[request.rstrip(b"\0")](sys.stdin.buffer.read(size), gpu)
        except _Refused as refused:
            error, body = refused.args[0], refused.args[1].encode(errors="replace")
        with open(sys.stdout.fileno(), "wb", closefd=False) as channel:
            channel.write(_HEADING.pack(error.encode(), len(body)) + body)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The simulated board may keep its own files elsewhere.
    os.environ["XDG_CACHE_HOME"] = os.environ["TUNEFARM_SIM_CACHE"]
    # A pipe of the parent's that stayed open here would hide the parent's end from whoever reads it.
    os.closerange(3, 1024)
    with suppress(ConnectionError):
        _serve()
