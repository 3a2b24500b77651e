"""What the interpreter's parts share: PTX's types, the tables of opcodes, and the error."""

import itertools
import re

import numpy as np

TYPES = {
    **{f"{kind}{bits}": np.dtype(f"u{bits // 8}") for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    "f16x2": np.dtype("u4"),
    "pred": np.dtype(bool),
}
WARP_LANES = 32
CARRY = "%carry"
"""The flag that PTX leaves unnamed, as a register."""


class Fault(Exception):
    """A kernel does something that PTX leaves undefined, or that the interpreter does not know."""

    def __init__(self, message, thread=None):
        super().__init__(message)
        self.thread = thread


def refuse(wrong, threads, message):
    """Raises a Fault for the first thread that has something wrong. `wrong` has a row for each of `threads`."""
    if wrong.any():
        raise Fault(message, int(threads[np.nonzero(wrong)[0][0]]))


class Opcodes(dict):
    """Maps each whole opcode to its `execute(launch, instruction)`. So an unknown modifier is an unknown opcode."""

    def define(self, pattern, execute):
        """Braces list alternatives, as in a shell: `add{,.rn}.f32`."""
        choices = (part.split(",") for part in re.split("[{}]", pattern))
        self.update(("".join(parts), execute) for parts in itertools.product(*choices))
