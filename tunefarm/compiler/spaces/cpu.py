"""The variants for a CPU: their decisions, and an estimate of what each choice costs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from tunefarm.compiler.graph.definition import Conv, Definition, Join, Pool
from tunefarm.compiler.spaces.features import Knobs, Traits, Variant
from tunefarm.compiler.spaces.hardware import VectorUnit, vector_unit
from tunefarm.compiler.spaces.sizes import (
    FLOAT_BYTES,
    WIDEST_UNROLLED_WINDOW,
    band_rows,
    ceil_div,
    is_planar,
    suits_winograd,
)
from tunefarm.core.device import Cpu

# Round figures for an out-of-order core with two vector pipes.
_FMA_LATENCY = 4
_ISSUE_WIDTH = 4
_LAUNCH_CYCLES = 2000
_L2_BYTES_PER_CYCLE = 96
_OUTER_BYTES_PER_CYCLE = 24
_MEMORY_BYTES_PER_CYCLE = 6
_OUTER_CACHE_IN_L2S = 16
_MOST_ROWS = 14
"""Each row of a tile may need a general register for its address."""


def cpu_variants(definition: Definition, cpu: Cpu) -> list[Variant]:
    operator, machine = definition.operator, _Machine(cpu, vector_unit(cpu))
    if isinstance(operator, Conv) and not operator.depthwise:
        sizes = (2, 4) if suits_winograd(operator) else ()
        return [
            _Direct(definition, operator, machine),
            *(_Winograd(definition, operator, machine, size) for size in sizes),
        ]
    if isinstance(operator, Conv | Pool):
        return [_Sliding(definition, operator, machine)]
    return [_Plain(definition, machine)]


@dataclass(frozen=True)
class _Machine:
    cpu: Cpu
    unit: VectorUnit

    def sharings(self, jobs: int) -> tuple[int, ...]:
        return (1, 0) if jobs > 1 and self.cpu.cores > 1 else (0,)

    def balance(self, jobs: int, parallel: int) -> float:
        return jobs / (ceil_div(jobs, self.cpu.cores) * self.cpu.cores) if parallel else 1 / self.cpu.cores

    def elapsed(self, cycles: float, balance: float, launches: int) -> float:
        return cycles / (balance * self.cpu.cores) + launches * _LAUNCH_CYCLES

    def tiles(self, rows: int, columns: int, fold: int) -> Iterator[tuple[int, int]]:
        """The shapes that fit the registers and fill a fair part of them, for a product of this size."""
        lanes, narrow = self.unit.lanes, max(4, 1 << (columns - 1).bit_length())
        widths = [narrow] if narrow < lanes else range(lanes, min(columns + lanes, 6 * lanes + 1), lanes)
        for width in widths:
            vectors = ceil_div(width, lanes)
            fitting = (self.unit.registers - vectors - (1 if self.unit.fused else 2)) // vectors
            most = min(fitting, rows, _MOST_ROWS + 2 * (fold > 1))
            yield from ((height, width) for height in range(fold, most + 1, fold) if height * 2 >= most)

    def blocks(self, strips: int) -> list[int]:
        """Counts of register tiles for a job, growing in steps, each dividing the work evenly among the cores."""
        cores, sizes = self.cpu.cores, {strips}
        for wanted in (1, 2, 4, 8, 16, 64, 256):
            sizes.add(ceil_div(strips, ceil_div(strips, wanted * cores) * cores))
        return sorted(sizes)

    def step_cycles(self, rows: int, columns: int, unroll: int) -> float:
        vectors = ceil_div(columns, self.unit.lanes)
        products, loads = rows * vectors, rows + vectors
        return max(products / 2, loads / 2, _FMA_LATENCY) + (loads + 3 / unroll) / _ISSUE_WIDTH / 4

    def tile_traits(self, rows: int, columns: int) -> dict[str, float]:
        vectors = ceil_div(columns, self.unit.lanes)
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
        return moved / (_OUTER_BYTES_PER_CYCLE if in_cache else _MEMORY_BYTES_PER_CYCLE)


@dataclass(frozen=True)
class _Direct:
    definition: Definition
    conv: Conv
    machine: _Machine
    name: str = "direct"

    def members(self) -> list[dict[str, int]]:
        conv, machine, found = self.conv, self.machine, []
        pixels, channels = conv.stored[0] * conv.stored[1] * conv.fold, conv.channels // conv.groups
        unrolls = [channels] if channels <= 4 else [size for size in (1, 2, 4) if channels % size == 0]
        for rows, columns in machine.tiles(pixels, conv.filters // conv.groups, conv.fold):
            strips, panels = ceil_div(pixels, rows), conv.groups * ceil_div(conv.filters // conv.groups, columns)
            for block, staged in product(machine.blocks(strips), (0, 1) if conv.window.padded else (1,)):
                jobs = conv.batch * ceil_div(strips, block) * (panels if staged else 1)
                if staged or jobs > 1:
                    found += [
                        {
                            "rows": rows,
                            "columns": columns,
                            "block": block,
                            "staged": staged,
                            "unroll": unroll,
                            "parallel": parallel,
                        }
                        for unroll, parallel in product(unrolls, machine.sharings(jobs))
                    ]
        return found

    def traits(self, knobs: Knobs) -> Traits:
        conv, machine, lanes = self.conv, self.machine, self.machine.unit.lanes
        rows, columns, block, staged = knobs["rows"], knobs["columns"], knobs["block"], knobs["staged"]
        pixels, filters = conv.stored[0] * conv.stored[1] * conv.fold, conv.filters // conv.groups
        strips, panels = ceil_div(pixels, rows), conv.groups * ceil_div(filters, columns)
        blocks, tiles = conv.batch * ceil_div(strips, block), conv.batch * strips * panels
        jobs = blocks * (panels if staged else 1)
        stores = (
            rows
            * columns
            / conv.fold
            / (1 if is_planar(self.definition, self.definition.outputs[0].name) else lanes / 2)
        )
        cycles = tiles * (
            conv.depth * machine.step_cycles(rows, columns, knobs["unroll"]) + stores + 2 * conv.window.taps + 12
        )
        panel_bytes = conv.depth * columns * FLOAT_BYTES
        block_bytes = block * rows * conv.channels * FLOAT_BYTES
        if conv.window.padded:
            height = (
                conv.window.image[0] / (blocks / conv.batch) if staged else band_rows(conv, block * rows // conv.fold)
            )
            band_bytes = height * conv.window.image[1] * conv.channels * FLOAT_BYTES
            cycles += blocks * (
                band_bytes / 32 + machine.reread_cycles(band_bytes, band_bytes * (blocks if staged else 1))
            )
        waiting = (
            machine.reread_cycles(blocks * panels * panel_bytes, panels * panel_bytes)
            + machine.reread_cycles(blocks * panels * (block - 1) * panel_bytes, panel_bytes)
            + machine.reread_cycles(blocks * (panels - 1) * block_bytes, block_bytes + panel_bytes)
        )
        cycles += waiting + jobs * 10
        balance = machine.balance(jobs, knobs["parallel"]) * strips / (ceil_div(strips, block) * block)
        row_waste, column_waste = strips * rows / pixels, panels * columns / conv.filters
        return Traits(
            machine.elapsed(cycles, balance, knobs["parallel"] * (1 + (staged and conv.window.padded))),
            work=row_waste * column_waste,
            block_rows=block * rows,
            block_columns=columns if staged else conv.filters,
            step=knobs["unroll"],
            row_waste=row_waste,
            column_waste=column_waste,
            jobs=jobs,
            balance=balance,
            parallel=knobs["parallel"],
            staged=staged,
            inner_footprint=panel_bytes / machine.cpu.l1_bytes,
            outer_footprint=block_bytes / machine.cpu.l2_bytes,
            weight_footprint=panels * panel_bytes / machine.cpu.l2_bytes,
            memory_share=waiting / cycles,
            **machine.tile_traits(rows, columns),
        )


@dataclass(frozen=True)
class _Winograd:
    definition: Definition
    conv: Conv
    machine: _Machine
    size: int

    @property
    def name(self) -> str:
        return f"winograd{self.size}"

    @property
    def _tiles(self) -> int:
        height, width = self.conv.window.output
        return self.conv.batch * ceil_div(height, self.size) * ceil_div(width, self.size)

    def members(self) -> list[dict[str, int]]:
        conv, machine, found = self.conv, self.machine, []
        weight_bytes = (self.size + 2) ** 2 * conv.channels * conv.filters * FLOAT_BYTES
        prefetches = (1, 0) if weight_bytes > machine.cpu.l2_bytes / 2 else (0,)
        for rows, columns in machine.tiles(self._tiles, conv.filters, 1):
            strips = ceil_div(self._tiles, rows)
            for block, staged in product(machine.blocks(strips), (0, 1)):
                jobs = ceil_div(strips, block) * (ceil_div(conv.filters, columns) if staged else 1)
                if staged or jobs > 1:
                    found += [
                        {
                            "rows": rows,
                            "columns": columns,
                            "block": block,
                            "staged": staged,
                            "prefetch": prefetch,
                            "parallel": parallel,
                        }
                        for prefetch, parallel in product(prefetches, machine.sharings(jobs))
                    ]
        return found

    def traits(self, knobs: Knobs) -> Traits:
        conv, machine, lanes, points = self.conv, self.machine, self.machine.unit.lanes, (self.size + 2) ** 2
        rows, columns, block, staged = knobs["rows"], knobs["columns"], knobs["block"], knobs["staged"]
        strips, panels = ceil_div(self._tiles, rows), ceil_div(conv.filters, columns)
        blocks = ceil_div(strips, block)
        jobs = blocks * (panels if staged else 1)
        gather = lanes if is_planar(self.definition, conv.source) else 4
        scatter = lanes if is_planar(self.definition, self.definition.outputs[0].name) else 3
        cycles = strips * rows * points * (conv.channels * gather + conv.filters * scatter) / lanes
        cycles += (
            strips
            * panels
            * points
            * (conv.channels * machine.step_cycles(rows, columns, lanes) + rows * columns / lanes + 8)
        )
        matrix_bytes = conv.channels * columns * FLOAT_BYTES
        weight_bytes = panels * points * matrix_bytes
        input_bytes, product_bytes = (block * rows * points * width * FLOAT_BYTES for width in (conv.channels, columns))
        waiting = (
            machine.reread_cycles(blocks * weight_bytes, weight_bytes + input_bytes) / (1 + knobs["prefetch"])
            + machine.reread_cycles((strips - blocks) * weight_bytes, matrix_bytes)
            + machine.reread_cycles(blocks * panels * input_bytes, input_bytes + product_bytes)
            + machine.reread_cycles(2 * blocks * panels * product_bytes, product_bytes)
            + machine.reread_cycles(4 * blocks * input_bytes, input_bytes * (blocks if staged else 1))
        )
        cycles += waiting
        balance = machine.balance(jobs, knobs["parallel"]) * strips / (blocks * block)
        pixels = conv.batch * conv.window.output[0] * conv.window.output[1]
        row_waste, column_waste = strips * rows * self.size**2 / pixels, panels * columns / conv.filters
        return Traits(
            machine.elapsed(cycles, balance, knobs["parallel"] * (1 + staged)),
            work=row_waste * column_waste * points / (9 * self.size**2),
            block_rows=block * rows,
            block_columns=columns if staged else conv.filters,
            step=lanes,
            row_waste=row_waste,
            column_waste=column_waste,
            jobs=jobs,
            balance=balance,
            parallel=knobs["parallel"],
            staged=staged,
            prefetch=knobs["prefetch"],
            inner_footprint=(matrix_bytes + product_bytes) / machine.cpu.l1_bytes,
            outer_footprint=(input_bytes + product_bytes) / machine.cpu.l2_bytes,
            weight_footprint=weight_bytes / machine.cpu.l2_bytes,
            memory_share=waiting / cycles,
            **machine.tile_traits(rows, columns),
        )


@dataclass(frozen=True)
class _Sliding:
    definition: Definition
    operator: Conv | Pool
    machine: _Machine

    @property
    def name(self) -> str:
        return "depthwise" if isinstance(self.operator, Conv) else "pool"

    def members(self) -> list[dict[str, int]]:
        unit, channels, (height, width) = self.machine.unit, self.operator.channels, self.operator.window.output
        widest = 1 << channels.bit_length() - 1
        found = []
        for lanes in sorted({min(widest, unit.lanes), min(widest, 2 * unit.lanes)}):
            most = (unit.registers - 3) // ceil_div(lanes, unit.lanes)
            if self.operator.window.kernel[1] > WIDEST_UNROLLED_WINDOW:
                most = min(most, 4)
            runs = {ceil_div(width, ceil_div(width, wanted)) for wanted in range(1, min(most, 13) + 1)}
            for run, parallel in product(sorted(runs), self.machine.sharings(self.operator.batch * height)):
                orders = (0, 1) if run < width and lanes < channels else (0,)
                found += [{"run": run, "lanes": lanes, "by_channel": order, "parallel": parallel} for order in orders]
        return found

    def traits(self, knobs: Knobs) -> Traits:
        machine, window, channels, run, lanes = (
            self.machine,
            self.operator.window,
            self.operator.channels,
            knobs["run"],
            knobs["lanes"],
        )
        jobs, runs, parts = (
            self.operator.batch * window.output[0],
            ceil_div(window.output[1], run),
            ceil_div(channels, lanes),
        )
        vectors, weights = ceil_div(lanes, machine.unit.lanes), window.kernel[1] * isinstance(self.operator, Conv)
        products, loads = run * window.kernel[1] * vectors, (window.reach(1, run) + weights) * vectors
        registers = (run + weights + 1) * vectors / machine.unit.registers
        row_cycles = max(products / 2, loads / 2, window.kernel[1] * _FMA_LATENCY / 2) * max(1, registers) + 3
        cycles = jobs * runs * parts * (window.kernel[0] * row_cycles + 1.5 * run * vectors + 6)
        row_bytes = window.kernel[0] * window.image[1] * channels * FLOAT_BYTES
        waiting = knobs["by_channel"] * machine.reread_cycles(jobs * row_bytes, row_bytes)
        balance = machine.balance(jobs, knobs["parallel"])
        row_waste, column_waste = runs * run / window.output[1], parts * lanes / channels
        return Traits(
            machine.elapsed(cycles + waiting, balance, knobs["parallel"]),
            work=row_waste * column_waste,
            tile_rows=run,
            tile_columns=lanes,
            registers=registers,
            reuse=products / loads,
            row_waste=row_waste,
            column_waste=column_waste,
            jobs=jobs,
            balance=balance,
            parallel=knobs["parallel"],
            by_channel=knobs["by_channel"],
            inner_footprint=row_bytes / machine.cpu.l1_bytes,
            memory_share=waiting / (cycles + waiting),
        )


@dataclass(frozen=True)
class _Plain:
    """Copies and generic tasks, where the one decision is whether more threads repay their launch."""

    definition: Definition
    machine: _Machine

    @property
    def name(self) -> str:
        return "copy" if isinstance(self.definition.operator, Join) else "generic"

    @property
    def _jobs(self) -> int:
        output = self.definition.outputs[0]
        return output.shape[0] * output.shape[2] if self.definition.operator else output.size

    def members(self) -> list[dict[str, int]]:
        return [{"parallel": parallel} for parallel in self.machine.sharings(self._jobs)]

    def traits(self, knobs: Knobs) -> Traits:
        moved = sum(argument.size for argument in (*self.definition.inputs, *self.definition.outputs))
        cycles = 50 + moved * (FLOAT_BYTES / _OUTER_BYTES_PER_CYCLE if self.definition.operator else 1)
        balance = self.machine.balance(self._jobs, knobs["parallel"])
        elapsed = self.machine.elapsed(cycles, balance, knobs["parallel"])
        return Traits(elapsed, jobs=self._jobs, balance=balance, parallel=knobs["parallel"], memory_share=1)
