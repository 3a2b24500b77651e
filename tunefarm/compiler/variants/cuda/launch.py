"""A rough model of a GPU: which blocks fit it, and what a launch costs."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from tunefarm.compiler.graph.definition import Definition
from tunefarm.compiler.variants.variant import Traits
from tunefarm.core.device import Device, Gpu
from tunefarm.core.precision import FLOAT32
from tunefarm.target.limits import MAX_SHARED_BYTES, WARP, ceil_div, multiprocessor

QUAD = FLOAT32.lanes
"""The adjacent channels that a thread computes together, whatever they are stored in: one wide access of its sums."""
LAUNCH_CYCLES = 5000
L2_HIT_SHARE = 0.75
_BLOCK_CYCLES = 60
_WARPS_TO_HIDE_LATENCY = 16
_BLOCK_THREADS = (32, 64, 128, 256, 512)

Operator = TypeVar("Operator")


@dataclass(frozen=True)
class OnGpu(Generic[Operator]):
    """What the choices of every CUDA variant start from."""

    definition: Definition
    operator: Operator
    device: Device

    @property
    def gpu(self) -> Gpu:
        assert self.device.gpu is not None
        return self.device.gpu


class Launch(NamedTuple):
    blocks: int
    threads: int
    registers: int
    instructions: float
    """For each thread."""
    memory_bytes: float
    shared_bytes: int = 0
    independence: float = 1
    """How many warps one warp is worth in hiding latency, through work that does not wait on its loads."""

    def traits(self, gpu: Gpu, extra_cycles: float = 0, **own: float) -> Traits:
        sm, warps = multiprocessor(gpu.arch), ceil_div(self.threads, WARP)
        turns = ceil_div(self.blocks, gpu.sms)
        resident = min(turns, max(1, sm.resident_blocks(self.threads, self.registers, self.shared_bytes)))
        hidden = resident * warps * self.independence
        busy = hidden / (hidden + _WARPS_TO_HIDE_LATENCY / 4)
        computing = turns * (warps * WARP * self.instructions / sm.cores / busy + _BLOCK_CYCLES / resident)
        waiting = self.memory_bytes / (sm.bytes_per_cycle * gpu.sms)
        cycles = max(computing, waiting) + min(computing, waiting) / 4 + LAUNCH_CYCLES + extra_cycles
        return Traits(
            cycles,
            registers=self.registers,
            jobs=self.blocks / gpu.sms,
            balance=self.blocks / (ceil_div(turns, resident) * resident * gpu.sms),
            inner_footprint=self.shared_bytes / MAX_SHARED_BYTES,
            memory_share=waiting / (computing + waiting),
            threads=self.threads,
            occupancy=resident * warps / sm.warps,
            **own,
        )


def moved_bytes(definition: Definition) -> int:
    return sum(each.size * each.format.bytes for each in (*definition.inputs, *definition.outputs))


def block_sizes(items: int, gpu: Gpu, registers: int) -> list[int]:
    """Twice the estimated registers must fit, so that ptxas never has to spill to launch the block."""
    fitting = [
        size for size in _BLOCK_THREADS if multiprocessor(gpu.arch).resident_blocks(size, min(255, 2 * registers), 0)
    ]
    return [size for size in fitting if size < 2 * items or size == WARP]
