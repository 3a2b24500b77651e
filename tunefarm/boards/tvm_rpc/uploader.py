"""A child process in which TVM's own client puts the bridge and the agent on one stock server after another."""

import io
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from tunefarm.boards.tvm_rpc.rpc_only import import_rpc
from tunefarm.core.device import Cpu
from tunefarm.core.errors import TunefarmError
from tunefarm.target.cross_compiler import OLDEST_GLIBC, cached_shared

_MACHINES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64", "EM_ARM": "armv7l"}
_PROBE = "/bin/sh"
"""A small program that every Linux has. Its header names the machine; the server cannot send files from /proc."""


def machine_of(program: bytes) -> str:
    try:
        machine = ELFFile(io.BytesIO(program))["e_machine"]
    except ELFError:
        machine = "not Linux"
    if machine not in _MACHINES:
        raise TunefarmError(f"its machine ({machine}) is none of {', '.join(_MACHINES.values())} under Linux")
    return _MACHINES[machine]


def bridge_library(machine: str) -> bytes:
    import tvm_ffi

    headers = Path(tvm_ffi.__file__).with_name("include")
    cpu = Cpu(f"{machine}-linux-gnu", "generic", 1, OLDEST_GLIBC)
    # The server unloads a session's modules before it runs the shutdown hook, hence nodelete.
    flags = ["-O2", f"-I{headers}", "-pthread", "-ldl", "-Wl,-z,nodelete"]
    return cached_shared(cpu, [Path(__file__).with_name("bridge.c")], flags)


def _upload(port: int, key: str, agent: str) -> None:
    """The TVM session ends when this returns and drops its objects."""
    from tvm import rpc

    session = rpc.connect("127.0.0.1", port, key)
    machine = machine_of(bytes(session.download(_PROBE)))
    session.upload(bytearray(bridge_library(machine)), "bridge.so")
    session.upload(bytearray(agent.encode()), "agent.py")
    session.load_module("bridge.so")["take_over"]()


def main(descriptor: str) -> None:
    orders = Connection(int(descriptor))
    import_rpc()
    while True:
        order = orders.recv()
        try:
            _upload(*order)
        except Exception as error:
            # Sent while the traceback still holds the session, so that it arrives before TVM's goodbye does.
            orders.send((isinstance(error, TunefarmError), str(error)))
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
