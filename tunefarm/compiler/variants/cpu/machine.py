"""A rough model of a CPU: which register tiles fit it, and what loops and cache misses cost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from tunefarm.compiler.graph.activation import EXPONENTIAL, around_activation, with_short_gelu
from tunefarm.compiler.graph.definition import Definition
from tunefarm.compiler.graph.sizes import FLOAT_BYTES, has_codes, is_planar
from tunefarm.compiler.variants.cpu.atoms import Atom, float_atom
from tunefarm.compiler.variants.variant import Knobs, Traits
from tunefarm.core.device import Cpu, Device
from tunefarm.target.limits import VectorUnit, ceil_div, vector_unit

# Round figures for an out-of-order core with two vector pipes.
FMA_LATENCY = 4
_ISSUE_WIDTH = 4
LAUNCH_CYCLES = 2000
JOB_CYCLES = 100
"""To take and give back a job's scratch memory."""
LINE_BYTES = 64
LINE_FLOATS = LINE_BYTES // FLOAT_BYTES
_L2_BYTES_PER_CYCLE = 96
OUTER_BYTES_PER_CYCLE = 24
_MEMORY_BYTES_PER_CYCLE = 6
_OUTER_CACHE_IN_L2S = 16
_CHEAP_ROWS = 8
_ROW_PENALTY = 0.05
_MOST_VECTORS = 6
"""The width of the widest tile whose weights are in registers."""
_MOST_ROWS = 12
"""Each row of a tile may need a general register for its address."""
_WIDENING_CYCLES = 0.2
_STREAMED_REGISTERS = 0.7
"""So many a cycle come from the second-level cache."""
_PANEL_SHARE = 0.6
"""The share of the first-level cache that weights can keep, while the input and the output pass through it."""
_FINISH_VECTORS = 4
UNROLL = 4
"""The steps of a sum that are written out in one turn of its loop, where they divide it."""

Operator = TypeVar("Operator")


class TileCounts(NamedTuple):
    """How register tiles cover a matrix product."""

    strips: int
    """Register tiles along the rows."""
    blocks: int
    """Runs of strips that use one panel of weights in turn."""
    panels: int
    """Register tiles along the columns."""


def power_of_two_within(count: int) -> int:
    return 1 << count.bit_length() - 1


@dataclass(frozen=True)
class Machine:
    cpu: Cpu
    atom: Atom

    @property
    def unit(self) -> VectorUnit:
        return vector_unit(self.cpu)

    def sharings(self, jobs: int) -> tuple[int, ...]:
        return (1, 0) if jobs > 1 and self.cpu.cores > 1 else (0,)

    def shared_out(self, cycles: float, jobs: int, parallel: int, launches: int = 1, fullness: float = 1) -> Traits:
        """The time of so much work, when each core takes an equal run of its jobs.

        The average job is `fullness` of the largest. Only a parallel kernel pays for its launches.
        """
        cores = self.cpu.cores
        balance = fullness * jobs / (ceil_div(jobs, cores) * cores) if parallel else 1 / cores
        elapsed = cycles / (balance * cores) + parallel * launches * LAUNCH_CYCLES
        return Traits(elapsed, jobs=jobs, balance=balance, parallel=parallel)

    def tiles(self, rows: int, columns: int, fold: int) -> Iterator[tuple[int, int]]:
        """The shapes that fit the registers and fill a fair part of them, for a product of this size."""
        lanes = self.atom.lanes
        # An integer instruction has one width, so its tiles are whole registers wide.
        narrow = max(lanes if self.atom.accumulator == "int32" else 4, 1 << (columns - 1).bit_length())
        widths = [narrow] if narrow < lanes else range(lanes, min(columns + lanes, _MOST_VECTORS * lanes + 1), lanes)
        for width in widths:
            vectors = ceil_div(width, lanes)
            fitting = (self.unit.registers - vectors - self.atom.spare) // (vectors + self.atom.by_element)
            most = min(fitting, rows, _MOST_ROWS)
            most -= most % fold
            yield from ((height, width) for height in range(fold, most + 1, fold) if height * 3 >= most * 2 - 1)
        if self.atom.reads_memory and fold == 1:
            wider = range(_MOST_VECTORS + 1, self.unit.registers * 3 // 4 + 1)
            yield from ((1, vectors * lanes) for vectors in wider if ceil_div(columns, lanes) % vectors == 0)

    def blocks(self, strips: int) -> list[int]:
        """Counts of register tiles for a job, growing in steps, each dividing the work evenly among the cores."""
        cores, sizes = self.cpu.cores, {strips}
        for wanted in (1, 2, 4, 8, 16, 64, 256):
            sizes.add(ceil_div(strips, ceil_div(strips, wanted * cores) * cores))
        return sorted(sizes)

    def divisions(self, images: int, strips: int, panels: int) -> Iterator[tuple[int, int, int]]:
        """The values of `block`, `shares` and `parallel`. Panels are shared out where blocks leave cores idle."""
        cores = self.cpu.cores
        for block in self.blocks(strips):
            blocks = images * ceil_div(strips, block)
            # A layer that is better off on one thread is too small to need blocks.
            sharings = self.sharings(blocks)[: None if block == strips else 1]
            yield from ((block, 1, parallel) for parallel in sharings)
            wanted = (cores // math.gcd(blocks, cores), ceil_div(cores, blocks))
            counts = {ceil_div(panels, ceil_div(panels, count)) for count in wanted}
            yield from ((block, shares, 1) for shares in sorted(counts - {1}))

    def unrolls(self, steps: int) -> list[int]:
        """For an integer sum of so many steps. Products that need registers would spill from a longer turn."""
        return sorted({1, min(steps, UNROLL) if self.atom.fused else math.gcd(steps, 2)})

    def step_cycles(self, rows: int, columns: int, unroll: int, panel_bytes: int, widens: bool = False) -> float:
        """The time of one step of an integer tile. If it `widens` its weights, that takes a vector pipe too."""
        atom, vectors = self.atom, columns // self.atom.lanes
        products = rows * vectors
        loads = vectors + rows / (unroll if atom.by_element else 1)
        arithmetic = products * atom.cycles + widens * vectors * _WIDENING_CYCLES
        step_bytes = columns * atom.depth * (1 if widens else atom.bytes)
        is_streamed = panel_bytes > self.cpu.l1_bytes * _PANEL_SHARE
        streaming = is_streamed * step_bytes / (_STREAMED_REGISTERS * 4 * atom.lanes)
        # In the widest tiles, the multiplications load the weights.
        own_loads = 1 if vectors > _MOST_VECTORS and not widens else loads
        cycles = max(arithmetic, loads / 2, streaming, atom.latency) + (own_loads + 3 / unroll) / _ISSUE_WIDTH / 6
        if unroll > 1 and not atom.fused and products + vectors + atom.spare >= self.unit.registers - 1:
            cycles += 1 / unroll  # LLVM adds two steps' products first, and spills a sum to do so.
        return cycles * (1 + _ROW_PENALTY * max(0, rows - _CHEAP_ROWS))

    def product_cycles(self, rows: int, columns: int, depth: int, unroll: int) -> float:
        """The time that one register tile takes to add up sums of `depth` products."""
        vectors = ceil_div(columns, self.atom.lanes)
        products, loads = rows * vectors, rows + vectors
        cycles = max(products / 2, loads / 2, FMA_LATENCY) + (loads + 3 / unroll) / _ISSUE_WIDTH / 4
        # The more rows a tile reads, the likelier the compiler is to run out of registers for their addresses.
        cycles *= 1 + _ROW_PENALTY * max(0, rows - _CHEAP_ROWS)
        return depth * cycles

    def tile_traits(self, rows: int, columns: int) -> dict[str, float]:
        vectors = ceil_div(columns, self.atom.lanes)
        return {
            "tile_rows": rows,
            "tile_columns": columns,
            "registers": (rows * vectors + vectors + 1) / self.unit.registers,
            "reuse": rows * vectors / (rows + vectors),
        }

    def reread_cycles(self, moved: float, footprint: float) -> float:
        """The cost of reading `moved` bytes again from the cache that `footprint` bytes fit in."""
        if footprint <= self.cpu.l1_bytes * 0.75:
            return 0
        if footprint <= self.cpu.l2_bytes * 0.75:
            return moved / _L2_BYTES_PER_CYCLE
        in_cache = footprint <= self.cpu.l2_bytes * _OUTER_CACHE_IN_L2S
        return moved / (OUTER_BYTES_PER_CYCLE if in_cache else _MEMORY_BYTES_PER_CYCLE)


@dataclass(frozen=True)
class OnCpu(Generic[Operator]):
    """What the choices of every CPU variant start from."""

    definition: Definition
    operator: Operator
    device: Device

    @cached_property
    def machine(self) -> Machine:
        return Machine(self.device.cpu, float_atom(self.device.cpu))

    @cached_property
    def finishings(self) -> tuple[int, ...]:
        """The values of `finish_vectors`. Whether more than one pays depends on the core, so no estimate says."""
        parts = self.definition.parts or (self.definition,)
        return (1, _FINISH_VECTORS) if any(map(around_activation, parts)) else (1,)

    @cached_property
    def gelus(self) -> tuple[int, ...]:
        """The values of `short_gelu`. Only stored trials have the long one, where there is a short one."""
        return (int(not has_codes(self.definition) and with_short_gelu(self.definition) != self.definition),)

    def stepped(self, knobs: Knobs) -> Definition:
        """The task, with its steps as these knobs have them computed."""
        return with_short_gelu(self.definition) if knobs.get("short_gelu") and 1 in self.gelus else self.definition

    @cached_property
    def finishing_cycles(self) -> float:
        """To take one integer sum through the steps, and to store it."""
        definition = self.definition
        for_a_register = 2.5 + 6.5 * any(step.op in EXPONENTIAL for step in definition.steps)
        return for_a_register / self.machine.unit.lanes + 0.3 * is_planar(definition, definition.outputs[0].name)

    def is_legal(self, knobs: Knobs) -> bool:
        return True
