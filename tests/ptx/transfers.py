"""The instructions that move one thread's data to or from memory."""

import numpy as np

from tests.ptx.memory import WINDOWS
from tests.ptx.opcodes import TYPES, Opcodes, refuse

OPCODES = Opcodes()


def _space(instruction):
    """None for a generic address."""
    return next((part for part in instruction.parts if part in WINDOWS), None)


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


def _load_parameter(launch, instruction):
    target, address = instruction.operands
    value = np.frombuffer(launch.arguments[address.base], TYPES[instruction.parts[-1]], 1, address.offset)
    launch.write(target, value.repeat(launch.count))


def _load(launch, instruction):
    targets, address = instruction.operands
    dtype = TYPES[instruction.parts[-1]]
    width = dtype.itemsize * len(_listed(targets))
    values, unwritten = launch.memory.load(_space(instruction), launch.threads, launch.addresses(address), width)
    for register, column in zip(_listed(targets), values.view(dtype).T, strict=True):
        launch.write_active(register, column)
    if unwritten.any():
        for register, column in zip(_listed(targets), unwritten.view(f"u{dtype.itemsize}").T, strict=True):
            launch.garbage.put(register, launch.threads, (column != 0) * instruction.line, launch.count)


def _store(launch, instruction):
    address, sources = instruction.operands
    columns = [launch.read(each, TYPES[instruction.parts[-1]])[launch.threads] for each in _listed(sources)]
    values = np.stack(columns, axis=1).view(np.uint8)
    launch.memory.store(_space(instruction), launch.threads, launch.addresses(address), values)


def _convert_address(launch, instruction):
    target, source = instruction.operands
    window = WINDOWS[_space(instruction)]
    launch.write(target, launch.read(source, TYPES["s64"]) + (-window if "to" in instruction.parts else window))


class AsyncCopies:
    """A launch's `cp.async` copies. Nobody may touch a copy's place until its own thread has waited for it."""

    def __init__(self, thread_count):
        self._committed = np.zeros(thread_count, int)
        self._in_flight = []

    def start(self, region, threads, rows, values):
        region.store(threads, rows, values, in_flight=True)
        self._in_flight.append((region, values.shape[1], threads, rows, self._committed[threads]))

    def commit(self, threads):
        self._committed[threads] += 1

    def wait(self, waiting, groups_left):
        first_unfinished = np.zeros_like(self._committed)
        first_unfinished[waiting] = self._committed[waiting] - groups_left
        still_in_flight = []
        for region, width, threads, rows, groups in self._in_flight:
            done = groups < first_unfinished[threads]
            if done.any():
                region.land(threads[done], rows[done], width)
            if not done.all():
                still_in_flight.append((region, width, threads[~done], rows[~done], groups[~done]))
        self._in_flight = still_in_flight


def _copy_async(launch, instruction):
    """A fourth operand says how many bytes are read. The rest are zeros."""
    target, source, size, *read_size = instruction.operands
    width = int(size)
    threads = launch.threads
    read_bytes = launch.read(read_size[0] if read_size else size, TYPES["u32"])[threads]
    reads = read_bytes != 0
    refuse(reads & (read_bytes != width), threads, "copies a part, which tests/ptx/transfers.py does not know")
    values = np.zeros((len(threads), width), np.uint8)
    values[reads] = launch.memory.load_initialised("global", threads[reads], launch.addresses(source)[reads], width)
    for region, which, rows in launch.memory.locate("shared", threads, launch.addresses(target), width):
        launch.copies.start(region, threads[which], rows, values[which])


def _wait_for_groups(launch, instruction):
    launch.copies.wait(launch.threads, int(instruction.operands[0]))


_SHAPES = "{,.v2,.v4}.{b8,u8,s8,b16,u16,s16,b32,u32,s32,f32,b64,u64,s64,f64}"
OPCODES.define("ld.param.{b,u,s,f}{16,32,64}", _load_parameter)
OPCODES.define("ld{,.volatile}{,.global,.global.nc,.shared,.local,.const}" + _SHAPES, _load)
OPCODES.define("st{,.volatile}{,.global,.shared,.local}" + _SHAPES, _store)
OPCODES.define("cvta{,.to}.{global,shared,local,const}.u64", _convert_address)
OPCODES.define("cp.async.{ca,cg}.shared.global", _copy_async)
OPCODES.define("cp.async.commit_group", lambda launch, _: launch.copies.commit(launch.threads))
OPCODES.define("cp.async.wait_group", _wait_for_groups)
