"""Follows values that were loaded from uninitialised memory.

The load itself is no fault, since compilers load early and then select another value. The fault is to store such a
value, to branch on it, or to give it to anything else but arithmetic.
"""

import numpy as np

from tests.ptx import arithmetic
from tests.ptx.opcodes import TYPES, Fault
from tests.ptx.parser import Address


def _names(operands):
    for operand in operands:
        if isinstance(operand, list):
            yield from operand
        else:
            yield operand.base if isinstance(operand, Address) else operand.lstrip("!")


class Garbage(dict):
    """Maps each register that holds some to the line of the load, for each thread. A line of 0 means a sound value."""

    def put(self, register, threads, lines, thread_count):
        held = self.pop(register, np.zeros(thread_count, int))
        held[threads] = lines
        if held.any():
            self[register] = held

    def refuse(self, threads, operands):
        lines = self._lines(threads, operands)
        if lines.any():
            raise Fault(f"uses what line {lines.max()} read from uninitialised memory", threads[lines.argmax()])

    def follow(self, launch, instruction):
        """Before the instruction runs."""
        threads = launch.threads
        operands = instruction.operands
        target_count = 0 if instruction.parts[0] in ("st", "cp", "bar", "barrier") else 1
        if instruction.opcode not in arithmetic.OPCODES:
            self.refuse(threads, operands[target_count:])
        lines = self._lines(threads, operands[target_count:])
        if instruction.parts[0] == "selp":
            _, first, second, choice = operands
            takes_first = launch.read(choice, TYPES["pred"])[threads]
            lines = np.where(takes_first, self._lines(threads, [first, choice]), self._lines(threads, [second, choice]))
        for register in _names(operands[:target_count]):
            self.put(register, threads, lines, launch.count)

    def _lines(self, threads, operands):
        held = [self[name][threads] for name in _names(operands) if name in self]
        return np.max([np.zeros(len(threads), int), *held], axis=0)
