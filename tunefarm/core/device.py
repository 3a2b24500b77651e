"""What a board is: the facts that code is built for, and that history is keyed by."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Literal

Route = Literal["cubin", "ptx", "source"]


def tvm_version() -> str:
    """The release of TVM on this machine, read without the seconds that importing it takes."""
    return metadata.version("apache-tvm")


@dataclass(frozen=True)
class Cpu:
    triple: str
    mcpu: str
    cores: int
    glibc: str
    mattr: tuple[str, ...] = ()
    """The LLVM features that code is built for, such as `+avx2`. Vector extensions are listed, even if implied."""
    l1_bytes: int = 32 * 1024
    l2_bytes: int = 512 * 1024
    cross_compiler: tuple[str, ...] = ()
    """The user's own compiler command; empty means zig."""
    optional_features: tuple[str, ...] = field(default=(), compare=False)
    """Further features of the board that was described. They are in no code and no key but by `Device.using`."""


@dataclass(frozen=True)
class Gpu:
    arch: str
    sms: int
    cuda_version: str
    """The driver's, as `10.2`."""
    route: Route = "source"
    """The form in which the host hands device code to this GPU. Admission settles it."""
    failed: tuple[str, ...] = ()
    """Instructions that gave a wrong answer at admission. Kernels for this GPU do without them."""


@dataclass(frozen=True)
class Device:
    """A class of boards whose timings can stand for one another. With a GPU, kernels are built for the GPU."""

    model: str
    cpu: Cpu
    gpu: Gpu | None = None
    jetpack: str = ""
    power_mode: str = ""
    simulated: bool = False
    tvm_version: str = ""
    """The host's TVM, which compiles the kernels."""
    memory_bytes: int | None = field(default=None, compare=False)
    """Of the board that was described. It changes no timing, so boards of one class may differ in it."""

    def using(self, features: Collection[str]) -> "Device":
        """The class whose code also uses these optional CPU features, as far as the board has them.

        It has a key of its own, so kept code never comes to a board that lacks its instructions.
        """
        cpu = self.cpu
        added = [feature for feature in cpu.optional_features if feature in features and feature not in cpu.mattr]
        return replace(self, cpu=replace(cpu, mattr=(*cpu.mattr, *added)))

    def traits(self) -> dict[str, str]:
        """All that must agree for one device's results to count as another's, by the names that messages use."""
        gpu = self.gpu
        return {
            "model": self.model,
            "triple": self.cpu.triple,
            "CPU": " ".join((self.cpu.mcpu, *sorted(self.cpu.mattr))),
            "cores": str(self.cpu.cores),
            "arch": gpu.arch if gpu else "no GPU",
            "SMs": str(gpu.sms) if gpu else "",
            "CUDA": gpu.cuda_version if gpu else "",
            "compiler route": gpu.route if gpu else "",
            "power mode": self.power_mode,
            "simulated": "yes" if self.simulated else "no",
            "TVM": self.tvm_version,
            **({"what failed": ", ".join(gpu.failed)} if gpu and gpu.failed else {}),
        }

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.traits(), sort_keys=True).encode()).hexdigest()[:16]

    @property
    def label(self) -> str:
        detail = self.gpu.arch if self.gpu else f"{self.cpu.cores} × {self.cpu.mcpu}"
        detail += f", without {' and '.join(self.gpu.failed)}" if self.gpu and self.gpu.failed else ""
        return f"{'simulated ' if self.simulated else ''}{self.model} ({detail})"

    def differences(self, wanted: "Device") -> list[str]:
        mine, theirs = self.traits(), wanted.traits()
        return [
            f"{name} is {mine.get(name) or 'none'}, not {theirs.get(name) or 'none'}"
            for name in {**mine, **theirs}
            if mine.get(name) != theirs.get(name)
        ]
