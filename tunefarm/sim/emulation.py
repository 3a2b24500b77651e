"""How the simulator starts a program: as it is, or under QEMU if it was built for a Jetson's own CPU."""

import os
import shutil
from collections.abc import Sequence

from tunefarm.core.device import Cpu
from tunefarm.core.errors import InputError
from tunefarm.device.onboard.native import elf_machine
from tunefarm.sim.kernels import ARM_CPU, THIS_CPU

_CROSS_LIBRARIES = "/usr/aarch64-linux-gnu"


def runnable(command: Sequence[str]) -> tuple[list[str], Cpu]:
    """The command, starting with a program's path, and the CPU that it runs on."""
    program = shutil.which(command[0])
    if program is None:
        raise InputError(f"{command[0]} is not a program that can be run. Put a script's interpreter first.")
    with open(program, "rb") as file:
        start = file.read(20)
    if THIS_CPU == ARM_CPU or not start.startswith(b"\x7fELF") or elf_machine(start) != "aarch64":
        return [program, *command[1:]], THIS_CPU
    qemu = shutil.which("qemu-aarch64")
    if qemu is None:
        raise InputError(f"{command[0]} is for an Arm CPU, which takes QEMU: `sudo apt install qemu-user`.")
    return [qemu, "-L", os.environ.get("QEMU_LD_PREFIX", _CROSS_LIBRARIES), program, *command[1:]], ARM_CPU
