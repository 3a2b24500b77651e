"""The knobs of a Winograd convolution on a CPU, and an estimate of what each choice costs."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from tunefarm.compiler.graph.definition import Conv
from tunefarm.compiler.graph.sizes import (
    FLOAT_BYTES,
    is_planar,
    winograd_grid,
)
from tunefarm.compiler.variants.cpu.machine import OnCpu
from tunefarm.compiler.variants.variant import Knobs, Traits, combinations
from tunefarm.target.limits import ceil_div


class Tiling(NamedTuple):
    strips: int
    """Register tiles along Winograd's tiles."""
    blocks: int
    sheets: int
    """Groups of panels along the filters."""


@dataclass(frozen=True)
class Winograd(OnCpu[Conv]):
    size: int

    @property
    def _points(self) -> int:
        return (self.size + 2) ** 2

    @cached_property
    def _tiles(self) -> int:
        return math.prod(winograd_grid(self.operator, self.size))

    @cached_property
    def _transform_cycles(self) -> float:
        """For each tile. A planar image is read or written one value at a time."""
        definition, conv, lanes = self.definition, self.operator, self.machine.unit.lanes
        reading = 1.5 if is_planar(definition, conv.source) else 4 / math.gcd(conv.channels, lanes)
        writing = 1 if is_planar(definition, definition.outputs[0].name) else 3 / lanes
        return self._points * (conv.channels * reading + conv.filters * writing)

    def tiling(self, knobs: Knobs) -> Tiling:
        strips, sheet_width = ceil_div(self._tiles, knobs["rows"]), knobs["columns"] * knobs["panels"]
        return Tiling(strips, ceil_div(strips, knobs["block"]), ceil_div(self.operator.filters, sheet_width))

    def is_legal(self, knobs: Knobs) -> bool:
        return True

    def members(self) -> list[dict[str, int]]:
        conv, machine, found = self.operator, self.machine, []
        weight_bytes = self._points * conv.channels * conv.filters * self.definition.weight_format.bytes
        prefetches = (1, 0) if weight_bytes > machine.cpu.l2_bytes else (0,)
        for rows, columns in machine.tiles(self._tiles, conv.filters, 1):
            strips, all_panels = ceil_div(self._tiles, rows), ceil_div(conv.filters, columns)
            sheets = sorted({1, math.gcd(all_panels, 4)})
            for block, staged, panels in product(machine.blocks(strips), (0, 1), sheets):
                fixed = {"rows": rows, "columns": columns, "block": block, "staged": staged, "panels": panels}
                tiling = self.tiling(fixed)
                jobs = tiling.blocks * (tiling.sheets if staged else 1)
                if staged or jobs > 1:
                    found += combinations(fixed, prefetch=prefetches, parallel=machine.sharings(jobs))
        return found

    def estimate(self, knobs: Knobs) -> Traits:
        conv, machine, lanes, points = self.operator, self.machine, self.machine.unit.lanes, self._points
        rows, columns, block, staged = knobs["rows"], knobs["columns"], knobs["block"], knobs["staged"]
        strips, blocks, sheets = self.tiling(knobs)
        panels, width = sheets * knobs["panels"], columns * knobs["panels"]
        jobs = blocks * (sheets if staged else 1)
        tile_cycles = conv.channels * machine.step_cycles(rows, columns, lanes) + rows * columns / lanes + 8
        matrix_bytes = conv.channels * columns * self.definition.weight_format.bytes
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
            added_weights=panels * columns * points * conv.channels - conv.filters * conv.depth,
            memory_share=waiting / cycles,
            **machine.tile_traits(rows, columns),
        )
