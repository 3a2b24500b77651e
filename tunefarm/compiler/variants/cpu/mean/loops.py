"""The mean of a whole image on a CPU. Each thread adds up a band of rows, which its own core has just written."""

from functools import reduce
from operator import add

from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import KernelBody, unravel
from tunefarm.compiler.loops.nest import ZERO, Buffer, Expr, number, spread
from tunefarm.compiler.variants.cpu.mean.space import Mean
from tunefarm.compiler.variants.variant import Knobs
from tunefarm.target.limits import ceil_div


def _add_row(body: KernelBody, choices: Mean, lanes: int, row: tuple[Expr, Expr], totals: Buffer, first: Expr) -> None:
    """Adds an image's row to the totals from `first` on. It is summed by itself, since one long sum would drift."""
    nest, pool, (batch, y) = body.nest, choices.operator, row
    source, width = body.image(pool.source), pool.window.image[1]
    sums = nest.scratch("sums", lanes)
    for channel, lane in spread(nest, pool.channels, lanes, "serial"):
        nest.store(sums, lane, ZERO)
        with nest.loop(width) as x:
            nest.store(sums, lane, sums[lane] + source.at(batch, y * width + x, channel))
        nest.store(totals, first + channel, totals[first + channel] + sums[lane])


def kernel(choices: Mean, knobs: Knobs) -> Kernel:
    body, pool, bands = KernelBody(choices.definition, choices.device), choices.operator, knobs["bands"]
    nest, channels, lanes = body.nest, pool.channels, choices.machine.unit.lanes
    height = pool.window.image[0]
    rows = ceil_div(height, bands)
    totals = nest.scratch("totals", pool.batch * bands * channels, scope="global")
    with nest.loop(pool.batch * bands, "parallel") as job:
        batch, band = unravel(job, pool.batch, bands)
        for channel, _ in spread(nest, channels, lanes, "serial"):
            nest.store(totals, job * channels + channel, ZERO)
        with nest.loop(rows) as step, nest.when(bands * rows == height or band * rows + step < height):
            _add_row(body, choices, knobs["lanes"], (batch, band * rows + step), totals, job * channels)
    with nest.loop(pool.batch) as batch:
        for channel, _ in spread(nest, channels, lanes, "serial"):
            total = reduce(add, (totals[(batch * bands + band) * channels + channel] for band in range(bands)))
            body.write(total * number(1 / pool.window.taps), batch, 0, channel)
    return body.kernel()
