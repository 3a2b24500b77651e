"""Winograd's method on a GPU: with a kernel for each transform, or all in one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import add

from tvm import tirx

from tunefarm.compiler.loops import ptx
from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import KernelBody, unravel
from tunefarm.compiler.loops.nest import ZERO, Buffer, Expr, both
from tunefarm.compiler.loops.winograd import Slots, Winograd, forward
from tunefarm.compiler.variants.cuda.conv_matrix import Sums, store_quad
from tunefarm.compiler.variants.cuda.launch import QUAD
from tunefarm.compiler.variants.cuda.product.block import Block, Loader, each_block
from tunefarm.compiler.variants.cuda.product.loaders import Found, Packed, rows_in_chunks
from tunefarm.compiler.variants.cuda.product.multipliers import Floats
from tunefarm.compiler.variants.cuda.product.tiling import CHUNK_WORDS
from tunefarm.compiler.variants.cuda.winograd.space import FusedWinograd, GpuWinograd
from tunefarm.compiler.variants.variant import Knobs
from tunefarm.target.limits import ceil_div

_TRANSFORM_THREADS = 128


def _copied(value: Expr) -> Expr:
    """A float4 store wants four registers in a row, which puts each sum in the same bank as its weight on Maxwell.

    A copy frees ptxas to place the sums. It is an addition of zero, by the one form that no compiler removes.
    """
    return tirx.call_pure_extern("float32", "__fadd_rn", value, ZERO)


@contextmanager
def _transforms_around(winograd: Winograd, dtype: str) -> Iterator[tuple[Buffer, Buffer, int]]:
    """Gives the inputs as [point][tile][channel], and the products as [point][tile][filter] with its pitch."""
    body, conv, points, tiles = winograd.body, winograd.conv, winograd.points, winograd.tiles
    nest, pitch = body.nest, ceil_div(conv.filters, QUAD) * QUAD
    inputs = nest.scratch("transformed", points * tiles * conv.channels, dtype=dtype, scope="global")
    products = nest.scratch("products", points * tiles * pitch, dtype=dtype, scope="global")
    with body.thread_each(tiles * conv.channels, _TRANSFORM_THREADS) as item:
        half = Slots(nest.scratch("between", points), 0, 1)
        tile, channel = unravel(item, tiles, conv.channels)
        winograd.transform_input(tile, channel, half, Slots(inputs, item, tiles * conv.channels))
    yield inputs, products, pitch
    with body.thread_each(tiles * conv.filters, _TRANSFORM_THREADS) as item:
        half = Slots(nest.scratch("between", points), 0, 1)
        tile, channel = unravel(item, tiles, conv.filters)
        winograd.transform_output(tile, channel, Slots(products, tile * pitch + channel, tiles * pitch), half)


def kernel(choices: GpuWinograd, knobs: Knobs) -> Kernel:
    body, conv, tiling = KernelBody(choices.definition, choices.device), choices.operator, choices.tiling(knobs)
    winograd = Winograd(body, conv, choices.size)
    axes = ("filter", tiling.panels, tiling.width), ("channel", conv.channels // tiling.lanes, tiling.lanes)
    weights = body.pack(conv, ("tap", winograd.points, 1), *axes, *Floats.weight_axes(tiling), mix=winograd.mix)
    with (
        _transforms_around(winograd, tiling.atom.inputs.dtype) as (inputs, products, pitch),
        each_block(body.nest, tiling) as block,
    ):

        def chunk_at(row: Expr, step: Expr, chunk: Expr) -> Found:
            first = (block.batch * winograd.tiles + row) * conv.channels
            return True, first + step * tiling.step + chunk * tiling.lanes

        def put(row: Expr, column: Expr, sums: Sums) -> None:
            first = (block.batch * winograd.tiles + row) * pitch + column
            value = partial(sums, 0)
            copied = (lambda lane: _copied(value(lane))) if knobs.get("copy_sums") else value
            store_quad(body.nest, products, partial(add, first), copied)

        block.multiply(rows_in_chunks(block, inputs, chunk_at), Packed(block, weights))
        block.write(put)
    return body.kernel()


class _Transformed(Loader):
    """A thread takes one word of channels from each of a tile's 4×4 pixels, and shares their transform."""

    def __init__(self, block: Block, winograd: Winograd) -> None:
        self._winograd, self._image = winograd, winograd.body.image(winograd.conv.source)
        self._words = block.tiling.chunks * CHUNK_WORDS
        super().__init__(block, self._image.buffer, block.tiling.height * self._words, winograd.points)

    def _words_held(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        for turn, unit in self.block.shares(self.units):
            position, word = unravel(unit, self.tiling.height, self._words)
            yield turn * self._winograd.points, position, word

    def fetch(self, step: Expr) -> None:
        span = self._winograd.span
        for first, position, word in self._words_held():
            channel = step * self.tiling.step + word * (self.tiling.lanes // CHUNK_WORDS)
            for point in range(span * span):
                exists, index = self._winograd.input_at(self.block.row_at(position), channel, *divmod(point, span))
                exists = both(exists, self.block.within(channel))
                self.nest.do(ptx.move(1, (self.held, first + point), (self.source, index), exists))

    def _forward(self, d: Sequence[Expr]) -> list[Expr]:
        """F(2×2, 3×3)'s, on words."""
        if self.tiling.atom.sums_in_half:
            add, subtract = ptx.add_pairs, ptx.subtract_pairs
            results = [subtract(d[0], d[2]), add(d[1], d[2]), subtract(d[2], d[1]), subtract(d[1], d[3])]
        else:
            results = [
                tirx.reinterpret("uint32", each) for each in forward([tirx.reinterpret("float32", x) for x in d])
            ]
        return list(map(self.nest.let, results))

    def share(self, stage: Expr) -> None:
        nest, span = self.nest, self._winograd.span
        for first, position, word in self._words_held():
            columns = [self._forward([self.held[first + i * span + j] for i in range(span)]) for j in range(span)]
            points = [value for row in zip(*columns, strict=True) for value in self._forward(row)]
            for point, value in enumerate(points):
                nest.store(self.held, first + point, value)
            with nest.unrolled(len(points)) as point:
                place = self.block.multiplier.left_place(point * self.tiling.height + position, word // CHUNK_WORDS)
                nest.do(
                    ptx.move(1, (self.block.shared, stage + place + word % CHUNK_WORDS), (self.held, first + point))
                )


def _exchange_and_write(block: Block, winograd: Winograd) -> None:
    """Each point's products are in other threads, so they meet in shared memory, a few rows at a time."""
    nest, tiling, floats = block.nest, block.tiling, block.multiplier
    assert isinstance(floats, Floats)
    count = tiling.rows_a_round
    point_words = count * floats.band * tiling.width
    with nest.unrolled(tiling.rows // count) as round_:
        nest.do(ptx.barrier())
        with nest.unrolled(count) as band, nest.unrolled(tiling.columns // QUAD) as quad:
            place = floats.point * point_words + (band * floats.band + floats.row) * tiling.width + floats.column(quad)
            first = (round_ * count + band) * tiling.columns + quad * QUAD
            nest.do(ptx.move(CHUNK_WORDS, (block.shared, place), (floats.sums, first)))
        nest.do(ptx.barrier())
        for _, item in block.shares(point_words):
            position, column = unravel(item, count * floats.band, tiling.width)
            tile = block.strip * tiling.height + round_ * count * floats.band + position
            channel = block.panel * tiling.width + column
            with nest.when(both(tile < winograd.tiles, channel < tiling.shape.columns)):
                points, between = (nest.scratch(name, winograd.points) for name in ("points", "between"))
                with nest.unrolled(winograd.points) as point:
                    nest.do(ptx.move(1, (points, point), (block.shared, point * point_words + item)))
                winograd.transform_output(tile, channel, Slots(points, 0, 1), Slots(between, 0, 1))


def fused_kernel(choices: FusedWinograd, knobs: Knobs) -> Kernel:
    body, conv, tiling = KernelBody(choices.definition, choices.device), choices.operator, choices.tiling(knobs)
    winograd = Winograd(body, conv, choices.size)
    axes = ("filter", tiling.panels, tiling.width), ("channel", conv.channels // tiling.lanes, tiling.lanes)
    weights = body.pack(conv, *axes, *Floats.weight_axes(tiling, ("tap", winograd.points, 1)), mix=winograd.mix)
    with each_block(body.nest, tiling) as block:
        block.multiply(_Transformed(block, winograd), Packed(block, weights))
        _exchange_and_write(block, winograd)
    return body.kernel()
