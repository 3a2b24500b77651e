"""Convolution on a GPU with no shared memory and no barrier, which suits layers with few channels."""

import math

from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import KernelBody, unravel
from tunefarm.compiler.loops.nest import ZERO, Expr, both, load, load_if, smaller
from tunefarm.compiler.variants.cuda.conv_matrix import ConvMatrix
from tunefarm.compiler.variants.cuda.direct.space import GpuDirect
from tunefarm.compiler.variants.cuda.launch import QUAD
from tunefarm.compiler.variants.variant import Knobs


def do_item(body: KernelBody, choices: GpuDirect, knobs: Knobs, item: Expr) -> None:
    conv = choices.operator
    nest, matrix, rows, columns = body.nest, ConvMatrix(body, conv), knobs["rows"], knobs["columns"]
    strips, all_panels = choices.grid(rows, columns)
    width, panels = matrix.width, all_panels // conv.groups
    weights = body.pack_panels(conv, panels * columns)
    strip, group, panel = unravel(item, strips, conv.groups, panels)
    sums, left, right = (
        nest.scratch(*each) for each in (("sums", rows * columns), ("left", rows * width), ("right", columns))
    )
    with nest.unrolled(rows * columns) as cell:
        nest.store(sums, cell, ZERO)
    how = "unroll" if knobs["unrolled"] else "serial"
    with nest.loop(conv.window.taps, how) as tap, nest.loop(matrix.channels // width, how) as part:
        with nest.unrolled(rows) as row, nest.vector(width) as lane:
            exists, index = matrix.at(group, smaller(strip * rows + row, matrix.rows - 1), tap, part * width)
            nest.store(left, row * width + lane, load_if(exists, matrix.source.buffer, index + lane))
        with nest.unrolled(width) as channel:
            line = group * conv.depth + tap * matrix.channels + part * width + channel
            with nest.unrolled(columns // QUAD) as quad, nest.vector(QUAD) as lane:
                column = quad * QUAD + lane
                nest.store(right, column, load(weights, (line * panels + panel) * columns + column))
            with nest.unrolled(rows) as row, nest.unrolled(columns) as column:
                cell = row * columns + column
                nest.store(sums, cell, sums[cell] + left[row * width + channel] * right[column])
    with nest.unrolled(rows // conv.fold) as result, nest.unrolled(columns // QUAD) as quad:
        row, column = strip * (rows // conv.fold) + result, panel * columns + quad * QUAD
        first = result * conv.fold * columns + quad * QUAD
        with nest.when(both(row < matrix.rows // conv.fold, column < matrix.filters)):
            matrix.put(group, row, column, lambda corner, lane: sums[first + corner * columns + lane])


def kernel(choices: GpuDirect, knobs: Knobs) -> Kernel:
    body = KernelBody(choices.definition, choices.device)
    with body.thread_each(math.prod(choices.grid(knobs["rows"], knobs["columns"])), knobs["threads"]) as item:
        do_item(body, choices, knobs, item)
    return body.kernel()
