"""The knobs of staged products, and an estimate of what each choice costs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from tunefarm.compiler.graph.definition import Conv
from tunefarm.compiler.graph.sizes import FLOAT_BYTES, is_planar, winograd_grid
from tunefarm.compiler.variants.cuda.launch import L2_HIT_SHARE, LAUNCH_CYCLES, Launch, OnGpu, moved_bytes
from tunefarm.compiler.variants.cuda.staged.tiling import CHUNK_WORDS, WARP_GRID, Atom, Prefetch, Shape, Tiling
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
_FEWEST_STEPS_A_PART = 4
_SHARED_BYTES_A_CYCLE = 128


@dataclass(frozen=True)
class Staged(OnGpu[Conv]):
    atom: Atom

    @cached_property
    def shape(self) -> Shape:
        conv, (height, width) = self.operator, self.operator.window.output
        sizes = conv.groups, conv.batch * height * width, conv.filters // conv.groups, conv.depth
        return Shape(*sizes, self._aligned, conv.fold)

    @property
    def _aligned(self) -> bool:
        conv, storage = self.operator, self.atom.storage
        same_type = self.definition.argument(conv.source).storage == storage
        whole = conv.channels // conv.groups % storage.lanes == 0
        return same_type and whole and not is_planar(self.definition, conv.source)

    @cached_property
    def _copies_async(self) -> bool:
        return Instruction.CP_ASYNC in instructions_of(self.gpu)

    def tiling(self, knobs: Knobs) -> Tiling:
        return Tiling(self.atom, self.shape, knobs)

    def is_legal(self, knobs: Knobs) -> bool:
        return self._fits(self.tiling(knobs))

    def _fits(self, tiling: Tiling) -> bool:
        fits = tiling.threads <= MAX_THREADS and tiling.shared_words * FLOAT_BYTES <= MAX_SHARED_BYTES
        return tiling.is_whole() and fits and (self._copies_async or tiling.prefetch != Prefetch.ASYNC)

    def members(self) -> list[dict[str, int]]:
        found = []
        for tile, chunks, (prefetch, stages) in product(self._tiles(), (1, 2, 4, 8), self._pipelines()):
            knobs = {**tile, "step": chunks * self.atom.storage.lanes, "stages": stages, "prefetch": int(prefetch)}
            if self.atom.sums_in_half:
                knobs["interleave"] = int(self.tiling({**knobs, "interleave": 1}).is_whole())
            if self._fits(tiling := self.tiling(knobs)) and self._is_sensible(tiling):
                found += self._splits(knobs, tiling)
        return found

    def _pipelines(self) -> list[tuple[Prefetch, int]]:
        if self._copies_async and self.shape.aligned and self.shape.sheets == 1:
            return [(Prefetch.NONE, 1), *((Prefetch.ASYNC, stages) for stages in (2, 3, 4))]
        return [(Prefetch.NONE, 1), (Prefetch.REGISTERS, 1), (Prefetch.REGISTERS, 2)]

    def _splits(self, knobs: dict[str, int], tiling: Tiling) -> list[dict[str, int]]:
        """A sum is split only where the blocks would otherwise leave much of the GPU idle."""
        warps, room = tiling.blocks * ceil_div(tiling.threads, WARP), 8 * self.gpu.sms
        useful = [n for n in (2, 4, 8) if warps * n <= 2 * room and tiling.steps >= n * _FEWEST_STEPS_A_PART]
        return [{**knobs, "split": split} for split in (1, *useful)]

    def _sides(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """Each a thread's share and a count of threads: down the rows, and across the columns."""
        shape = self.shape
        if self.atom.depth:
            down, across = ([size * warps for warps in (1, 2, 4)] for size in WARP_GRID)
            return list(product((2, 4, 8), down)), list(product((4, 8, 12, 16, 20), across))
        rows = [(each, down) for each in (2, 4, 8) for down in (2, 4, 8, 16, 32, 64)]
        # 49 Winograd tiles are 7 rows of 7, and the 169 pixels of a 13×13 image fit 8 rows of 22 or 7 of 25.
        for each, most in product((6, 7, 8, 10), (8, 16, 32)):
            rows.append((each, ceil_div(shape.rows, each * ceil_div(shape.rows, each * most))))
        return sorted(set(rows)), list(product(sorted({self.atom.storage.lanes, 8}), (1, 2, 4, 8, 16, 32)))

    def _tiles(self) -> Iterator[dict[str, int]]:
        shape = self.shape
        tiles = [
            (
                ceil_div(shape.rows, rows * down)
                * ceil_div(shape.columns, columns * across)
                * rows
                * columns
                * down
                * across,
                (rows, columns, down, across),
            )
            for (rows, down), (columns, across) in product(*self._sides())
            if rows % shape.fold == 0 and (threads := shape.sheets * down * across) % WARP == 0
            if threads <= _MOST_THREADS
        ]
        least = min(padded for padded, _ in tiles)
        for padded, values in tiles:
            if padded <= max(least, shape.rows * shape.columns * _MOST_WASTE) * _MOST_WASTE:
                yield dict(zip(("rows", "columns", "threads_down", "threads_across"), values, strict=True))

    def _is_sensible(self, tiling: Tiling) -> bool:
        registers, sm = self._registers(tiling), multiprocessor(self.gpu.arch)
        narrowest = max(self.atom.depth, tiling.lanes)
        per_word = tiling.lanes // CHUNK_WORDS
        return (
            registers <= _MOST_REGISTERS
            and sm.resident_blocks(tiling.threads, registers + _SPARE_REGISTERS, tiling.shared_words * FLOAT_BYTES) > 0
            and (bool(self.atom.depth) or tiling.rows * tiling.columns * tiling.step <= _MOST_UNROLLED * per_word)
            and (tiling.step == narrowest or tiling.step < 2 * self.shape.depth)
            and (
                tiling.chunks > 1
                or self.shape.depth < 4 * tiling.step
                or not self.shape.aligned
                or self.shape.sheets > 1
            )
            and (tiling.steps >= max(2, tiling.stages) or not tiling.prefetch)
        )

    def _left_cost(self, tiling: Tiling) -> tuple[float, float]:
        """A thread's instructions to load one step's left tile, and the words that it holds meanwhile."""
        conv, turns = self.operator, ceil_div(tiling.left_units, tiling.threads)
        if not self.shape.aligned:
            return turns * tiling.lanes * (8 if conv.window.taps == 1 else 22), turns * (CHUNK_WORDS + 6)
        shared_tap = conv.channels // conv.groups % tiling.step == 0
        addressing = 5 * turns if conv.window.taps == 1 else 12 * turns + (15 if shared_tap else 30)
        return addressing, turns * (CHUNK_WORDS * (tiling.prefetch != Prefetch.ASYNC) + 2 + (conv.window.taps > 1))

    def _registers(self, tiling: Tiling) -> int:
        sums = tiling.rows * tiling.columns
        if self.atom.sums_in_half:
            sums = (
                sums // 2 + 8
                if tiling.steps_a_sum == tiling.steps
                else sums
                if tiling.sums_stay_half
                else sums * 3 // 2
            )
        operands = (3 - tiling.interleave) * tiling.rows + tiling.columns * (2 if self.atom.depth else 8 / tiling.lanes)
        held = self._left_cost(tiling)[1]
        held += ceil_div(tiling.right_units, tiling.threads) * CHUNK_WORDS * (tiling.prefetch != Prefetch.ASYNC)
        return int(sums + (operands + held if tiling.prefetch else max(operands, held)) + 20)

    def _bank_conflicts(self, tiling: Tiling) -> float:
        """The share of multiply-adds that wait for a register. ptxas hardly tries to avoid that for half2."""
        if capability(self.gpu.arch) >= FIRST_WITH_WIDE_BANKS:
            return 0
        return (0.34, 0.25)[tiling.interleave] if self.atom.sums_in_half else 0.1

    def _step_instructions(self, tiling: Tiling) -> float:
        """In the time of one on the float cores."""
        atom, cores = self.atom, multiprocessor(self.gpu.arch).cores
        products = tiling.rows * tiling.columns * tiling.step
        loading = self._left_cost(tiling)[0] + 4 * ceil_div(tiling.right_units, tiling.threads)
        loading += 8 + 4 * (tiling.stages == 1)
        if not atom.depth:
            words = (tiling.rows + tiling.columns) * tiling.chunks * CHUNK_WORDS
            # Shared memory delivers a word for every four multiply-adds; a warp's equal addresses count about half.
            issued = products * CHUNK_WORDS / tiling.lanes * (1 + self._bank_conflicts(tiling))
            return max(issued + words / 4, 2.5 * words) + loading
        read_bytes = (2 * tiling.rows + tiling.columns) * tiling.step * CHUNK_WORDS / atom.depth * 2
        written_bytes = tiling.stage_words * FLOAT_BYTES / tiling.threads
        busy = products * cores / atom.per_cycle, (read_bytes + written_bytes) * cores / _SHARED_BYTES_A_CYCLE, loading
        return max(busy) + (sum(busy) - max(busy)) / 3

    def _around(self, tiling: Tiling) -> tuple[float, float, float]:
        """The bytes that the product must move, a thread's instructions to write, and other kernels' cycles."""
        writing = (5 + 2 * len(self.definition.steps)) * tiling.rows * tiling.columns / self.shape.fold
        if tiling.split == 1:
            return moved_bytes(self.definition), writing, 0
        parts = tiling.split * self.shape.batches * self.shape.rows * self.shape.columns * FLOAT_BYTES
        return moved_bytes(self.definition) + parts, writing, LAUNCH_CYCLES + parts / self._bandwidth

    @property
    def _bandwidth(self) -> float:
        return multiprocessor(self.gpu.arch).bytes_per_cycle * self.gpu.sms

    def estimate(self, knobs: Knobs) -> Traits:
        conv, shape, tiling = self.operator, self.shape, self.tiling(knobs)
        sums, (moved, writing, extra_cycles) = tiling.rows * tiling.columns, self._around(tiling)
        flushing = (
            self.atom.sums_in_half * (1 if tiling.sums_stay_half else 2.5) * sums * tiling.steps / tiling.steps_a_sum
        )
        starting = sums / 2 + 20 * ceil_div(tiling.left_units, tiling.threads) + 30
        read = tiling.blocks * shape.sheets * tiling.steps * tiling.step * (tiling.height + tiling.width)
        source = min(
            shape.batches * shape.sheets * shape.rows * shape.depth, self.definition.argument(conv.source).size
        )
        once = source + shape.batches * shape.sheets * shape.depth * shape.columns
        launch = Launch(
            tiling.blocks,
            tiling.threads,
            self._registers(tiling),
            tiling.steps * self._step_instructions(tiling) + flushing + starting + writing,
            moved + (read - once) * self.atom.storage.bytes * (1 - L2_HIT_SHARE),
            tiling.shared_words * FLOAT_BYTES,
            (1 + bool(tiling.prefetch) + (tiling.stages - 1) / 4) * (sums * CHUNK_WORDS / tiling.lanes / 16) ** 0.5,
        )
        done = tiling.blocks * tiling.threads * sums * tiling.steps * tiling.step
        packed_depth = ceil_div(shape.depth, tiling.lanes) * tiling.lanes
        packed = shape.batches * shape.sheets * tiling.panels * tiling.width * packed_depth
        return launch.traits(
            self.gpu,
            extra_cycles,
            work=done / (conv.batch * math.prod(conv.window.output) * conv.filters * conv.depth),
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
            added_weights=packed - conv.filters * conv.depth,
        )


@dataclass(frozen=True)
class StagedWinograd(Staged):
    size: int = 2

    @cached_property
    def shape(self) -> Shape:
        conv = self.operator
        return Shape((self.size + 2) ** 2, math.prod(winograd_grid(conv, self.size)), conv.filters, conv.channels)

    def _fits(self, tiling: Tiling) -> bool:
        return self.operator.channels % tiling.lanes == 0 and super()._fits(tiling)

    def _splits(self, knobs: dict[str, int], tiling: Tiling) -> list[dict[str, int]]:
        return [knobs]

    def _left_cost(self, tiling: Tiling) -> tuple[float, float]:
        turns = ceil_div(tiling.left_units, tiling.threads)
        return 5 * turns, turns * (CHUNK_WORDS * (tiling.prefetch != Prefetch.ASYNC) + 2)

    def _around(self, tiling: Tiling) -> tuple[float, float, float]:
        shape, size = self.shape, self.atom.storage.bytes
        transformed = shape.batches * shape.rows * (shape.depth + shape.columns) * size
        others = 2 * LAUNCH_CYCLES + (moved_bytes(self.definition) + transformed) / self._bandwidth
        return (
            transformed + shape.batches * shape.depth * shape.columns * size,
            3 * tiling.rows * tiling.columns,
            others,
        )


class FusedWinograd(StagedWinograd):
    """A block makes all the points of its tiles, so nothing transformed goes to memory."""

    @cached_property
    def shape(self) -> Shape:
        conv = self.operator
        tiles = math.prod(winograd_grid(conv, self.size))
        return Shape(1, tiles, conv.filters, conv.channels, sheets=(self.size + 2) ** 2)

    def _fits(self, tiling: Tiling) -> bool:
        return self._aligned and super()._fits(tiling)

    def _left_cost(self, tiling: Tiling) -> tuple[float, float]:
        points, turns = self.shape.sheets, ceil_div(tiling.height * tiling.chunks * CHUNK_WORDS, tiling.threads)
        return turns * points * 5, turns * (points + 6)

    def _around(self, tiling: Tiling) -> tuple[float, float, float]:
        conv, sums = self.operator, tiling.rows * tiling.columns
        grown = (self.shape.sheets - conv.window.taps) * conv.channels * conv.filters * self.atom.storage.bytes
        return moved_bytes(self.definition) + grown, (3 + 2 * (1 + len(self.definition.steps)) / conv.fold) * sums, 0
