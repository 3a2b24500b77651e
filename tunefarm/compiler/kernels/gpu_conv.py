"""Convolution on a GPU: direct, as an implicit matrix product, and by Winograd's method."""

from collections.abc import Callable, Mapping
from functools import reduce

from tvm import tirx

from tunefarm.compiler.graph.definition import Conv
from tunefarm.compiler.loops.gpu_product import Product, multiply
from tunefarm.compiler.loops.kernel_body import KernelBody, digits, inside
from tunefarm.compiler.loops.nest import ZERO, Expr, both, load_if, smaller
from tunefarm.compiler.loops.winograd import Slots, Winograd
from tunefarm.compiler.spaces.sizes import FLOAT4, load_width
from tunefarm.target.limits import ceil_div

_TRANSFORM_THREADS = 128

Sums = Callable[[int, Expr], Expr]


class _Matrix:
    """A convolution's input as a matrix, with a row for each sum's pixel. The four pixels of a pool are adjacent."""

    def __init__(self, body: KernelBody, conv: Conv) -> None:
        self.body, self.conv, self.source = body, conv, body.image(conv.source)
        self.channels, self.filters = conv.channels // conv.groups, conv.filters // conv.groups
        self.pixels = conv.stored[0] * conv.stored[1]
        self.rows = conv.batch * self.pixels * conv.fold
        self.width = load_width(body.definition, conv)

    def at(self, group: Expr, row: Expr, tap: Expr, channel: Expr) -> tuple[Expr, Expr]:
        """Whether the value exists, and its index."""
        conv, window, shrink = self.conv, self.conv.window, 2 if self.conv.pooled else 1
        channel = group * self.channels + channel
        if window.image == window.output == conv.stored and window.taps == 1 and window.stride == (1, 1):
            batch, pixel = digits(row, conv.batch, self.pixels)
            return True, self.source.index(batch, pixel, channel)
        batch, y, x, lower, right = digits(row, conv.batch, *conv.stored, shrink, shrink)
        conditions, place = [], []
        for axis, (output, offset) in enumerate(
            zip((y * shrink + lower, x * shrink + right), digits(tap, *window.kernel), strict=True)
        ):
            place.append(output * window.stride[axis] + offset * window.dilation[axis] - window.pad[axis])
            furthest = window.reach(axis, window.output[axis]) - 1 - window.pad[axis]
            conditions += inside(place[axis], -window.pad[axis], furthest, window.image[axis])
        return both(*conditions), self.source.index(batch, place[0] * window.image[1] + place[1], channel)

    def put(self, group: Expr, row: Expr, column: Expr, sums: Sums) -> None:
        """Finishes four adjacent filters of one pixel."""
        body, nest, output = self.body, self.body.nest, self.body.output
        batch, pixel = digits(row, self.conv.batch, self.pixels)
        channel, whole = group * self.filters + column, self.filters % FLOAT4 == 0

        def value(lane: Expr) -> Expr:
            return reduce(tirx.max, [sums(corner, lane) for corner in range(self.conv.fold)])

        if not whole or output.channel_step != 1:
            with nest.unrolled(FLOAT4) as lane, nest.when(whole or column + lane < self.filters):
                body.write(value(lane), batch, pixel, channel + lane)
            return
        finished = nest.scratch("finished", FLOAT4)
        with nest.unrolled(FLOAT4) as lane:
            nest.store(finished, lane, body.finish(value(lane), batch, pixel, channel + lane))
        with nest.vector(FLOAT4) as lane:
            nest.store(output.buffer, output.index(batch, pixel, channel + lane), finished[lane])


def emit_gemm(body: KernelBody, conv: Conv, knobs: Mapping[str, int]) -> None:
    matrix, step_size = _Matrix(body, conv), knobs["step"]

    def left_at(group: Expr, row: Expr, step: Expr, depth: Expr) -> tuple[Expr, Expr]:
        if matrix.channels % step_size:
            return matrix.at(group, row, *digits(step * step_size + depth, conv.window.taps, matrix.channels))
        # A step lies within one tap, so the whole block shares the division.
        tap, part = digits(step, conv.window.taps, matrix.channels // step_size)
        return matrix.at(group, row, tap, part * step_size + depth)

    weights = body.pack_panels(conv, knobs["columns"] * knobs["threads_across"])
    sizes = conv.groups, matrix.rows, matrix.filters, conv.depth
    product = Product(*sizes, matrix.source.buffer, matrix.width, left_at, weights, conv.fold, matrix.put)
    multiply(body.nest, product, knobs)


def emit_direct(body: KernelBody, conv: Conv, knobs: Mapping[str, int]) -> None:
    """No shared memory and no barrier, which suits layers with few channels."""
    nest, matrix, rows, columns = body.nest, _Matrix(body, conv), knobs["rows"], knobs["columns"]
    width, panels, strips = matrix.width, ceil_div(matrix.filters, columns), ceil_div(matrix.rows, rows)
    weights = body.pack_panels(conv, panels * columns)
    with body.thread_each(strips * conv.groups * panels, knobs["threads"]) as item:
        strip, group, panel = digits(item, strips, conv.groups, panels)
        sums, left, right = (
            nest.scratch(*each) for each in (("sums", rows * columns), ("left", rows * width), ("right", columns))
        )
        with nest.unrolled(rows * columns) as cell:
            nest.store(sums, cell, ZERO)
        with nest.loop(conv.window.taps) as tap, nest.loop(matrix.channels // width) as part:
            with nest.unrolled(rows) as row, nest.vector(width) as lane:
                exists, index = matrix.at(group, smaller(strip * rows + row, matrix.rows - 1), tap, part * width)
                nest.store(left, row * width + lane, load_if(exists, matrix.source.buffer, index + lane))
            with nest.unrolled(width) as channel:
                line = group * conv.depth + tap * matrix.channels + part * width + channel
                with nest.unrolled(columns // FLOAT4) as quad, nest.vector(FLOAT4) as lane:
                    column = quad * FLOAT4 + lane
                    nest.store(right, column, weights[(line * panels + panel) * columns + column])
                with nest.unrolled(rows) as row, nest.unrolled(columns) as column:
                    cell = row * columns + column
                    nest.store(sums, cell, sums[cell] + left[row * width + channel] * right[column])
        with nest.unrolled(rows // conv.fold) as result, nest.unrolled(columns // FLOAT4) as quad:
            row, column = strip * (rows // conv.fold) + result, panel * columns + quad * FLOAT4
            first = result * conv.fold * columns + quad * FLOAT4
            with nest.when(both(row < matrix.rows // conv.fold, column < matrix.filters)):
                matrix.put(group, row, column, lambda corner, lane: sums[first + corner * columns + lane])


def emit_winograd(body: KernelBody, conv: Conv, knobs: Mapping[str, int], size: int) -> None:
    """Three kernels: the input's transform, a product for each point, and the output's transform."""
    nest, winograd = body.nest, Winograd(body, conv, size)
    points, tiles, channels = winograd.points, winograd.tiles, conv.channels
    width, pitch = knobs["columns"] * knobs["threads_across"], ceil_div(conv.filters, FLOAT4) * FLOAT4
    axes = ("tap", points, 1), ("filter", ceil_div(conv.filters, width), width), ("channel", channels, 1)
    weights = body.pack(conv, *axes, ("filter", width, 1), mix=winograd.mix)
    inputs = nest.scratch("transformed", points * tiles * channels, scope="global")
    products = nest.scratch("products", points * tiles * pitch, scope="global")

    with body.thread_each(tiles * channels, _TRANSFORM_THREADS) as item:
        half = Slots(nest.scratch("between", points), 0, 1)
        tile, channel = digits(item, tiles, channels)
        winograd.transform_input(tile, channel, half, Slots(inputs, item, tiles * channels))

    def left_at(point: Expr, row: Expr, step: Expr, depth: Expr) -> tuple[Expr, Expr]:
        return True, (point * tiles + row) * channels + step * knobs["step"] + depth

    def put(point: Expr, row: Expr, column: Expr, sums: Sums) -> None:
        with nest.vector(FLOAT4) as lane:
            nest.store(products, (point * tiles + row) * pitch + column + lane, sums(0, lane))

    multiply(nest, Product(points, tiles, conv.filters, channels, inputs, FLOAT4, left_at, weights, 1, put), knobs)

    with body.thread_each(tiles * conv.filters, _TRANSFORM_THREADS) as item:
        half = Slots(nest.scratch("between", points), 0, 1)
        tile, channel = digits(item, tiles, conv.filters)
        winograd.transform_output(tile, channel, Slots(products, tile * pitch + channel, tiles * pitch), half)
