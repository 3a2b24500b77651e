"""The knobs of a direct convolution on a CPU, and an estimate of what each choice costs."""

import math
from functools import cached_property
from itertools import product

from tunefarm.compiler.graph.forms.images import Conv
from tunefarm.compiler.graph.sizes import FLOAT_BYTES, band_rows, is_planar
from tunefarm.compiler.variants.cpu.machine import OUTER_BYTES_PER_CYCLE, UNROLL, OnCpu, TileCounts
from tunefarm.compiler.variants.variant import Knobs, Traits, combinations
from tunefarm.core.precision import INT8
from tunefarm.target.limits import ceil_div

_FEWEST_FETCHING_TILES = 4
"""Fewer tiles would each spend more on the hints than the wait that they hide."""


class Direct(OnCpu[Conv]):
    @cached_property
    def _pixels(self) -> int:
        return self.operator.window.output[0] * self.operator.window.output[1]

    @cached_property
    def _store_cycles(self) -> float:
        """For each sum."""
        scattered = is_planar(self.definition, self.definition.outputs[0].name)
        return (0.3 if scattered else 2 / self.machine.unit.lanes) / self.operator.fold

    def counts(self, knobs: Knobs) -> TileCounts:
        """For the pixels of one image, and the filters of one group."""
        strips = ceil_div(self._pixels, knobs["rows"])
        panels = ceil_div(self.operator.filters // self.operator.groups, knobs["columns"])
        return TileCounts(strips, ceil_div(strips, knobs["block"]), panels)

    def is_legal(self, knobs: Knobs) -> bool:
        conv, rows = self.operator, knobs["rows"]
        whole_turns = conv.channels // conv.groups % knobs["unroll"] == 0
        return rows % conv.fold == 0 and rows <= self._pixels and whole_turns

    def gains_by_prefetch(self, block: int) -> bool:
        conv = self.operator
        weight_bytes = conv.depth * conv.filters * self.definition.weight_format.bytes
        return block >= _FEWEST_FETCHING_TILES and weight_bytes > self.machine.cpu.l1_bytes

    def members(self) -> list[dict[str, int]]:
        conv, machine, found = self.operator, self.machine, []
        channels = conv.channels // conv.groups
        # Codes are always finished several registers at a time.
        finishings = (1,) if self.definition.outputs[0].format == INT8 else self.finishings
        unrolls = [channels] if channels <= UNROLL else sorted({1, math.gcd(channels, UNROLL)})
        for rows, columns in machine.tiles(self._pixels, conv.filters // conv.groups, conv.fold):
            strips = ceil_div(self._pixels, rows)
            for block, staged in product(machine.blocks(strips), (0, 1) if conv.window.padded else (1,)):
                fixed = {"rows": rows, "columns": columns, "block": block, "staged": staged}
                counts = self.counts(fixed)
                jobs = conv.batch * counts.blocks * (conv.groups * counts.panels if staged else 1)
                if staged or jobs > 1:
                    found += combinations(
                        fixed,
                        unroll=unrolls,
                        parallel=machine.sharings(jobs),
                        finish_vectors=finishings,
                        short_gelu=self.gelus,
                    )
        return found + [{**one, "prefetch": 1} for one in found if self.gains_by_prefetch(one["block"])]

    def _padding_cycles(self, block_rows: int, blocks: int, staged: int) -> float:
        conv, (height, width) = self.operator, self.operator.window.image
        if not conv.window.padded:
            return 0
        copies, rows = (1, conv.batch * height) if staged else (blocks, band_rows(conv, block_rows // conv.fold))
        size = rows * width * conv.channels * FLOAT_BYTES
        return copies * (size / self.machine.unit.lanes / FLOAT_BYTES + self.machine.reread_cycles(size, size))

    def added_weights(self, knobs: Knobs) -> int:
        conv = self.operator
        return (conv.groups * self.counts(knobs).panels * knobs["columns"] - conv.filters) * conv.depth

    def tile_cycles(self, knobs: Knobs) -> float:
        conv, rows, columns = self.operator, knobs["rows"], knobs["columns"]
        multiplying = self.machine.product_cycles(rows, columns, conv.depth, knobs["unroll"])
        return multiplying + (rows * columns * self._store_cycles + 2 * conv.window.taps + 12)

    def estimate(self, knobs: Knobs) -> Traits:
        conv, machine = self.operator, self.machine
        rows, columns, block, staged = knobs["rows"], knobs["columns"], knobs["block"], knobs["staged"]
        counts = self.counts(knobs)
        strips, blocks, panels = counts.strips, conv.batch * counts.blocks, conv.groups * counts.panels
        jobs = blocks * (panels if staged else 1)
        panel_bytes = conv.depth * columns * self.definition.weight_format.bytes
        block_bytes = block * rows * conv.channels * FLOAT_BYTES
        prefetch = knobs.get("prefetch", 0)
        waiting = (
            machine.reread_cycles(blocks * panels * panel_bytes, panels * panel_bytes) / (1 + prefetch)
            + machine.reread_cycles(blocks * panels * (block - 1) * panel_bytes, panel_bytes)
            + machine.reread_cycles(blocks * (panels - 1) * block_bytes, block_bytes + panel_bytes)
            + self._padding_cycles(block * rows, blocks, staged)
        )
        if knobs["parallel"] and blocks < machine.cpu.cores:
            # Split by channel, the cores trade pixels with those that run the layers before and after.
            waiting += conv.batch * self._pixels * (conv.channels + conv.filters) * FLOAT_BYTES / OUTER_BYTES_PER_CYCLE
        cycles = conv.batch * strips * panels * self.tile_cycles(knobs) + waiting + jobs * 10
        launches = 2 if staged and conv.window.padded else 1
        fullness = conv.batch * strips / (blocks * block)
        row_waste, column_waste = strips * rows / self._pixels, panels * columns / conv.filters
        return machine.shared_out(cycles, jobs, knobs["parallel"], launches, fullness)._replace(
            work=row_waste * column_waste,
            block_rows=block * rows,
            block_columns=columns if staged else conv.filters,
            step=knobs["unroll"],
            row_waste=row_waste,
            column_waste=column_waste,
            staged=staged,
            prefetch=prefetch,
            finish_vectors=knobs.get("finish_vectors", 1),
            inner_footprint=panel_bytes / machine.cpu.l1_bytes,
            outer_footprint=block_bytes / machine.cpu.l2_bytes,
            weight_footprint=panels * panel_bytes / machine.cpu.l2_bytes,
            added_weights=self.added_weights(knobs),
            memory_share=waiting / cycles,
            **machine.tile_traits(rows, columns),
        )
