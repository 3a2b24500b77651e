"""Convolution as an implicit matrix product, whose sum may be split among blocks."""

from dataclasses import replace
from functools import partial
from operator import add

from tunefarm.compiler.graph.definition import Window
from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import KernelBody, unravel
from tunefarm.compiler.loops.nest import ZERO, Buffer, Expr
from tunefarm.compiler.variants.cuda.conv.space import GpuConv
from tunefarm.compiler.variants.cuda.conv_matrix import ConvMatrix, Sums, store_quad
from tunefarm.compiler.variants.cuda.launch import QUAD
from tunefarm.compiler.variants.cuda.product.block import Block, Loader, Put, each_block
from tunefarm.compiler.variants.cuda.product.loaders import Found, GatheredRows, Packed, rows_in_chunks
from tunefarm.compiler.variants.cuda.product.multipliers import multiplier_of
from tunefarm.compiler.variants.cuda.product.tiling import ProductTiling
from tunefarm.compiler.variants.variant import Knobs
from tunefarm.target.limits import ceil_div

_ADDING_THREADS = 128


def _pack(matrix: ConvMatrix, tiling: ProductTiling) -> Buffer:
    conv = matrix.conv
    if not tiling.shape.aligned:
        # The sum then runs in the weights' own order, so a few channels need no padding for each tap.
        conv = replace(conv, channels=conv.groups * conv.depth, window=Window((1, 1), (1, 1)))
    return matrix.body.pack(
        conv,
        ("group", conv.groups, 1),
        ("filter", tiling.panels, tiling.width),
        ("tap", conv.window.taps, 1),
        ("channel", ceil_div(conv.channels // conv.groups, tiling.lanes), tiling.lanes),
        *multiplier_of(tiling.atom).weight_axes(tiling),
    )


def _left(block: Block, matrix: ConvMatrix) -> Loader:
    tiling, taps = block.tiling, matrix.conv.window.taps

    def value_at(row: Expr, depth: Expr) -> Found:
        channel, tap = unravel(depth, matrix.channels, taps)
        return matrix.at(block.batch, row, tap, channel)

    def chunk_at(row: Expr, step: Expr, chunk: Expr) -> Found:
        if matrix.channels % tiling.step:
            tap, part = unravel(step * tiling.chunks + chunk, taps, matrix.channels // tiling.lanes)
            return matrix.at(block.batch, row, tap, part * tiling.lanes)
        # A step lies within one tap, so the whole block shares the division.
        tap, part = unravel(step, taps, matrix.channels // tiling.step)
        return matrix.at(block.batch, row, tap, part * tiling.step + chunk * tiling.lanes)

    source = matrix.source.buffer
    return rows_in_chunks(block, source, chunk_at) if tiling.shape.aligned else GatheredRows(block, source, value_at)


class _Parts:
    """Each block's share of a split sum, and the second kernel that adds them up in a fixed order."""

    def __init__(self, matrix: ConvMatrix, tiling: ProductTiling) -> None:
        self._matrix, self._nest, self._shape, self._split = matrix, matrix.body.nest, tiling.shape, tiling.split
        self._quads = ceil_div(tiling.shape.columns, QUAD)
        self._size = tiling.shape.batches * tiling.shape.rows * self._quads * QUAD
        self._buffer = self._nest.scratch("parts", tiling.split * self._size, scope="global")

    def _index(self, part: Expr, batch: Expr, row: Expr, corner: Expr, column: Expr) -> Expr:
        line = batch * self._shape.rows + row * self._shape.fold + corner
        return part * self._size + line * self._quads * QUAD + column

    def put_of(self, block: Block) -> Put:
        def put(row: Expr, column: Expr, sums: Sums) -> None:
            for corner in range(self._shape.fold):
                first = self._index(block.part, block.batch, row, corner, column)
                store_quad(self._nest, self._buffer, partial(add, first), partial(sums, corner))

        return put

    def add_up(self) -> None:
        nest, shape, results = self._nest, self._shape, self._shape.rows // self._shape.fold
        with self._matrix.body.thread_each(shape.batches * results * self._quads, _ADDING_THREADS) as item:
            batch, row, quad = unravel(item, shape.batches, results, self._quads)
            totals = nest.scratch("totals", shape.fold * QUAD)
            with nest.unrolled(shape.fold) as corner, nest.vector(QUAD) as lane:
                places = (self._index(part, batch, row, corner, quad * QUAD + lane) for part in range(self._split))
                nest.store(totals, corner * QUAD + lane, sum((self._buffer[place] for place in places), ZERO))
            self._matrix.put(batch, row, quad * QUAD, lambda corner, lane: totals[corner * QUAD + lane])


def kernel(choices: GpuConv, knobs: Knobs) -> Kernel:
    body, tiling = KernelBody(choices.definition, choices.device), choices.tiling(knobs)
    matrix = ConvMatrix(body, choices.operator)
    weights, parts = _pack(matrix, tiling), _Parts(matrix, tiling) if tiling.split > 1 else None
    with each_block(body.nest, tiling) as block:
        block.multiply(_left(block, matrix), Packed(block, weights))
        block.write(parts.put_of(block) if parts else partial(matrix.put, block.batch))
    if parts:
        parts.add_up()
    return body.kernel()
