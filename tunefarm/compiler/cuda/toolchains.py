"""The CUDA compilers on this host, and which of them serve a board."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

from tunefarm.core.device import Gpu, Route
from tunefarm.core.errors import HostFault, InputError
from tunefarm.core.folders import cache_folder
from tunefarm.target.gpu_code import Release, dotted, loads_cubins_of, release
from tunefarm.target.limits import capability

_OLDEST_RELEASE = (10, 0)
_OLDEST_CAPABILITY = {10: 30, 11: 35, 12: 50, 13: 75}
_FIRST_RELEASE = {
    **dict.fromkeys((30, 35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75), _OLDEST_RELEASE),
    80: (11, 0),
    86: (11, 1),
    87: (11, 4),
    89: (11, 8),
    90: (11, 8),
    100: (12, 8),
    101: (12, 8),
    120: (12, 8),
    103: (12, 9),
    121: (12, 9),
    88: (13, 0),
    110: (13, 0),
}
_TEGRA = (53, 62, 72)
_AMPERE = 80
"""From here on, kernels hold `mma.m16n8k16` and `cp.async`, which PTX for an earlier arch cannot."""


@dataclass(frozen=True)
class Tool:
    kind: Literal["nvrtc", "nvcc", "ptxas"]
    version: Release
    path: Path

    def __str__(self) -> str:
        return f"{'NVRTC' if self.kind == 'nvrtc' else self.kind} {dotted(self.version)}"

    def knows(self, number: int) -> bool:
        """Whether it compiles for that compute capability."""
        # The early NVRTCs for x86 refuse Jetson archs. PTX for the desktop chip just below serves them.
        if self.kind == "nvrtc" and self.version < (11, 2) and number in _TEGRA:
            return False
        oldest = _OLDEST_CAPABILITY.get(self.version[0], max(_OLDEST_CAPABILITY.values()))
        return number >= oldest and number in _FIRST_RELEASE and _FIRST_RELEASE[number] <= self.version

    def virtual_arch(self, arch: str) -> str | None:
        """The newest kind of PTX that it writes and that `arch` runs."""
        known = [number for number in _FIRST_RELEASE if number <= capability(arch) and self.knows(number)]
        return f"compute_{max(known)}" if known else None


@dataclass(frozen=True)
class Toolchain:
    """One tool makes PTX of the source, and ptxas makes a cubin of that or just reports on it."""

    compiler: Tool
    assembler: Tool | None


def installed_folder() -> Path:
    """Holds a toolkit root for each `tunefarm toolchain install`."""
    return cache_folder() / "toolchains"


def find_tools() -> list[Tool]:
    """In the order of the places that they were found in, which breaks ties."""
    found: dict[Path, Tool] = {}
    for root in _roots():
        for tool in tools_under(root):
            found.setdefault(tool.path.resolve(), tool)
    return list(found.values())


def toolchain_for(gpu: Gpu, route: Route, tools: Sequence[Tool]) -> Toolchain | None:
    """For the source route, the tools only screen candidates; the board compiles them."""
    driver = release(gpu.cuda_version)
    compilers = [tool for tool in tools if tool.kind != "ptxas" and tool.virtual_arch(gpu.arch)]
    if capability(gpu.arch) >= _AMPERE:
        compilers = [tool for tool in compilers if tool.knows(_AMPERE)]
    assemblers = [tool for tool in tools if tool.kind == "ptxas" and tool.knows(capability(gpu.arch))]
    chains = [Toolchain(one, other) for one in compilers for other in assemblers if one.version <= other.version]
    if route == "cubin":
        chains = [
            chain
            for chain in chains
            if chain.assembler and chain.assembler.version[0] == driver[0]
            if loads_cubins_of(driver, chain.assembler.version)
        ]
    elif route == "ptx":
        chains += [Toolchain(compiler, None) for compiler in compilers]
        chains = [chain for chain in chains if chain.compiler.version <= driver]

    def distance(tool: Tool | None) -> tuple[int, int]:
        return (abs(tool.version[0] - driver[0]), abs(tool.version[1] - driver[1])) if tool else (sys.maxsize, 0)

    # NVRTC comes before nvcc, which is slower and needs a host compiler that it accepts.
    return min(
        chains,
        key=lambda chain: (chain.compiler.kind == "nvcc", distance(chain.compiler), distance(chain.assembler)),
        default=None,
    )


def portable_toolchain(gpu: Gpu, oldest_cuda: str) -> Toolchain:
    """The nearest to the board's own. Without a ptxas, only one whose PTX `oldest_cuda` takes as it is."""
    tools = find_tools()
    chain = toolchain_for(gpu, "source", tools) or toolchain_for(replace(gpu, cuda_version=oldest_cuda), "ptx", tools)
    if chain is None:
        raise HostFault(
            f"The kit holds compiled kernels, and this host has no CUDA compiler for {gpu.arch}. "
            "Run `tunefarm toolchain install 12`."
        )
    return chain


def routes_for(gpu: Gpu) -> list[Route]:
    """What this host can offer, best first. The last is always `source`."""
    tools = find_tools()
    compiled: list[Route] = ["cubin", "ptx"]
    return [*(route for route in compiled if toolchain_for(gpu, route, tools)), "source"]


def tools_under(root: Path) -> list[Tool]:
    """`root` is a toolkit, a conda environment, or a folder that holds NVIDIA's wheels."""
    tools = []
    for folder in (root, *sorted(root.glob("nvidia/cu*"))):
        for libraries in (folder / "lib64", folder / "lib"):
            # The name of the built-ins has the minor release, which NVRTC's own name dropped in 11.2.
            builtins = sorted(libraries.glob("libnvrtc-builtins.so.*.*"))
            if builtins and (nvrtc := sorted(libraries.glob("libnvrtc.so.*"))):
                tools.append(Tool("nvrtc", release(builtins[-1].name.partition(".so.")[2]), nvrtc[-1]))
        tools += _programs(folder / "bin")
    return [tool for tool in tools if tool.version >= _OLDEST_RELEASE]


def _programs(folder: Path) -> Iterator[Tool]:
    for kind in ("nvcc", "ptxas"):
        if (path := folder / kind).is_file() and (version := _program_release(path)):
            yield Tool(kind, version, path)


@cache
def _program_release(path: Path) -> Release | None:
    try:
        said = subprocess.run([path, "--version"], capture_output=True, timeout=60, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    stated = re.search(rb"release (\d+\.\d+)", said)
    return release(stated[1].decode()) if stated else None


def _roots() -> list[Path]:
    named = os.environ.get("TUNEFARM_CUDA_PATH")
    if named is not None:
        roots = [Path(part).expanduser() for part in named.split(os.pathsep) if part]
        if missing := [root for root in roots if not root.is_dir()]:
            raise InputError(f"TUNEFARM_CUDA_PATH names {missing[0]}, which is not a folder. Name a CUDA toolkit.")
        return roots
    roots = sorted(installed_folder().glob("cuda-*"))
    roots += [Path(entry) for entry in sys.path if entry and Path(entry, "nvidia").is_dir()]
    if home := os.environ.get("CUDA_HOME"):
        roots.append(Path(home))
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parent.parent)
    return [*roots, Path("/usr/local/cuda")]
