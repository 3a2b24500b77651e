"""Compiling the C runtime, which loads and runs TVM's libraries on a board with no TVM."""

from pathlib import Path

from tunefarm import device
from tunefarm.core.device import Cpu
from tunefarm.device.onboard.members import RUNTIME
from tunefarm.target.cross_compiler import cached_shared

FOLDER = Path(device.__file__).with_name("runtime")
FLAGS = ("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-fvisibility=hidden", "-pthread", "-ldl", "-lm")
JETPACK_LIBRARIES = "/usr/local/cuda/lib64"


def sources() -> list[Path]:
    return sorted(FOLDER.glob("*.c"))


def runtime_library(cpu: Cpu) -> bytes:
    """The runtime for any CPU of this one's architecture. It holds the APIs of both tunefarm.h and measure.h."""
    # The pool's threads never end, so the library must never be unloaded.
    linking = f"-Wl,-soname,{RUNTIME},-z,nodelete,--enable-new-dtags,-rpath,{JETPACK_LIBRARIES}"
    return cached_shared(cpu, sources(), [*FLAGS, linking])
