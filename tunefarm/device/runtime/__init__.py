"""The C runtime that loads and runs TVM's libraries on a board with no TVM."""

from pathlib import Path

from tunefarm.core.device import Cpu
from tunefarm.device.cc import cached_shared
from tunefarm.device.onboard.members import RUNTIME

FOLDER = Path(__file__).parent
FLAGS = ("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-fvisibility=hidden", "-pthread", "-ldl", "-lm")
JETPACK_LIBRARIES = "/usr/local/cuda/lib64"


def sources() -> list[Path]:
    return sorted(FOLDER.glob("*.c"))


def runtime_library(cpu: Cpu) -> bytes:
    """The runtime for any CPU of this one's architecture. It holds the APIs of both tunefarm.h and measure.h."""
    # The pool's threads never end, so the library must never be unloaded.
    linking = f"-Wl,-soname,{RUNTIME},-z,nodelete,--enable-new-dtags,-rpath,{JETPACK_LIBRARIES}"
    return cached_shared(cpu, sources(), [*FLAGS, linking])
