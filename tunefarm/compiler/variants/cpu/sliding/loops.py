"""Depthwise convolution and pools on a CPU: a job a row, with vectors across the channels."""

from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import KernelBody, digits
from tunefarm.compiler.loops.nest import smaller
from tunefarm.compiler.loops.sliding import SlidingWindow
from tunefarm.compiler.variants.cpu.sliding.space import Sliding
from tunefarm.compiler.variants.variant import Knobs
from tunefarm.target.limits import ceil_div


def kernel(choices: Sliding, knobs: Knobs) -> Kernel:
    body, operator = KernelBody(choices.definition, choices.device), choices.operator
    nest, lanes, height = body.nest, knobs["lanes"], operator.window.output[0]
    sliding, vectors = SlidingWindow(body, operator, knobs, lanes), ceil_div(operator.channels, lanes)
    extents = (vectors, sliding.runs) if knobs["by_channel"] else (sliding.runs, vectors)
    with (
        nest.loop(operator.batch * height, "parallel" if knobs["parallel"] else "serial") as job,
        nest.loop(extents[0]) as outer,
        nest.loop(extents[1]) as inner,
    ):
        vector, run = (outer, inner) if knobs["by_channel"] else (inner, outer)
        first = smaller(vector * lanes, operator.channels - lanes) if operator.channels % lanes else vector * lanes
        batch, y = digits(job, operator.batch, height)
        sliding.compute(batch, y, run, first)
    return body.kernel()
