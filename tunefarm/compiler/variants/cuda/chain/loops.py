"""A chain on a GPU. A block takes a patch of pixels, and hands on a few channels at a time in shared memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tunefarm.compiler.graph.definition import Conv
from tunefarm.compiler.graph.merges import source_of
from tunefarm.compiler.loops import ptx
from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import Image, KernelBody, PartedBody, moved_back, unravel
from tunefarm.compiler.loops.nest import ZERO, Buffer, Expr, Nest, both, larger, load, smaller
from tunefarm.compiler.loops.sliding import SlidingWindow
from tunefarm.compiler.variants.cuda.chain.space import ChainTiling, GpuChained
from tunefarm.compiler.variants.cuda.codes import WORD_CODES, in_words, source_piece
from tunefarm.compiler.variants.cuda.conv_matrix import ConvMatrix, Results, store_quad
from tunefarm.compiler.variants.cuda.dots import add_dots, pack_in_words, zeroed_sums
from tunefarm.compiler.variants.cuda.finishing import Finisher, Tile, Values, loaded
from tunefarm.compiler.variants.cuda.launch import QUAD
from tunefarm.compiler.variants.cuda.sliding.code_window import CodeWindow
from tunefarm.compiler.variants.variant import Knobs
from tunefarm.target.limits import ceil_div


def _conv(body: KernelBody) -> Conv:
    assert isinstance(body.definition.operator, Conv)
    return body.definition.operator


def _add_product(
    nest: Nest, sums: Buffer, cell: Values, shape: tuple[int, int, int], left: Values, right: Values
) -> None:
    """`shape` is rows, columns and depth. Both matrices are read four values along a row at a time."""
    rows, columns, depth = shape
    with nest.loop(depth // QUAD) as quad:
        lefts, rights = nest.scratch("left", rows * QUAD), nest.scratch("right", columns)
        with nest.unrolled(rows) as row, nest.vector(QUAD) as lane:
            nest.store(lefts, row * QUAD + lane, left(row, quad * QUAD + lane))
        with nest.unrolled(QUAD) as term:
            with nest.unrolled(columns // QUAD) as part, nest.vector(QUAD) as lane:
                nest.store(rights, part * QUAD + lane, right(quad * QUAD + term, part * QUAD + lane))
            with nest.unrolled(rows) as row, nest.unrolled(columns) as column:
                nest.store(sums, cell(row, column), sums[cell(row, column)] + lefts[row * QUAD + term] * rights[column])


class _Chain:
    """Each phase is a loop over the threads, and TVM puts the barriers between them."""

    sum_type = "float32"

    def __init__(self, body: PartedBody, choices: GpuChained, tiling: ChainTiling) -> None:
        self.nest, self.tiling, self.window, chain = body.nest, tiling, choices.window, choices.operator
        self.handed_on = choices.handed_on
        self.expand = body.parts[0] if chain.expand else None
        self.middle = body.parts[1 if chain.expand else 0]
        self.project = body.parts[-1] if chain.project else None

    def emit(self) -> None:
        nest, tiling, (height, width) = self.nest, self.tiling, self.window.output
        with nest.loop(math.prod(tiling.patches), "blockIdx.x") as patch:
            self.batch, down, across = unravel(patch, *tiling.patches)
            self.top, self.left = moved_back(down, tiling.height, height), moved_back(across, tiling.width, width)
            if self.project is None:
                with nest.loop(tiling.steps, "blockIdx.y") as step:
                    self._make_middle(step, self._shared("expanded", tiling.expanded_size), None)
                return
            expanded, made = self._shared("expanded", tiling.expanded_size), self._shared("made", tiling.middle_size)
            sums = nest.scratch("sums", tiling.threads, tiling.rows * tiling.columns, dtype=self.sum_type)
            with self._threads() as thread, nest.unrolled(tiling.rows * tiling.columns) as cell:
                nest.store(sums, (thread, cell), tirx.const(0, self.sum_type))
            with nest.loop(tiling.steps) as step:
                self._make_middle(step, expanded, made)
                self._project(self.project, step, made, sums)
            self._write(self.project, sums)

    def _shared(self, name: str, size: int) -> Buffer:
        return self.nest.scratch(name, size, dtype=self.handed_on.dtype, scope="shared") if size else None

    def _threads(self) -> Expr:
        return self.nest.loop(self.tiling.threads, "threadIdx.x")

    @contextmanager
    def _each(self, *sizes: int) -> Iterator[tuple[Expr, list[Expr]]]:
        """A phase. Gives the thread, and each of its pieces of work."""
        count, threads = math.prod(sizes), self.tiling.threads
        with self._threads() as thread, self.nest.loop(ceil_div(count, threads)) as turn:
            unit = turn * threads + thread
            with self.nest.when(count % threads == 0 or unit < count):
                yield thread, unravel(unit, *sizes)

    def _corner(self, axis: int) -> Expr:
        """Of the pixels that the patch's windows read."""
        return (self.top, self.left)[axis] * self.window.stride[axis] - self.window.pad[axis]

    def _expand(self, body: KernelBody, step: Expr, expanded: Buffer) -> None:
        """A pixel of the padding gets its neighbour's values, which nothing reads."""
        nest, tiling, conv, (height, width) = self.nest, self.tiling, _conv(body), self.window.image
        rows, columns, count = tiling.expand_rows, tiling.expand_columns, math.prod(tiling.halo)
        weights, source = body.pack_panels(conv, tiling.step), body.image(conv.source)
        with self._each(*tiling.expanding) as (_, (strip, part)):
            sums, pixels = nest.scratch("sums", rows * columns), nest.scratch("pixels", rows, dtype="int32")
            with nest.unrolled(rows * columns) as cell:
                nest.store(sums, cell, ZERO)
            with nest.unrolled(rows) as row:
                y, x = unravel(smaller(strip * rows + row, count - 1), *tiling.halo)
                y, x = larger(y + self._corner(0), 0), larger(x + self._corner(1), 0)
                nest.store(pixels, row, smaller(y, height - 1) * width + smaller(x, width - 1))
            _add_product(
                nest,
                sums,
                lambda row, column: row * columns + column,
                (rows, columns, conv.depth),
                lambda row, term: source.at(self.batch, pixels[row], term),
                lambda term, column: load(weights, (step * conv.depth + term) * tiling.step + part * columns + column),
            )
            with nest.unrolled(rows) as row, nest.unrolled(columns // QUAD) as quad:
                place, first = strip * rows + row, part * columns + quad * QUAD

                def value(lane: Expr) -> Expr:
                    total = sums[row * columns + quad * QUAD + lane]
                    return body.finish(total, self.batch, pixels[row], step * tiling.step + first + lane)

                with nest.when(count % rows == 0 or place < count):
                    store_quad(nest, expanded, lambda lane: place * tiling.pitch + first + lane, value)

    def _make_middle(self, step: Expr, expanded: Buffer, made: Buffer) -> None:
        nest, tiling, body, first = self.nest, self.tiling, self.middle, step * self.tiling.step
        if self.expand:
            self._expand(self.expand, step, expanded)

        with self._each(*tiling.sliding) as (_, (down, run, quad)):
            across = moved_back(run, tiling.run, tiling.width)
            y, x = self.top + down, self.left + across
            own, width = quad * QUAD, self.window.output[1]

            def put(value: Expr, along: Expr, lane: Expr) -> None:
                place = self.batch, y * width + x + along, first + own + lane
                if made is None:
                    body.write(value, *place)
                else:
                    index = (down * tiling.width + across + along) * tiling.pitch + own + lane
                    nest.store(made, index, body.finish(value, *place))

            def in_patch(ky: Expr, offset: Expr, lane: Expr) -> tuple[Buffer, Expr]:
                row = down * self.window.stride[0] + ky * self.window.dilation[0]
                column = across * self.window.stride[1] + offset
                return expanded, (row * tiling.halo[1] + column) * tiling.pitch + own + lane

            if isinstance(conv := body.definition.operator, Conv):
                sliding = SlidingWindow(body, conv, {"run": tiling.run}, QUAD)
                sliding.compute_from(self.batch, y, x, first + own, put, in_patch if self.expand else None)
                return
            source = body.image(source_of(body.definition))
            with nest.unrolled(tiling.run) as along, nest.vector(QUAD) as lane:
                put(source.at(self.batch, y * width + x + along, first + own + lane), along, lane)

    def _project(self, body: KernelBody, step: Expr, made: Buffer, sums: Buffer) -> None:
        """A thread's pixels lie a strip apart, so that neighbouring threads read different banks."""
        tiling, (strips, panels) = self.tiling, self.tiling.projecting
        width = panels * tiling.columns
        weights = body.pack_panels(_conv(body), width)
        with self._each(strips, panels) as (thread, (strip, panel)):
            _add_product(
                self.nest,
                sums,
                lambda row, column: (thread, row * tiling.columns + column),
                (tiling.rows, tiling.columns, tiling.step),
                lambda row, term: made[smaller(row * strips + strip, tiling.pixels - 1) * tiling.pitch + term],
                lambda term, at: load(weights, (step * tiling.step + term) * width + panel * tiling.columns + at),
            )

    def _write(self, body: KernelBody, sums: Buffer) -> None:
        nest, tiling = self.nest, self.tiling
        matrix = ConvMatrix(body, _conv(body))
        height, width = self.window.output
        with (
            self._each(*tiling.projecting) as (thread, (strip, panel)),
            nest.unrolled(tiling.rows) as row,
            nest.unrolled(tiling.columns // QUAD) as quad,
        ):
            place, column = row * tiling.projecting[0] + strip, panel * tiling.columns + quad * QUAD
            y, x = unravel(place, tiling.height, tiling.width)
            line = (self.batch * height + self.top + y) * width + self.left + x
            first = row * tiling.columns + quad * QUAD
            with nest.when(both(place < tiling.pixels, column < matrix.filters)):
                matrix.put(0, line, column, lambda _, lane: sums[thread, first + lane])


class _CodeChain(_Chain):
    """Hands codes on, and multiplies them in words. TVM does not see those accesses, so it places its own barriers."""

    sum_type = "int32"

    def _barrier(self) -> None:
        with self._threads():
            self.nest.do(ptx.barrier())

    def _patch(self, shared: Buffer) -> Image:
        return Image(shared, 0, self.tiling.pitch, 1)

    def _halo_pixels(self, strip: Expr) -> tuple[Buffer, Buffer]:
        """For each of a strip's rows, the nearest pixel of the image, and whether that is its own."""
        nest, tiling, (height, width) = self.nest, self.tiling, self.window.image
        pixels, inside = (nest.scratch(name, tiling.expand_rows, dtype="int32") for name in ("pixels", "inside"))
        with nest.unrolled(tiling.expand_rows) as row:
            y, x = unravel(smaller(strip * tiling.expand_rows + row, math.prod(tiling.halo) - 1), *tiling.halo)
            y, x = y + self._corner(0), x + self._corner(1)
            nest.store(inside, row, tirx.all(y >= 0, y < height, x >= 0, x < width).astype("int32"))
            nest.store(pixels, row, smaller(larger(y, 0), height - 1) * width + smaller(larger(x, 0), width - 1))
        return pixels, inside

    def _expanded_sums(self, body: KernelBody, step: Expr, first: Expr, pixels: Buffer) -> Values:
        nest, tiling, conv = self.nest, self.tiling, _conv(body)
        rows, columns = tiling.expand_rows, tiling.expand_columns
        weights, source = pack_in_words(body, conv, tiling.step), body.image(conv.source)
        piece = source_piece(body.definition, conv)
        sums = zeroed_sums(nest, rows * columns)
        with nest.loop(conv.depth // piece) as part:
            left = loaded(nest, source, Tile(rows, lambda row: (self.batch, pixels[row]), part * piece, piece))
            line = step * conv.depth + part * piece
            add_dots(
                body,
                sums,
                lambda row, column: row * columns + column,
                (rows, columns, in_words(piece)),
                left.held,
                lambda word: (weights, (line + word * WORD_CODES) * tiling.step + first * WORD_CODES),
            )
        return lambda row, column: sums[row * columns + column]

    def _expand(self, body: KernelBody, step: Expr, expanded: Buffer) -> None:
        """A pixel outside the image gets the padding's codes, so the window checks no bounds."""
        nest, tiling, patch, padding = self.nest, self.tiling, self._patch(expanded), _conv(self.middle).padding
        rows, columns, count = tiling.expand_rows, tiling.expand_columns, math.prod(tiling.halo)
        with self._each(*tiling.expanding) as (_, (strip, part)):
            pixels, inside = self._halo_pixels(strip)
            first, channel = part * columns, step * tiling.step + part * columns

            def exists(row: Expr) -> Expr:
                return count % rows == 0 or strip * rows + row < count

            Finisher(body).write(
                Tile(rows, lambda row: (self.batch, pixels[row]), channel, columns),
                self._expanded_sums(body, step, first, pixels),
                (patch, Tile(rows, lambda row: (0, strip * rows + row), first, columns, exists)),
            )
            with nest.unrolled(rows) as row, nest.when(both(exists(row), inside[row] == 0)):
                to = expanded, patch.index(0, strip * rows + row, first)
                codes = (self.middle.buffers[padding], channel) if padding else to
                nest.do(ptx.move(in_words(columns), to, codes, bool(padding)))
        self._barrier()

    def _make_middle(self, step: Expr, expanded: Buffer, made: Buffer) -> None:
        nest, tiling, body, window = self.nest, self.tiling, self.middle, self.window
        if self.expand:
            self._expand(self.expand, step, expanded)
        with self._each(*tiling.sliding) as (_, (down, run, quad)):
            across = moved_back(run, tiling.run, tiling.width)
            y, x = self.top + down, self.left + across
            own, channel = quad * QUAD, step * tiling.step + quad * QUAD
            tile = Tile(tiling.run, lambda along: (self.batch, y * window.output[1] + x + along), channel, QUAD)

            def from_patch(to: ptx.Place, ky: Expr, offset: Expr) -> None:
                row = down * window.stride[0] + ky * window.dilation[0]
                pixel = row * tiling.halo[1] + across * window.stride[1] + offset
                nest.do(ptx.move(1, to, (expanded, pixel * tiling.pitch + own)))

            if isinstance(conv := body.definition.operator, Conv):
                codes = CodeWindow(body, conv, tiling.run, QUAD)
                values = codes.sums(
                    channel, from_patch if self.expand else codes.from_source(self.batch, y, x, channel)
                )
            else:
                values = loaded(nest, body.image(source_of(body.definition)), tile).at
            in_patch = Tile(tiling.run, lambda along: (0, down * tiling.width + across + along), own, QUAD)
            Finisher(body).write(tile, values, None if made is None else (self._patch(made), in_patch))
        if made is not None:
            self._barrier()

    def _project(self, body: KernelBody, step: Expr, made: Buffer, sums: Buffer) -> None:
        nest, tiling, (strips, panels) = self.nest, self.tiling, self.tiling.projecting
        width, piece = panels * tiling.columns, tiling.piece
        weights = pack_in_words(body, _conv(body), width)
        with self._each(strips, panels) as (thread, (strip, panel)), nest.loop(tiling.step // piece) as part:
            pixels = Tile(tiling.rows, lambda row: (0, self._in_patch(strip, row)), part * piece, piece)
            line = step * tiling.step + part * piece
            add_dots(
                body,
                sums,
                lambda row, column: (thread, row * tiling.columns + column),
                (tiling.rows, tiling.columns, in_words(piece)),
                loaded(nest, self._patch(made), pixels).held,
                lambda word: (weights, (line + word * WORD_CODES) * width + panel * tiling.columns * WORD_CODES),
            )
        if not self.expand:
            self._barrier()

    def _in_patch(self, strip: Expr, row: Expr) -> Expr:
        return smaller(row * self.tiling.projecting[0] + strip, self.tiling.pixels - 1)

    def _write(self, body: KernelBody, sums: Buffer) -> None:
        """A row beyond the patch stands for its last pixel, and stores that pixel's result again."""
        tiling, matrix, (height, width) = self.tiling, ConvMatrix(body, _conv(body)), self.window.output
        with self._each(*tiling.projecting) as (thread, (strip, panel)):

            def line(row: Expr) -> Expr:
                y, x = unravel(self._in_patch(strip, row), tiling.height, tiling.width)
                return (self.batch * height + self.top + y) * width + self.left + x

            first = panel * tiling.columns
            matrix.put_tile(
                0,
                Results(
                    tiling.rows,
                    line,
                    True,
                    first,
                    tiling.columns,
                    lambda row, lane: sums[thread, row * tiling.columns + lane],
                ),
            )


def kernel(choices: GpuChained, knobs: Knobs) -> Kernel:
    body = PartedBody(choices.definition, choices.device)
    chain = _CodeChain if choices.multiplies_codes else _Chain
    chain(body, choices, ChainTiling(choices, knobs)).emit()
    return body.kernel()
