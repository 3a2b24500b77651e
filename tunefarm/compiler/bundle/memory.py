"""The memory plan: every tensor's place in one block, shared by tensors that are never needed at the same time."""

import math
from dataclasses import dataclass

import numpy as np

from tunefarm.core.program import Program, View

ALIGNMENT_BYTES = 256
"""What the CUDA driver gives each allocation, so a kernel meets the alignment that it was measured with."""


@dataclass(frozen=True)
class MemoryPlan:
    bytes: int
    offsets: dict[str, int]


@dataclass
class _Life:
    """From the first call that needs the tensor to the last, both included."""

    first: int
    last: int
    bytes: int = 0


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def _lives(program: Program) -> dict[str, _Life]:
    lives: dict[str, _Life] = {}

    def need(view: View, step: int) -> None:
        life = lives.setdefault(view.tensor, _Life(step, step))
        life.last = step
        life.bytes = max(life.bytes, _aligned(math.prod(view.shape) * np.dtype(view.dtype).itemsize))

    for view in program.inputs.values():
        need(view, 0)
    for step, call in enumerate(program.calls):
        for view in (*call.inputs, *call.outputs):
            need(view, step)
    # An input stays set for the next run.
    for view in (*program.inputs.values(), *program.outputs.values()):
        need(view, len(program.calls))
    return {name: life for name, life in lives.items() if name not in program.params}


def plan_memory(program: Program) -> MemoryPlan:
    """The parameters come first. Then, largest first, each tensor takes the lowest place that is free all its life."""
    offsets, params_end = {}, 0
    for name, array in program.params.items():
        offsets[name] = params_end
        params_end += _aligned(array.nbytes)

    placed: list[tuple[int, _Life]] = []
    for name, life in sorted(_lives(program).items(), key=lambda item: -item[1].bytes):
        offset = params_end
        taken = [(at, other.bytes) for at, other in placed if other.first <= life.last and life.first <= other.last]
        for start, size in sorted(taken):
            if offset + life.bytes <= start:
                break
            offset = max(offset, start + size)
        offsets[name] = offset
        placed.append((offset, life))
    return MemoryPlan(max((at + life.bytes for at, life in placed), default=params_end), offsets)
