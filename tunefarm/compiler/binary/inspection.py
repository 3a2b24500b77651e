"""What a library or a bundle holds and needs, and whether a board can run it. None of its code is loaded."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from tunefarm.bundle import read_graph
from tunefarm.compiler.binary.library import CUDA, HOST_CODE, CudaModule, Library, read_library
from tunefarm.core.device import Cpu, Device, Gpu
from tunefarm.core.errors import InputError
from tunefarm.device.onboard import members
from tunefarm.target.gpu_code import Image, dotted, read_image, refusal, release

MAX_LIBRARY_BYTES = 2 << 30

_BASELINE_CPUS = ("generic", "x86-64", "cortex-a53", "cortex-a57", "cortex-a72")
"""Code for these uses only what every CPU of the architecture has."""


@dataclass(frozen=True)
class Inspection:
    path: Path
    library: Library
    images: tuple[Image | None, ...]
    """One for each of the library's CUDA modules; None for source, and for a format that is not read here."""
    graph: dict[str, Any] | None
    """A bundle's graph.json."""
    checked_files: int

    @property
    def target(self) -> Device | None:
        return TypeAdapter(Device).validate_python(self.graph["target"]) if self.graph else None


def inspect(path: Path) -> Inspection:
    """Raises InputError for a path that is neither, and for a damaged one."""
    try:
        graph = read_graph(path) if path.is_dir() else None
        checked_files = _check_sums(path) if graph else 0
        file = path / members.LIBRARY if graph else path
        library = read_library(_library_bytes(file), str(file))
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror}.") from error
    try:
        images = tuple(read_image(code.code) if code.format in ("ptx", "cubin") else None for code in library.cuda)
    except ValueError as error:
        raise InputError(f"{file} has damaged device code: {error}. Copy or export it again.") from error
    return Inspection(path, library, images, graph, checked_files)


def described(found: Inspection) -> dict[str, Any]:
    """As plain values, for JSON."""
    library, device_code = found.library, zip(found.library.cuda, found.images, strict=True)
    modules = [
        {
            "type_key": module.type_key,
            "bytes": library.code_bytes if module.type_key == HOST_CODE else len(module.body),
            "imports": list(module.imports),
            "device_code": _described_code(*next(device_code)) if module.type_key == CUDA else None,
        }
        for module in library.modules
    ]
    bundle = None
    if graph := found.graph:
        copied = ("format", "name", "target", "simulated", "verified", "random_weights")
        bundle = {key: graph[key] for key in copied} | {"checked_files": found.checked_files}
        for side in ("inputs", "outputs"):
            bundle[side] = [{key: port[key] for key in ("name", "shape", "dtype")} for port in graph[side]]
    return {
        "path": str(found.path),
        "bundle": bundle,
        "machine": library.machine,
        "glibc": library.glibc,
        "needed": list(library.needed),
        "kernels": list(library.functions),
        "modules": modules,
    }


def obstacles(found: Inspection, board: Device) -> list[str]:
    """Each reason why it could not run on the board; none if it can."""
    library, target, reasons = found.library, found.target, []
    machine = board.cpu.triple.split("-")[0]
    if library.machine != ("arm" if machine.startswith("arm") else machine):
        origin = ", as it was tuned on the simulator" if target and target.simulated else ""
        reasons.append(f"its host code is for {library.machine}{origin}, and the board is {machine}")
    elif target:
        reasons += _cpu_obstacles(target.cpu, board.cpu)
    if library.glibc and release(library.glibc) > release(board.cpu.glibc):
        reasons.append(f"it needs glibc {library.glibc}, and the board has {board.cpu.glibc}")
    if library.cuda and board.gpu is None:
        reasons.append("it needs an NVIDIA GPU, and the board has none")
    elif board.gpu:
        if target and target.gpu and target.gpu.arch != board.gpu.arch:
            reasons.append(f"it was built for an {target.gpu.arch} GPU, and the board's is {board.gpu.arch}")
        reasons += _gpu_obstacles(found, board.gpu)
    return list(dict.fromkeys(reasons))


def _cpu_obstacles(built_for: Cpu, board: Cpu) -> Iterator[str]:
    if missing := [feature[1:] for feature in built_for.mattr if feature[:1] == "+" and feature not in board.mattr]:
        yield f"it needs the CPU features {', '.join(missing)}, which the board's profile lacks"
    elif built_for.mcpu not in (board.mcpu, *_BASELINE_CPUS):
        yield f"it was built for a {built_for.mcpu}, and may use instructions that the board's {board.mcpu} lacks"


def _gpu_obstacles(found: Inspection, gpu: Gpu) -> Iterator[str]:
    for module, image in zip(found.library.cuda, found.images, strict=True):
        if image and image.simulated:
            yield "its cubins are the simulator's, and hold no machine code"
        elif image and (refused := refusal(image, gpu)):
            yield refused.reason
        elif b"#include <cuda/std/" in module.code and release(gpu.cuda_version) < (11, 0):
            yield f"its CUDA source includes headers that CUDA {gpu.cuda_version} does not have"


def _described_code(module: CudaModule, image: Image | None) -> dict[str, Any]:
    return {
        "format": "source" if module.format == CUDA else module.format,
        "arch": image.arch if image else None,
        "version": dotted(image.version) if image and image.version else None,
        "kernels": sorted(module.kernels),
    }


def _library_bytes(file: Path) -> bytes:
    if (size := file.stat().st_size) > MAX_LIBRARY_BYTES:
        raise InputError(f"{file} has {size:,} bytes; the limit for a library is {MAX_LIBRARY_BYTES >> 30} GiB.")
    if not file.is_file():
        raise InputError(f"{file} is neither a library nor a bundle's folder.")
    data = file.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        raise InputError(f"{file} is an archive. Unpack it with `tar xf`, and inspect the folder.")
    return data


def _check_sums(folder: Path) -> int:
    sums = members.read_sums(str(folder))
    for name in dict.fromkeys([members.LIBRARY, members.PARAMS, *sums]):
        # read_graph has checked it, allowing for the line ends that an editor may have given it.
        if name == members.GRAPH:
            continue
        if "\0" in name or not (file := folder / name).is_file():
            raise InputError(f"{folder}: {name} is missing. {members.REMEDY}")
        with file.open("rb") as content:
            if hashlib.file_digest(content, "sha256").hexdigest() != sums.get(name):
                raise InputError(
                    f"{folder}: {name} ({file.stat().st_size:,} bytes) does not match its checksum in {members.SUMS}: "
                    f"it was cut short or changed. {members.REMEDY}"
                )
    return len(sums)
