"""Convolution on a GPU with no shared memory and no barrier, which suits layers with few channels."""

import math

from tunefarm.compiler.graph.sizes import has_codes
from tunefarm.compiler.loops import ptx
from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import KernelBody, unravel
from tunefarm.compiler.loops.nest import ZERO, Buffer, Expr, both, load, load_if, smaller
from tunefarm.compiler.variants.cuda.codes import WORD_CODES, in_words, source_piece
from tunefarm.compiler.variants.cuda.conv_matrix import ConvMatrix, Results
from tunefarm.compiler.variants.cuda.direct.space import GpuDirect
from tunefarm.compiler.variants.cuda.dots import add_dots, pack_in_words, zeroed_sums
from tunefarm.compiler.variants.cuda.launch import QUAD
from tunefarm.compiler.variants.variant import Knobs


class _Thread:
    """One thread's tile of sums."""

    def __init__(self, body: KernelBody, choices: GpuDirect, knobs: Knobs, item: Expr) -> None:
        self.body, self.nest, self.conv = body, body.nest, choices.operator
        self.matrix = ConvMatrix(body, self.conv)
        self.rows, self.columns = knobs["rows"], knobs["columns"]
        self.how = "unroll" if knobs["unrolled"] else "serial"
        strips, all_panels = choices.grid(self.rows, self.columns)
        self.panels = all_panels // self.conv.groups
        self.strip, self.group, self.panel = unravel(item, strips, self.conv.groups, self.panels)

    def _at(self, row: Expr, tap: Expr, channel: Expr) -> tuple[Expr, Expr]:
        return self.matrix.at(self.group, smaller(self.strip * self.rows + row, self.matrix.rows - 1), tap, channel)

    def sum_floats(self) -> Buffer:
        nest, conv, matrix, rows, columns = self.nest, self.conv, self.matrix, self.rows, self.columns
        width, weights = matrix.width, self.body.pack_panels(conv, self.panels * columns)
        sums, left, right = (
            nest.scratch(*each) for each in (("sums", rows * columns), ("left", rows * width), ("right", columns))
        )
        with nest.unrolled(rows * columns) as cell:
            nest.store(sums, cell, ZERO)
        with nest.loop(conv.window.taps, self.how) as tap, nest.loop(matrix.channels // width, self.how) as part:
            with nest.unrolled(rows) as row, nest.vector(width) as lane:
                exists, index = self._at(row, tap, part * width)
                nest.store(left, row * width + lane, load_if(exists, matrix.source.buffer, index + lane))
            with nest.unrolled(width) as channel:
                line = self.group * conv.depth + tap * matrix.channels + part * width + channel
                with nest.unrolled(columns // QUAD) as quad, nest.vector(QUAD) as lane:
                    column = quad * QUAD + lane
                    nest.store(right, column, load(weights, (line * self.panels + self.panel) * columns + column))
                with nest.unrolled(rows) as row, nest.unrolled(columns) as column:
                    cell = row * columns + column
                    nest.store(sums, cell, sums[cell] + left[row * width + channel] * right[column])
        return sums

    def sum_codes(self) -> Buffer:
        nest, conv, rows, columns = self.nest, self.conv, self.rows, self.columns
        weights = pack_in_words(self.body, conv, self.panels * columns)
        piece = source_piece(self.body.definition, conv)
        words, tap_words = in_words(piece), in_words(self.matrix.channels)
        sums = zeroed_sums(nest, rows * columns)
        with nest.loop(conv.window.taps, self.how) as tap, nest.loop(tap_words // words, self.how) as part:
            left = nest.scratch("left", rows * words, dtype="uint32")
            with nest.unrolled(rows) as row:
                self._load_codes((left, row * words), row, tap, part * words * WORD_CODES, piece)
            first = (self.group * conv.window.taps + tap) * tap_words + part * words
            add_dots(
                self.body,
                sums,
                lambda row, column: row * columns + column,
                (rows, columns, words),
                left,
                lambda word: (weights, ((first + word) * self.panels + self.panel) * columns * WORD_CODES),
            )
        return sums

    def _load_codes(self, to: ptx.Place, row: Expr, tap: Expr, channel: Expr, piece: int) -> None:
        """A piece, or else one word of single codes. Beyond the last channel, the weights are zero."""
        matrix, source = self.matrix, self.matrix.source.buffer
        exists, index = self._at(row, tap, channel)
        if piece > 1:
            self.nest.do(ptx.move(in_words(piece), to, (source, index), exists, matrix.outside(self.group, channel)))
            return
        lanes = [smaller(lane, matrix.channels - 1 - channel) for lane in range(min(WORD_CODES, matrix.channels))]
        outside = ptx.word_of(*(matrix.code_outside(self.group, channel + lane) for lane in lanes))
        offsets = [lane * matrix.source.channel_step for lane in lanes]
        self.nest.store(*to, ptx.gather((source, index), offsets, exists, outside))

    def write(self, sums: Buffer) -> None:
        nest, matrix, fold, columns = self.nest, self.matrix, self.conv.fold, self.columns
        with nest.unrolled(self.rows // fold) as result, nest.unrolled(columns // QUAD) as quad:
            row, column = self.strip * (self.rows // fold) + result, self.panel * columns + quad * QUAD
            first = result * fold * columns + quad * QUAD
            with nest.when(both(row < matrix.rows // fold, column < matrix.filters)):
                matrix.put(self.group, row, column, lambda corner, lane: sums[first + corner * columns + lane])

    def results(self, sums: Buffer) -> Results:
        count = self.rows // self.conv.fold
        return Results(
            count,
            lambda result: self.strip * count + result,
            self.matrix.rows % self.rows == 0,
            self.panel * self.columns,
            self.columns,
            lambda row, lane: sums[row * self.columns + lane],
        )


def do_item(body: KernelBody, choices: GpuDirect, knobs: Knobs, item: Expr) -> None:
    thread = _Thread(body, choices, knobs, item)
    sums = thread.sum_codes() if choices.multiplies_codes else thread.sum_floats()
    if has_codes(body.definition):
        thread.matrix.put_tile(thread.group, thread.results(sums))
    else:
        thread.write(sums)


def kernel(choices: GpuDirect, knobs: Knobs) -> Kernel:
    body = KernelBody(choices.definition, choices.device)
    with body.thread_each(math.prod(choices.grid(knobs["rows"], knobs["columns"])), knobs["threads"]) as item:
        do_item(body, choices, knobs, item)
    return body.kernel()
