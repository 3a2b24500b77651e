"""The knobs of a product, and an estimate of what each choice costs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from tunefarm.compiler.graph.sizes import FLOAT_BYTES
from tunefarm.compiler.variants.cuda.codes import dot_cost
from tunefarm.compiler.variants.cuda.launch import L2_HIT_SHARE, Launch, OnGpu, Operator
from tunefarm.compiler.variants.cuda.product.atoms import DP4A, FLOATS, Atom
from tunefarm.compiler.variants.cuda.product.tiling import CHUNK_WORDS, WARP_GRID, Prefetch, ProductTiling, Shape
from tunefarm.compiler.variants.variant import Knobs, Traits
from tunefarm.target.instructions import Instruction, instructions_of
from tunefarm.target.limits import (
    FIRST_WITH_WIDE_BANKS,
    MAX_SHARED_BYTES,
    MAX_THREADS,
    WARP,
    capability,
    ceil_div,
    multiprocessor,
)

_MOST_REGISTERS = 200
_SPARE_REGISTERS = 8
_MOST_THREADS = 256
_MOST_UNROLLED = 1024
_MOST_WASTE = 1.15
"""A tile is proposed only if its padding is within this factor of the least that any tile has."""
_SHARED_BYTES_A_CYCLE = 128


class LoadCost(NamedTuple):
    """What it takes a thread to load one side's tile of one step."""

    instructions: float
    held_words: float


class Totals(NamedTuple):
    """What a product's estimate needs besides its main loop."""

    multiplications: int
    """Of the plain algorithm."""
    left_values: int
    """The distinct ones that the left matrices are made of."""
    moved_bytes: float
    """With the first read of each value."""
    writing: float
    """A thread's instructions for each of its sums."""
    other_cycles: float = 0
    """Of the kernels before and after it."""


@dataclass(frozen=True)
class ProductChoices(OnGpu[Operator], ABC):
    """Each kind of product gives its shape and what its loaders cost."""

    atom: Atom

    @cached_property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def _left_cost(self, tiling: ProductTiling) -> LoadCost: ...

    def _right_cost(self, tiling: ProductTiling) -> LoadCost:
        turns = ceil_div(tiling.right_units, tiling.threads)
        return LoadCost((8 if self.shape.converted else 4) * turns, turns * tiling.held_words)

    @abstractmethod
    def _totals(self, tiling: ProductTiling) -> Totals: ...

    def _variations(self, knobs: dict[str, int], tiling: ProductTiling) -> list[dict[str, int]]:
        """A tiling's members, with the knobs that only this kind of product has."""
        return [knobs]

    @cached_property
    def _copies_async(self) -> bool:
        return Instruction.CP_ASYNC in instructions_of(self.gpu)

    def tiling(self, knobs: Knobs) -> ProductTiling:
        return ProductTiling(self.atom, self.shape, knobs)

    def is_legal(self, knobs: Knobs) -> bool:
        return self._fits(self.tiling(knobs))

    def _fits(self, tiling: ProductTiling) -> bool:
        fits = tiling.threads <= MAX_THREADS and tiling.shared_words * FLOAT_BYTES <= MAX_SHARED_BYTES
        return tiling.is_whole() and fits and (self._copies_async or tiling.prefetch != Prefetch.ASYNC)

    def members(self) -> list[dict[str, int]]:
        found = []
        for tile, chunks, (prefetch, stages) in product(self._tiles(), (1, 2, 4, 8), self._pipelines()):
            knobs = {**tile, "step": chunks * self.atom.inputs.lanes, "stages": stages, "prefetch": int(prefetch)}
            if self.atom.sums_in_half:
                knobs["interleave"] = int(self.tiling({**knobs, "interleave": 1}).is_whole())
            if self._fits(tiling := self.tiling(knobs)) and self._is_sensible(tiling):
                found += self._variations(knobs, tiling)
        return found

    def _pipelines(self) -> list[tuple[Prefetch, int]]:
        if self._copies_async and self.shape.is_copied:
            return [(Prefetch.NONE, 1), *((Prefetch.ASYNC, stages) for stages in (2, 3, 4))]
        return [(Prefetch.NONE, 1), (Prefetch.REGISTERS, 1), (Prefetch.REGISTERS, 2)]

    def _sides(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """Each a thread's share and a count of threads: down the rows, and across the columns."""
        shape = self.shape
        if self.atom.warp:
            down, across = ([size * warps for warps in (1, 2, 4)] for size in WARP_GRID)
            return list(product((2, 4, 8), down)), list(product((4, 8, 12, 16, 20), across))
        rows = [(each, down) for each in (2, 4, 8) for down in (2, 4, 8, 16, 32, 64)]
        # 49 Winograd tiles are 7 rows of 7, and the 169 pixels of a 13×13 image fit 8 rows of 22 or 7 of 25.
        for each, most in product((6, 7, 8, 10), (8, 16, 32)):
            rows.append((each, ceil_div(shape.rows, each * ceil_div(shape.rows, each * most))))
        return sorted(set(rows)), list(product(sorted({self.atom.chunk_columns, 8}), (1, 2, 4, 8, 16, 32)))

    def _tiles(self) -> Iterator[dict[str, int]]:
        shape = self.shape
        padded = {}
        for (rows, down), (columns, across) in product(*self._sides()):
            threads = shape.points * down * across
            if rows % shape.fold == 0 and threads % WARP == 0 and threads <= _MOST_THREADS:
                height, width = rows * down, columns * across
                blocks = ceil_div(shape.rows, height) * ceil_div(shape.columns, width)
                padded[rows, columns, down, across] = blocks * height * width
        most = max(min(padded.values()), shape.rows * shape.columns * _MOST_WASTE) * _MOST_WASTE
        for values, results in padded.items():
            if results <= most:
                yield dict(zip(("rows", "columns", "threads_down", "threads_across"), values, strict=True))

    def has_room(self, tiling: ProductTiling) -> bool:
        """Whether an SM has the registers and the shared memory that a block is estimated to need."""
        registers = self._registers(tiling)
        least = registers + _SPARE_REGISTERS
        if self.atom == FLOATS and self.shape.is_copied:
            # Where a block is short of registers, as on a Nano, ptxas stops reading these operands ahead.
            least -= tiling.rows + tiling.columns
        needs = tiling.threads, least, tiling.shared_words * FLOAT_BYTES
        return registers <= _MOST_REGISTERS and multiprocessor(self.gpu.arch).resident_blocks(*needs) > 0

    def _is_sensible(self, tiling: ProductTiling) -> bool:
        shape, per_word = self.shape, tiling.lanes // CHUNK_WORDS
        return (
            self.has_room(tiling)
            and (bool(self.atom.warp) or tiling.rows * tiling.columns * tiling.step <= _MOST_UNROLLED * per_word)
            and (tiling.step == self.atom.least_step or tiling.step < 2 * shape.depth)
            and (tiling.chunks > 1 or shape.depth < 4 * tiling.step or not shape.aligned or shape.points > 1)
            and (tiling.steps >= max(2, tiling.stages) or not tiling.prefetch)
        )

    def _registers(self, tiling: ProductTiling) -> int:
        sums = tiling.rows * tiling.columns
        if self.atom.sums_in_half and tiling.steps_a_sum == tiling.steps:
            sums = sums // 2 + 8
        elif self.atom.sums_in_half and not tiling.sums_stay_half:
            sums = sums * 3 // 2
        per_column = 2 if self.atom.warp else 8 / self.atom.chunk_columns
        operands = (3 - tiling.interleave) * tiling.rows + tiling.columns * per_column
        held = self._left_cost(tiling).held_words + self._right_cost(tiling).held_words
        return int(sums + (operands + held if tiling.prefetch else max(operands, held)) + 20)

    def _bank_conflicts(self, tiling: ProductTiling) -> float:
        """The share of multiply-adds that wait for a register. ptxas hardly tries to avoid that for half2."""
        if capability(self.gpu.arch) >= FIRST_WITH_WIDE_BANKS:
            return 0
        if self.atom.sums_in_half:
            return 0.25 if tiling.interleave else 0.34
        # With a second stage, it now and then places a large tile's sums badly: a third of them then wait.
        return 0.1 if tiling.stages == 1 else 0.15

    def _step_instructions(self, tiling: ProductTiling) -> float:
        """In the time of one on the float cores."""
        atom, cores = self.atom, multiprocessor(self.gpu.arch).cores
        products = tiling.rows * tiling.columns * tiling.step
        loading = self._left_cost(tiling).instructions + self._right_cost(tiling).instructions
        loading += 8 + 4 * (tiling.stages == 1)
        if not atom.warp:
            words = (tiling.rows + tiling.columns) * tiling.chunks * CHUNK_WORDS
            # Shared memory delivers a word for every four multiply-adds; a warp's equal addresses count about half.
            issued = products / (atom.columns * atom.depth) * (1 + self._bank_conflicts(tiling))
            if atom == DP4A:
                issued *= dot_cost(self.gpu)
            return max(issued + words / 4, 2.5 * words) + loading
        lane_words = 2 if atom.warp.by_words else CHUNK_WORDS
        read_bytes = (2 * tiling.rows + tiling.columns) * tiling.step * lane_words / atom.least_step * 2
        written_bytes = tiling.stage_words * FLOAT_BYTES / tiling.threads
        busy = products * cores / atom.per_cycle, (read_bytes + written_bytes) * cores / _SHARED_BYTES_A_CYCLE, loading
        return max(busy) + (sum(busy) - max(busy)) / 3

    @property
    def _bandwidth(self) -> float:
        return multiprocessor(self.gpu.arch).bytes_per_cycle * self.gpu.sms

    def traits(self, tiling: ProductTiling) -> Traits:
        shape, totals = self.shape, self._totals(tiling)
        sums = tiling.rows * tiling.columns
        flushing = (
            self.atom.sums_in_half * (1 if tiling.sums_stay_half else 2.5) * sums * tiling.steps / tiling.steps_a_sum
        )
        starting = sums / 2 + 20 * ceil_div(tiling.left_units, tiling.threads) + 30
        read = tiling.blocks * shape.points * tiling.steps * tiling.step * (tiling.height + tiling.width)
        source = min(shape.batches * shape.points * shape.rows * shape.depth, totals.left_values)
        once = source + shape.batches * shape.points * shape.depth * shape.columns
        launch = Launch(
            tiling.blocks,
            tiling.threads,
            self._registers(tiling),
            tiling.steps * self._step_instructions(tiling) + flushing + starting + totals.writing * sums,
            totals.moved_bytes + (read - once) * self.atom.inputs.bytes * (1 - L2_HIT_SHARE),
            tiling.shared_words * FLOAT_BYTES,
            (1 + bool(tiling.prefetch) + (tiling.stages - 1) / 4) * (sums * CHUNK_WORDS / tiling.lanes / 16) ** 0.5,
        )
        done = tiling.blocks * tiling.threads * sums * tiling.steps * tiling.step
        return launch.traits(
            self.gpu,
            totals.other_cycles,
            work=done / totals.multiplications,
            tile_rows=tiling.rows,
            tile_columns=tiling.columns,
            block_rows=tiling.height,
            block_columns=tiling.width,
            step=tiling.step,
            reuse=sums / (tiling.rows + tiling.columns),
            row_waste=tiling.strips * tiling.height / shape.rows,
            column_waste=tiling.panels * tiling.width / shape.columns,
            parallel=tiling.split,
            staged=tiling.stages,
            prefetch=tiling.prefetch,
        )
