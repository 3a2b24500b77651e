"""The decisions of a convolution on a CPU, and an estimate of what each choice costs."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from tunefarm.compiler.graph.definition import Conv, Definition
from tunefarm.compiler.spaces.cpu_machine import OUTER_BYTES_PER_CYCLE, Machine
from tunefarm.compiler.spaces.features import Knobs, Traits, combinations
from tunefarm.compiler.spaces.sizes import FLOAT_BYTES, band_rows, is_planar
from tunefarm.target.limits import ceil_div


@dataclass(frozen=True)
class Direct:
    definition: Definition
    conv: Conv
    machine: Machine
    name: str = "direct"

    @cached_property
    def _pixels(self) -> int:
        return self.conv.window.output[0] * self.conv.window.output[1]

    @cached_property
    def _store_cycles(self) -> float:
        """For each sum."""
        scattered = is_planar(self.definition, self.definition.outputs[0].name)
        return (1 if scattered else 2 / self.machine.unit.lanes) / self.conv.fold

    def _panels(self, columns: int) -> int:
        return self.conv.groups * ceil_div(self.conv.filters // self.conv.groups, columns)

    def members(self) -> list[dict[str, int]]:
        conv, machine, found = self.conv, self.machine, []
        channels = conv.channels // conv.groups
        unrolls = [channels] if channels <= 4 else sorted({1, math.gcd(channels, 4)})
        for rows, columns in machine.tiles(self._pixels, conv.filters // conv.groups, conv.fold):
            strips = ceil_div(self._pixels, rows)
            for block, staged in product(machine.blocks(strips), (0, 1) if conv.window.padded else (1,)):
                jobs = conv.batch * ceil_div(strips, block) * (self._panels(columns) if staged else 1)
                if staged or jobs > 1:
                    fixed = {"rows": rows, "columns": columns, "block": block, "staged": staged}
                    found += combinations(fixed, unroll=unrolls, parallel=machine.sharings(jobs))
        return found

    def _padding_cycles(self, block_rows: int, blocks: int, staged: int) -> float:
        conv, (height, width) = self.conv, self.conv.window.image
        if not conv.window.padded:
            return 0
        copies, rows = (1, conv.batch * height) if staged else (blocks, band_rows(conv, block_rows // conv.fold))
        size = rows * width * conv.channels * FLOAT_BYTES
        return copies * (size / self.machine.unit.lanes / FLOAT_BYTES + self.machine.reread_cycles(size, size))

    def traits(self, knobs: Knobs) -> Traits:
        conv, machine = self.conv, self.machine
        rows, columns, block, staged = knobs["rows"], knobs["columns"], knobs["block"], knobs["staged"]
        strips, panels = ceil_div(self._pixels, rows), self._panels(columns)
        blocks = conv.batch * ceil_div(strips, block)
        jobs = blocks * (panels if staged else 1)
        tile_cycles = conv.depth * machine.step_cycles(rows, columns, knobs["unroll"])
        tile_cycles += rows * columns * self._store_cycles + 2 * conv.window.taps + 12
        panel_bytes, block_bytes = conv.depth * columns * FLOAT_BYTES, block * rows * conv.channels * FLOAT_BYTES
        waiting = (
            machine.reread_cycles(blocks * panels * panel_bytes, panels * panel_bytes)
            + machine.reread_cycles(blocks * panels * (block - 1) * panel_bytes, panel_bytes)
            + machine.reread_cycles(blocks * (panels - 1) * block_bytes, block_bytes + panel_bytes)
            + self._padding_cycles(block * rows, blocks, staged)
        )
        if knobs["parallel"] and blocks < machine.cpu.cores:
            # Split by channel, the cores trade pixels with those that run the layers before and after.
            waiting += conv.batch * self._pixels * (conv.channels + conv.filters) * FLOAT_BYTES / OUTER_BYTES_PER_CYCLE
        cycles = conv.batch * strips * panels * tile_cycles + waiting + jobs * 10
        balance = machine.balance(jobs, knobs["parallel"], conv.batch * strips / (blocks * block))
        row_waste, column_waste = strips * rows / self._pixels, panels * columns / conv.filters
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
class Winograd:
    definition: Definition
    conv: Conv
    machine: Machine
    size: int

    @property
    def name(self) -> str:
        return f"winograd{self.size}"

    @property
    def _points(self) -> int:
        return (self.size + 2) ** 2

    @cached_property
    def _tiles(self) -> int:
        height, width = self.conv.window.output
        return self.conv.batch * ceil_div(height, self.size) * ceil_div(width, self.size)

    @cached_property
    def _transform_cycles(self) -> float:
        """For each tile. A planar image is read or written one value at a time."""
        definition, conv, lanes = self.definition, self.conv, self.machine.unit.lanes
        reading = 1.5 if is_planar(definition, conv.source) else 4 / math.gcd(conv.channels, lanes)
        writing = 1 if is_planar(definition, definition.outputs[0].name) else 3 / lanes
        return self._points * (conv.channels * reading + conv.filters * writing)

    def members(self) -> list[dict[str, int]]:
        conv, machine, found = self.conv, self.machine, []
        weight_bytes = self._points * conv.channels * conv.filters * FLOAT_BYTES
        prefetches = (1, 0) if weight_bytes > machine.cpu.l2_bytes else (0,)
        for rows, columns in machine.tiles(self._tiles, conv.filters, 1):
            strips, all_panels = ceil_div(self._tiles, rows), ceil_div(conv.filters, columns)
            sheets = sorted({1, math.gcd(all_panels, 4)})
            for block, staged, panels in product(machine.blocks(strips), (0, 1), sheets):
                jobs = ceil_div(strips, block) * (all_panels // panels if staged else 1)
                if staged or jobs > 1:
                    fixed = {"rows": rows, "columns": columns, "block": block, "staged": staged, "panels": panels}
                    found += combinations(fixed, prefetch=prefetches, parallel=machine.sharings(jobs))
        return found

    def traits(self, knobs: Knobs) -> Traits:
        conv, machine, lanes, points = self.conv, self.machine, self.machine.unit.lanes, self._points
        rows, columns, block, staged = knobs["rows"], knobs["columns"], knobs["block"], knobs["staged"]
        strips, panels = ceil_div(self._tiles, rows), ceil_div(conv.filters, columns)
        blocks, sheets, width = ceil_div(strips, block), panels // knobs["panels"], columns * knobs["panels"]
        jobs = blocks * (sheets if staged else 1)
        tile_cycles = conv.channels * machine.step_cycles(rows, columns, lanes) + rows * columns / lanes + 8
        matrix_bytes = conv.channels * columns * FLOAT_BYTES
        weight_bytes = panels * points * matrix_bytes
        input_bytes, product_bytes = (block * rows * points * count * FLOAT_BYTES for count in (conv.channels, width))
        waiting = (
            machine.reread_cycles(blocks * weight_bytes, weight_bytes + input_bytes) / (1 + knobs["prefetch"])
            + machine.reread_cycles((strips - blocks) * weight_bytes, matrix_bytes)
            + machine.reread_cycles(blocks * sheets * input_bytes, input_bytes + product_bytes)
            + machine.reread_cycles(blocks * (panels - sheets) * input_bytes, input_bytes / points + matrix_bytes)
            + machine.reread_cycles(2 * blocks * sheets * product_bytes, product_bytes)
            + machine.reread_cycles(4 * blocks * input_bytes, input_bytes * (blocks if staged else 1))
        )
        cycles = strips * (rows * self._transform_cycles + panels * points * tile_cycles + sheets * rows * 20) + waiting
        balance = machine.balance(jobs, knobs["parallel"], strips / (blocks * block))
        row_waste = strips * rows * self.size**2 / (conv.batch * conv.window.output[0] * conv.window.output[1])
        column_waste = panels * columns / conv.filters
        return Traits(
            machine.elapsed(cycles, balance, knobs["parallel"] * (1 + staged)),
            work=row_waste * column_waste * points / (9 * self.size**2),
            block_rows=block * rows,
            block_columns=width,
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
