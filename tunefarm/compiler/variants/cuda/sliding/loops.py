"""Depthwise convolution and pools on a GPU: a thread for a run of outputs of up to four channels."""

from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import KernelBody, unravel
from tunefarm.compiler.loops.nest import Expr
from tunefarm.compiler.loops.sliding import SlidingWindow
from tunefarm.compiler.variants.cuda.sliding.space import GpuSliding
from tunefarm.compiler.variants.variant import Knobs


def do_item(body: KernelBody, choices: GpuSliding, knobs: Knobs, item: Expr) -> None:
    operator, lanes = choices.operator, knobs["lanes"]
    sliding, height = SlidingWindow(body, operator, knobs, lanes), operator.window.output[0]
    if sliding.source.channel_step == 1:
        batch, y, run, channel = unravel(item, operator.batch, height, sliding.runs, operator.channels // lanes)
    else:
        batch, channel, y, run = unravel(item, operator.batch, operator.channels, height, sliding.runs)
    sliding.compute(batch, y, run, channel * lanes)


def kernel(choices: GpuSliding, knobs: Knobs) -> Kernel:
    body = KernelBody(choices.definition, choices.device)
    with body.thread_each(choices.items(knobs["run"], knobs["lanes"]), knobs["threads"]) as item:
        do_item(body, choices, knobs, item)
    return body.kernel()
