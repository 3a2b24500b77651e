"""Convolution on a CPU as a register-tiled matrix product over the output's pixels, read where they lie."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial, reduce

from tvm import tirx

from tunefarm.compiler.graph.sizes import band_rows
from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import Image, KernelBody, moved_back, unravel
from tunefarm.compiler.loops.nest import Buffer, Expr, both, load, smaller, spread
from tunefarm.compiler.variants.cpu.direct.space import Direct
from tunefarm.compiler.variants.cpu.finish import write_sums
from tunefarm.compiler.variants.cpu.integer_tile import IntegerTile
from tunefarm.compiler.variants.cpu.machine import LINE_BYTES
from tunefarm.compiler.variants.cpu.register_tile import RegisterTile, each_cell, panel_widths, sharing
from tunefarm.compiler.variants.variant import Knobs
from tunefarm.core.precision import INT8
from tunefarm.target.limits import ceil_div


class TileLoops(ABC):
    """What the loops for floats and for codes share: the tiles' places, and the padding of the input."""

    jobs: int

    def __init__(self, body: KernelBody, choices: Direct, knobs: Knobs) -> None:
        conv = choices.operator
        self.body, self.nest, self.conv, self.window = body, body.nest, conv, conv.window
        self.rows, self.columns, self.unroll = knobs["rows"], knobs["columns"], knobs["unroll"]
        self.block = knobs["block"]
        self.sharing = sharing(knobs)
        self.atom = choices.machine.atom
        self.pixels, self.tile_pixels = conv.stored[0] * conv.stored[1], self.rows // conv.fold
        self.strips, self.blocks, self.panels = choices.counts(knobs)
        self.filters = conv.filters // conv.groups
        self.shrink = 2 if conv.pooled else 1
        self.source = body.image(conv.source)
        self.pitch = self.window.reach(1, self.window.output[1]) if self.window.padded else self.window.image[1]

    @abstractmethod
    def do_job(self, job: Expr, image: Image) -> None: ...

    @abstractmethod
    def tile(self, image: Image, top: Expr, batch: Expr, first: Expr, panel: Expr) -> None:
        """From the pixel `first` on. `image` starts at the row `top` of the padded one."""

    @abstractmethod
    def _factor(self, buffer: Buffer, index: Expr) -> Expr:
        """A stored value in the form that the atom takes."""

    def _first_pixel(self, tile: Expr) -> Expr:
        return moved_back(tile, self.tile_pixels, self.pixels)

    def _greatest(self, tile: RegisterTile | IntegerTile, pixel: Expr, column: Expr) -> Expr:
        """The greatest of the sums that make one stored value."""
        fold = self.conv.fold
        return reduce(tirx.max, [tile.at(pixel * fold + corner, column) for corner in range(fold)])

    def _top_row(self, pixel: Expr) -> Expr:
        """The first row of the padded image that a stored pixel reads."""
        return pixel // self.conv.stored[1] * self.shrink * self.window.stride[0]

    def _origin(self, image: Image, top: Expr, batch: Expr, group: Expr) -> Expr:
        return image.index(batch, -top * self.pitch, group * (self.conv.channels // self.conv.groups))

    def _copy_row(self, padded: Image, batch: Expr, row: Expr, padded_row: Expr) -> None:
        nest, (height, width), (top, left) = self.nest, self.window.image, self.window.pad
        depth, y, source = padded.pixel_step, padded_row - top, self.source
        lanes, zero = self.atom.lanes * self.atom.depth, tirx.const(self.atom.bias, self.atom.input)
        padding = self.body.buffers.get(self.conv.padding)
        step = source.channel_step if depth > 1 else 1
        left = min(left, self.pitch)
        kept = min(width, self.pitch - left)
        with nest.loop(self.conv.channels // depth) as plane:
            start = padded.index(batch, row * self.pitch, plane)

            def clear(first: int, count: int) -> None:
                pixels, run = (count, depth) if self.conv.padding else (1, count * depth)
                with nest.loop(pixels) as x:
                    for at, _ in spread(nest, run, lanes, "serial"):
                        value = zero if padding is None else self._factor(padding, plane + at)
                        nest.store(padded.buffer, start + (first + x) * depth + at, value)

            exists = both(y >= 0, y < height)
            with nest.when(exists):
                clear(0, left)
                # The pixels of a part of a wider image lie apart.
                runs, run = (1, kept * depth) if source.pixel_step in (0, depth) else (kept, depth)
                with nest.loop(runs) as x:
                    for at, _ in spread(nest, run, lanes, "serial"):
                        value = self._factor(source.buffer, source.index(batch, y * width + x, plane) + at * step)
                        nest.store(padded.buffer, start + (left + x) * depth + at, value)
                clear(left + kept, self.pitch - left - kept)
            with nest.when(not exists if isinstance(exists, bool) else tirx.Not(exists)):
                clear(0, self.pitch)

    def _starts(self, image: Image, origin: Expr, first: Expr) -> Callable[[Expr], Expr]:
        """Where the window of each of a tile's rows begins."""
        nest, conv, window = self.nest, self.conv, self.window
        down, across = window.stride[0] * self.pitch, window.stride[1]
        adjacent = not conv.pooled and down == across * conv.stored[1]
        # Worked out once and kept in an array, or TVM would simplify the divisions again in every unrolled copy.
        starts = nest.scratch("starts", 1 if adjacent else self.tile_pixels, dtype="int32")
        if adjacent:
            nest.store(starts, 0, origin + first * across * image.pixel_step)
        else:
            with nest.unrolled(self.tile_pixels) as pixel:
                y, x = unravel(first + pixel, *conv.stored)
                nest.store(starts, pixel, origin + (y * down + x * across) * self.shrink * image.pixel_step)

        def start(row: Expr) -> Expr:
            if adjacent:
                return starts[0] + row * across * image.pixel_step
            pixel, lower, right = unravel(row, self.tile_pixels, self.shrink, self.shrink)
            return starts[pixel] + (lower * down + right * across) * image.pixel_step

        return start


class DirectLoops(TileLoops):
    def __init__(self, body: KernelBody, choices: Direct, knobs: Knobs) -> None:
        super().__init__(body, choices, knobs)
        conv = self.conv
        self.finish_vectors = body.finish_vectors(knobs)
        self.prefetch = knobs.get("prefetch", 0)
        self.weights = body.pack_panels(conv, self.columns)
        self.in_bands = self.window.padded and not knobs["staged"]
        """Each job pads the rows that it reads. Otherwise a first pass pads the whole image, if it needs that."""
        self.jobs = conv.batch * self.blocks * (1 if self.in_bands else conv.groups * self.panels)

    def emit(self) -> None:
        nest, conv, image = self.nest, self.conv, self.source
        if self.window.padded and not self.in_bands:
            height = self.window.reach(0, self.window.output[0])
            image = self._padded(conv.batch, height)
            with nest.loop(conv.batch * height, self.sharing) as job:
                batch, row = unravel(job, conv.batch, height)
                self._copy_row(image, batch, row, row)
        with nest.loop(self.jobs, self.sharing) as job:
            self.do_job(job, image)

    def do_job(self, job: Expr, image: Image) -> None:
        nest, conv, panels = self.nest, self.conv, self.conv.groups * self.panels
        if not self.in_bands:
            self._block(image, 0, *unravel(job, conv.batch, self.blocks, panels))
            return
        batch, block = unravel(job, conv.batch, self.blocks)
        top = self._top_row(self._first_pixel(block * self.block))
        height = band_rows(conv, self.block * self.tile_pixels)
        band = self._padded(1, height)
        with nest.loop(height) as row:
            self._copy_row(band, batch, row, top + row)
        with nest.loop(panels) as panel:
            self._block(band, top, batch, block, panel)

    def _factor(self, buffer: Buffer, index: Expr) -> Expr:
        return load(buffer, index)

    def _block(self, image: Image, top: Expr, batch: Expr, block: Expr, panel: Expr) -> None:
        with self.nest.loop(self.block) as step:
            index = block * self.block + step
            with self.nest.when(self.strips % self.block == 0 or index < self.strips):
                self.tile(image, top, batch, self._first_pixel(index), panel)

    def _padded(self, batch: int, height: int) -> Image:
        """Room for rows of the padded image, in the source's layout."""
        channels, pixels = self.conv.channels, height * self.pitch
        buffer = self.nest.scratch("padded", batch * pixels * channels, dtype=self.atom.input, scope="global")
        steps = (channels, 1) if self.source.channel_step == 1 else (1, pixels)
        return Image(buffer, (batch > 1) * pixels * channels, *steps)

    def tile(self, image: Image, top: Expr, batch: Expr, first: Expr, panel: Expr) -> None:
        nest, conv = self.nest, self.conv
        group, part = unravel(panel, conv.groups, self.panels)
        how, planar = self.body.finishing, self.body.output.channel_step > 1
        tile = self._multiply(image, top, batch, first, panel)
        for width in panel_widths(nest, part, self.columns, self.filters):
            corner = batch, first, group * self.filters + part * self.columns
            if self.body.definition.outputs[0].format == INT8:
                write_sums(self.body, partial(self._greatest, tile), (self.tile_pixels, width), corner)
                continue
            if self.finish_vectors > 1:
                self.body.write_tile(tile.at, (self.rows, width), corner, self.finish_vectors)
                continue
            for pixel, column in each_cell(nest, self.tile_pixels, width, self.atom.lanes, how, planar):
                channel = group * self.filters + part * self.columns + column
                self.body.write(self._greatest(tile, pixel, column), batch, first + pixel, channel)

    def _fetcher(self, first: Expr, panel: Expr) -> Callable[[Expr, Expr], None]:
        """Returns what a tile does in each tap and turn to prefetch its share of the next panel.

        A block's tiles share that out, so that memory is busy while all of them multiply.
        """
        conv, panels, size = self.conv, self.conv.groups * self.panels, self.conv.depth * self.columns
        turns = conv.channels // conv.groups // self.unroll
        each = ceil_div(self.unroll * self.columns, self.block)
        place = (first + self.tile_pixels - 1) // self.tile_pixels % self.block
        share = smaller(place * ceil_div(size, self.block), size - conv.window.taps * turns * each)
        start = self.nest.opaque((panel + 1) % panels * size + share)

        def fetch(tap: Expr, turn: Expr) -> None:
            for offset in range(0, each, LINE_BYTES // self.body.definition.weight_format.bytes):
                self.nest.prefetch(self.weights, start + (tap * turns + turn) * each + offset)

        return fetch

    def _multiply(self, image: Image, top: Expr, batch: Expr, first: Expr, panel: Expr) -> RegisterTile:
        nest, conv, window = self.nest, self.conv, self.window
        group, _ = unravel(panel, conv.groups, self.panels)
        start = self._starts(image, self._origin(image, top, batch, group), first)
        fetch = self._fetcher(first, panel) if self.prefetch else None
        tile = RegisterTile(nest, self.atom, self.rows, self.columns)
        channels = conv.channels // conv.groups
        with nest.loop(window.kernel[0]) as ky, nest.loop(window.kernel[1]) as kx:
            tap = (ky * window.dilation[0] * self.pitch + kx * window.dilation[1]) * image.pixel_step
            line = panel * conv.depth + (ky * window.kernel[1] + kx) * channels
            tile.add_product(
                lambda row, channel: load(image.buffer, start(row) + (tap + channel * image.channel_step)),
                lambda channel, column: load(self.weights, (line + channel) * self.columns + column),
                channels,
                self.unroll,
                partial(fetch, ky * window.kernel[1] + kx) if fetch else None,
            )
        return tile


def kernel(choices: Direct, knobs: Knobs) -> Kernel:
    body = KernelBody(choices.stepped(knobs), choices.device)
    DirectLoops(body, choices, knobs).emit()
    return body.kernel()
