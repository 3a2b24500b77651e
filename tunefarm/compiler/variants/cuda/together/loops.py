"""Small layers in one launch on a GPU: each has a range of the blocks."""

from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import PartedBody
from tunefarm.compiler.loops.nest import both
from tunefarm.compiler.variants.cuda.direct import loops as direct
from tunefarm.compiler.variants.cuda.direct.space import GpuDirect
from tunefarm.compiler.variants.cuda.sliding import loops as sliding
from tunefarm.compiler.variants.cuda.together.space import GpuSharing
from tunefarm.compiler.variants.variant import Knobs
from tunefarm.target.limits import ceil_div


def kernel(choices: GpuSharing, knobs: Knobs) -> Kernel:
    body, threads = PartedBody(choices.definition, choices.device), knobs["threads"]
    nest, first = body.nest, 0
    counts = [choices.items(part, choices.knobs_of(part, knobs)) for part in choices.parts]
    blocks = sum(ceil_div(count, threads) for count in counts)
    with nest.loop(blocks, "blockIdx.x") as block, nest.loop(threads, "threadIdx.x") as thread:
        for own, part, count in zip(body.parts, choices.parts, counts, strict=True):
            item = (block - first) * threads + thread
            with nest.when(both(block >= first, item < count)):
                if isinstance(part, GpuDirect):
                    direct.do_item(own, part, choices.knobs_of(part, knobs), item)
                else:
                    sliding.do_item(own, part, choices.knobs_of(part, knobs), item)
            first += ceil_div(count, threads)
    return body.kernel()
