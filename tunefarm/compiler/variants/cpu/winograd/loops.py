"""Winograd convolution on a CPU, a block of tiles at a time so that the transformed values stay in cache."""

import math

from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import KernelBody, unravel
from tunefarm.compiler.loops.nest import Buffer, Expr, load, smaller, spread
from tunefarm.compiler.loops.winograd import Slots, Winograd
from tunefarm.compiler.variants.cpu.machine import LINE_FLOATS
from tunefarm.compiler.variants.cpu.register_tile import RegisterTile, panel_widths, sharing
from tunefarm.compiler.variants.cpu.winograd import space
from tunefarm.compiler.variants.variant import Knobs
from tunefarm.target.limits import ceil_div


class _Blocked:
    """A strip is the `rows` tiles that share a register tile. Transformed, it is [point][chunk][row][channel].

    A group is `panels` panels of filters, which take turns at each point of the input while it is in cache.
    """

    def __init__(self, body: KernelBody, choices: space.Winograd, knobs: Knobs) -> None:
        conv = choices.operator
        self.nest, self.conv, self.winograd = body.nest, conv, Winograd(body, conv, choices.size)
        self.rows, self.columns, self.block = knobs["rows"], knobs["columns"], knobs["block"]
        self.transforms_first, self.prefetch = knobs["staged"], knobs["prefetch"]
        self.sharing = sharing(knobs)
        self.atom = choices.machine.atom
        self.chunk = math.gcd(conv.channels, self.atom.lanes)
        self.strips, self.blocks, all_panels = choices.counts(knobs)
        self.groups = all_panels // knobs["panels"]
        self.panels, self.width = knobs["panels"], knobs["panels"] * self.columns
        # The spare line keeps a tile's points out of one another's cache sets.
        self.point_step = conv.channels * self.rows + LINE_FLOATS
        self.strip_step = self.point_step * self.winograd.points
        self.weights = body.pack(
            conv,
            ("filter", self.groups, self.width),
            ("tap", self.winograd.points, 1),
            ("filter", self.panels, self.columns),
            ("channel", conv.channels, 1),
            ("filter", self.columns, 1),
            mix=self.winograd.mix,
        )

    def emit(self) -> None:
        nest, blocks = self.nest, self.blocks
        if self.transforms_first:
            inputs = nest.scratch("transformed", self.strips * self.strip_step, dtype=self.atom.input, scope="global")
            with nest.loop(self.strips * self.rows, self.sharing) as tile:
                self._transform(inputs, tile, tile)
            with nest.loop(blocks * self.groups, self.sharing) as job:
                block, group = unravel(job, blocks, self.groups)
                self._group(inputs, block * self.block, block, group)
            return
        with nest.loop(blocks, self.sharing) as block:
            inputs = nest.scratch("transformed", self.block * self.strip_step, dtype=self.atom.input, scope="global")
            with nest.loop(self._strips_in(block) * self.rows) as slot:
                self._transform(inputs, slot, block * self.block * self.rows + slot)
            with nest.loop(self.groups) as group:
                self._group(inputs, 0, block, group)

    def _strips_in(self, block: Expr) -> Expr:
        return smaller(self.block, self.strips - block * self.block) if self.strips % self.block else self.block

    def _transform(self, inputs: Buffer, slot: Expr, tile: Expr) -> None:
        nest, chunk = self.nest, self.chunk
        between = nest.scratch("between", self.winograd.points * chunk)
        start = slot // self.rows * self.strip_step + slot % self.rows * chunk
        with nest.loop(self.conv.channels // chunk) as part, nest.vector(chunk) as lane:
            points = Slots(inputs, start + part * self.rows * chunk + lane, self.point_step)
            tile = smaller(tile, self.winograd.tiles - 1)
            self.winograd.transform_input(tile, part * chunk + lane, Slots(between, lane, chunk), points)

    def _group(self, inputs: Buffer, first_strip: Expr, block: Expr, group: Expr) -> None:
        nest, points, width, tiles = self.nest, self.winograd.points, self.width, self.block * self.rows
        tile_step = points * width + LINE_FLOATS
        products = nest.scratch("products", tiles * tile_step, dtype=self.atom.accumulator, scope="global")
        with nest.loop(points) as point, nest.loop(self.panels) as panel, nest.loop(self._strips_in(block)) as strip:
            start = (first_strip + strip) * self.strip_step + point * self.point_step
            tile = self._multiply(inputs, start, (group * points + point) * self.panels + panel, strip)
            for row, column in tile.cells():
                place = (strip * self.rows + row) * tile_step + point * width + panel * self.columns + column
                nest.store(products, place, tile.at(row, column))
        between = nest.scratch("between", points * self.atom.lanes)
        with nest.loop(smaller(tiles, self.winograd.tiles - block * tiles)) as slot:
            for filters in panel_widths(nest, group, width, self.conv.filters):
                for column, lane in spread(nest, filters, self.atom.lanes, "serial"):
                    sums = Slots(products, slot * tile_step + column, width)
                    slots = Slots(between, lane, self.atom.lanes)
                    self.winograd.transform_output(block * tiles + slot, group * width + column, sums, slots)

    def _multiply(self, inputs: Buffer, start: Expr, matrix: Expr, strip: Expr) -> RegisterTile:
        nest, chunk, chunks = self.nest, self.chunk, self.conv.channels // self.chunk
        size = self.conv.channels * self.columns
        tile = RegisterTile(nest, self.atom, self.rows, self.columns)
        with nest.loop(chunks) as part:
            if self.prefetch:
                # The strips share out the fetching of the next matrix, so memory is busy while all of them multiply.
                lines = ceil_div(chunk * self.columns, LINE_FLOATS * self.block)
                last = self.groups * self.panels * self.winograd.points * size - lines * LINE_FLOATS
                ahead = smaller((matrix + 1) * size + (strip * chunks + part) * lines * LINE_FLOATS, last)
                for line in range(lines):
                    nest.prefetch(self.weights, ahead + line * LINE_FLOATS)
            top = start + part * self.rows * chunk
            first = part * chunk
            tile.add_product(
                lambda row, channel: inputs[top + channel + row * chunk],
                lambda channel, column: load(self.weights, matrix * size + (first + channel) * self.columns + column),
                chunk,
            )
        return tile


def kernel(choices: space.Winograd, knobs: Knobs) -> Kernel:
    body = KernelBody(choices.definition, choices.device)
    _Blocked(body, choices, knobs).emit()
    return body.kernel()
