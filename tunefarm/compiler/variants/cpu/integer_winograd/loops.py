"""Winograd convolution of codes on a CPU. The kernel transforms the weights itself, so they are stored as codes."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from tvm import tirx

from tunefarm.compiler.graph.sizes import winograd_grid
from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import KernelBody, inside, moved_back, unravel
from tunefarm.compiler.loops.nest import Buffer, Expr, both, smaller
from tunefarm.compiler.loops.vectors import converted, in_powers_of_two, picked, ramp
from tunefarm.compiler.variants.cpu.finish import write_sums
from tunefarm.compiler.variants.cpu.integer_tile import IntegerTile, Run, Wrapping, each_share, part_size
from tunefarm.compiler.variants.cpu.integer_winograd.methods import TAPS
from tunefarm.compiler.variants.cpu.integer_winograd.space import IntegerWinograd
from tunefarm.compiler.variants.cpu.machine import LINE_BYTES
from tunefarm.compiler.variants.cpu.register_tile import panel_widths, sharing
from tunefarm.compiler.variants.variant import Knobs
from tunefarm.target.limits import ceil_div


class _Room(NamedTuple):
    """A job's transformed values."""

    inputs: Buffer
    """As [pass][point][tile][channel]."""
    weights: Buffer
    """All of them if they are staged, and otherwise those of one row of the points."""
    products: Buffer
    """Of one pass of one panel, as [tile][point][filter]."""


class _Loops:
    """The channels are summed in passes of `depth`. A part is one pass of one panel."""

    def __init__(self, body: KernelBody, choices: IntegerWinograd, knobs: Knobs) -> None:
        conv, atom = choices.operator, choices.machine.atom
        self.body, self.nest, self.conv, self.atom, self.knobs = body, body.nest, conv, atom, knobs
        self.method, self.points, self.tiles = choices.method, choices.method.points**2, choices.tiles
        self.rows, self.columns, self.depth = knobs["rows"], knobs["columns"], knobs["depth"]
        self.strips, self.blocks, self.panels = choices.counts(knobs)
        self.passes, self.block_tiles = conv.channels // self.depth, knobs["block"] * self.rows
        self.staged = knobs["staged"]
        self.matrix_size = self.depth * self.columns
        # A spare line keeps the points out of one another's cache sets.
        self.matrix_step = self.matrix_size + LINE_BYTES // atom.bytes
        self.input_step = self.block_tiles * self.depth + LINE_BYTES // atom.bytes
        self.product_step = self.points * self.columns + LINE_BYTES // 4
        self.packed = body.pack(
            conv,
            ("filter", self.panels, self.columns),
            ("channel", conv.channels // atom.depth, atom.depth),
            ("tap", TAPS**2, 1),
            ("filter", self.columns, 1),
            ("channel", atom.depth, 1),
        )

    def emit(self) -> None:
        nest, shares, most = self.nest, self.knobs["shares"], self.block_tiles
        staged = self._all_weights() if self.staged else None
        with nest.loop(self.blocks * shares, sharing(self.knobs)) as job:
            block, share = unravel(job, self.blocks, shares)
            first = block * most
            count = part_size(self.tiles, most, block)
            inputs = self._room("inputs", self.passes * self.points * self.input_step, self.atom.input)
            weights = self._room_for_weights(self.method.points) if staged is None else staged
            room = _Room(inputs, weights, self._room("products", most * self.product_step, self.atom.accumulator))
            # With one pass, each tile is written as soon as it is transformed, and the next takes its place.
            total_step = self.method.size**2 * self.columns
            totals = self._room("totals", total_step * (most if self.passes > 1 else 1), self.atom.accumulator)
            with nest.loop(count) as slot:
                self._transform_input(first + slot, Run(inputs, slot * self.depth))
            for panel in each_share(nest, self.panels, shares, share):
                with nest.loop(self.passes) as turn:
                    self._multiply(room, panel, turn, count)
                    with nest.loop(count) as slot:
                        sums = Run(totals, slot * total_step * (self.passes > 1))
                        self._transform_output(Run(room.products, slot * self.product_step), sums, turn > 0)
                        with nest.when(turn == self.passes - 1):
                            self._write(first + slot, panel, sums)

    def _room_for_weights(self, matrices: int) -> Buffer:
        return self._room("weights", matrices * self.matrix_step, self.atom.weights)

    def _room(self, name: str, size: int, dtype: str) -> Buffer:
        return self.nest.scratch(name, size, dtype=dtype, scope="global")

    def _corner(self, tile: Expr) -> tuple[Expr, Expr, Expr]:
        """A tile's image, and the row and column of its first output. The last tiles overlap their neighbours."""
        size, (height, width) = self.method.size, self.conv.window.output
        batch, down, across = unravel(tile, *winograd_grid(self.conv, size))
        top, left = moved_back(down, size, height), moved_back(across, size, width)
        return self.nest.opaque(batch), self.nest.opaque(top), self.nest.opaque(left)

    def _loaded(self, run: Run, step: int, count: int, lanes: int, dtype: str) -> list[Wrapping]:
        return [Wrapping(self.nest.let(run.vector(at * step, lanes, dtype))) for at in range(count)]

    def _store(self, run: Run, step: int, values: Sequence[Wrapping], lanes: int) -> None:
        for at, value in enumerate(values):
            self.nest.put(run.buffer, ramp(run.start + at * step, lanes), value.vector)

    def _channel_vectors(self) -> Iterator[tuple[Expr, Expr, int]]:
        """Opens loops over the channels. Gives a pass, the place of a vector in it, and its lanes."""
        with self.nest.loop(self.passes) as turn:
            for first, lanes, times in in_powers_of_two(self.depth, 2 * self.atom.lanes):
                with self.nest.loop(times) as vector:
                    yield turn, first + vector * lanes, lanes

    def _code_vector(self, corner: Sequence[Expr], i: int, j: Expr, channel: Expr, lanes: int) -> Wrapping:
        """From a row and a column of a tile's input."""
        window, source = self.conv.window, self.body.image(self.conv.source)
        y, x = (corner[1 + axis] * self.method.stride - window.pad[axis] + at for axis, at in enumerate((i, j)))
        last_y, last_x = (window.reach(axis, window.output[axis]) - window.pad[axis] - 1 for axis in (0, 1))
        exists = both(
            *inside(y, i - window.pad[0], last_y - (self.method.span - 1 - i), window.image[0]),
            *inside(x, -window.pad[1], last_x, window.image[1]),
        )
        first = source.index(corner[0], y * window.image[1] + x, channel)
        codes = source.buffer[ramp(first, lanes, source.channel_step)]
        if exists is not True:
            zeros = picked([tirx.const(0, "int8")], [0] * lanes)
            outside = self.body.buffers[self.conv.padding][ramp(channel, lanes)] if self.conv.padding else zeros
            codes = tirx.if_then_else(exists, codes, outside)
        return Wrapping(self.nest.let(converted(codes, self.atom.input)))

    def _transform_input(self, tile: Expr, inputs: Run) -> None:
        nest, method, span, corner = self.nest, self.method, self.method.span, self._corner(tile)
        for turn, channel, lanes in self._channel_vectors():
            between = nest.scratch("between", method.points * span * lanes, dtype=self.atom.input)
            with nest.loop(span) as j:
                column = [self._code_vector(corner, i, j, turn * self.depth + channel, lanes) for i in range(span)]
                self._store(Run(between, j * lanes), span * lanes, method.inputs(column), lanes)
            with nest.loop(method.points) as i:
                row = self._loaded(Run(between, i * span * lanes), lanes, span, lanes, self.atom.input)
                start = inputs.start + (turn * self.points + i * method.points) * self.input_step + channel
                self._store(Run(inputs.buffer, start), self.input_step, method.inputs(row), lanes)

    def _all_weights(self) -> Buffer:
        """As [panel][pass][point][matrix]."""
        parts, points = self.panels * self.passes, self.method.points
        weights = self._room_for_weights(parts * self.points)
        with self.nest.loop(parts * points, sharing(self.knobs)) as job:
            part, i = unravel(job, parts, points)
            self._transform_weights(part, i, Run(weights, job * points * self.matrix_step))
        return weights

    def _transform_weights(self, part: Expr, i: Expr, matrices: Run) -> None:
        """Of a part, for one row of the points. So few stay in the first-level cache until they are used."""
        nest, method, atom = self.nest, self.method, self.atom
        step_size, lanes = self.columns * atom.depth, atom.lanes * atom.depth
        for own in range(method.points):
            with nest.when(i == own), nest.loop(self.depth // atom.depth) as step, nest.loop(step_size // lanes) as at:
                start = (part * self.matrix_size + step * step_size) * TAPS**2 + at * lanes
                taps = self._loaded(Run(self.packed, start), step_size, TAPS**2, lanes, atom.weights)
                row = [method.weights(taps[kx::TAPS])[own] for kx in range(TAPS)]
                place = Run(matrices.buffer, matrices.start + step * step_size + at * lanes)
                self._store(place, self.matrix_step, method.weights(row), lanes)

    def _fetch_weights(self, part: Expr, share: Expr) -> None:
        """Each tile of a pass asks for a share of the next one's, so that memory is busy while the core multiplies."""
        size = self.matrix_size * TAPS**2
        lines = ceil_div(size, LINE_BYTES * self.points * self.knobs["block"])
        with self.nest.loop(lines) as line:
            wanted = part * size + (share * lines + line) * LINE_BYTES
            self.nest.prefetch(self.packed, smaller(wanted, self.panels * self.passes * size - 1))

    def _multiply(self, room: _Room, panel: Expr, turn: Expr, count: Expr) -> None:
        nest, points, lanes, part = self.nest, self.method.points, self.atom.lanes, panel * self.passes + turn
        with nest.loop(points) as i:
            matrices = Run(room.weights, (part * points + i) * points * self.matrix_step if self.staged else 0)
            if not self.staged:
                self._transform_weights(part, i, matrices)
            with nest.loop(points) as j, nest.loop((count + self.rows - 1) // self.rows) as strip:
                point, top = i * points + j, strip * self.rows
                if not self.staged:
                    self._fetch_weights(part + 1, point * self.knobs["block"] + strip)
                start = (turn * self.points + point) * self.input_step + top * self.depth
                left = [Run(room.inputs, start + row * self.depth) for row in range(self.rows)]
                right = Run(matrices.buffer, matrices.start + j * self.matrix_step)
                tile = IntegerTile(nest, self.atom, self.rows, self.columns)
                tile.add_product(left, right, self.depth // self.atom.depth, self.knobs["unroll"])
                for row, column in tile.vectors():
                    place = (top + row) * self.product_step + point * self.columns + column
                    nest.put(room.products, ramp(place, lanes), tile.at(row, ramp(column, lanes)))

    def _transform_output(self, products: Run, sums: Run, adds: Expr) -> None:
        """Gives the true sums of one pass as [row][column][filter], or `adds` them to what is there."""
        nest, method, lanes, dtype = self.nest, self.method, self.atom.lanes, self.atom.accumulator
        points, size = method.points, method.size
        with nest.loop(self.columns // lanes) as vector:
            between = nest.scratch("between", size * points * lanes, dtype=dtype)
            with nest.loop(points) as j:
                top = Run(products.buffer, products.start + j * self.columns + vector * lanes)
                column = self._loaded(top, points * self.columns, points, lanes, dtype)
                self._store(Run(between, j * lanes), points * lanes, method.outputs(column), lanes)
            with nest.loop(size) as i:
                row = self._loaded(Run(between, i * points * lanes), lanes, points, lanes, dtype)
                place = Run(sums.buffer, sums.start + i * size * self.columns + vector * lanes)
                for j, multiple in enumerate(method.outputs(row)):
                    value = (multiple * method.inverse).vector >> method.shift
                    if adds is not False:
                        value = tirx.if_then_else(adds, value + place.vector(j * self.columns, lanes, dtype), value)
                    nest.put(place.buffer, ramp(place.start + j * self.columns, lanes), value)

    def _write(self, tile: Expr, panel: Expr, sums: Run) -> None:
        nest, conv, size = self.nest, self.conv, self.method.size
        shrink = 2 if conv.pooled else 1
        batch, top, left = self._corner(tile)
        for width in panel_widths(nest, panel, self.columns, conv.filters):
            with nest.loop(size // shrink) as i:

                def at(j: Expr, column: Expr, i: Expr = i) -> Expr:
                    squares = [(i * shrink + y) * size + j * shrink + x for y in range(shrink) for x in range(shrink)]
                    return reduce(
                        tirx.max, [Run(sums.buffer, sums.start + one * self.columns).at(column) for one in squares]
                    )

                pixel = (top // shrink + i) * conv.stored[1] + left // shrink
                write_sums(self.body, at, (size // shrink, width), (batch, pixel, panel * self.columns))


def kernel(choices: IntegerWinograd, knobs: Knobs) -> Kernel:
    body = KernelBody(choices.definition, choices.device)
    _Loops(body, choices, knobs).emit()
    return body.kernel()
