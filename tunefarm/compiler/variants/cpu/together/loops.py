"""Small layers in one launch of a CPU's threads: each thread does its share of every layer's jobs."""

from collections.abc import Callable
from functools import partial

from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import KernelBody, PartedBody
from tunefarm.compiler.loops.nest import Expr
from tunefarm.compiler.variants.cpu.integer_depthwise.loops import strip_jobs
from tunefarm.compiler.variants.cpu.integer_depthwise.space import IntegerDepthwise
from tunefarm.compiler.variants.cpu.integer_direct.loops import loops_for
from tunefarm.compiler.variants.cpu.integer_pool.loops import pool_jobs
from tunefarm.compiler.variants.cpu.integer_pool.space import IntegerPool
from tunefarm.compiler.variants.cpu.sliding.loops import row_jobs
from tunefarm.compiler.variants.cpu.sliding.space import Sliding
from tunefarm.compiler.variants.cpu.together.space import Part, Sharing
from tunefarm.compiler.variants.variant import Knobs
from tunefarm.target.limits import ceil_div


def _jobs(body: KernelBody, part: Part, knobs: Knobs) -> tuple[int, Callable[[Expr], None]]:
    """How many there are, and what writes one."""
    if isinstance(part, Sliding):
        return row_jobs(body, part, knobs)
    if isinstance(part, IntegerDepthwise):
        return strip_jobs(body, part, knobs)
    if isinstance(part, IntegerPool):
        return pool_jobs(body, part, knobs)
    loops = loops_for(body, part, knobs)
    return loops.jobs, partial(loops.do_job, image=loops.source)


def kernel(choices: Sharing, knobs: Knobs) -> Kernel:
    body, cores = PartedBody(choices.definition, choices.device), choices.device.cpu.cores
    with body.nest.loop(cores, "parallel") as core:
        for own, part in zip(body.parts, choices.parts, strict=True):
            count, do_job = _jobs(own, part, choices.knobs_of(part, knobs))
            share = ceil_div(count, cores)
            with body.nest.loop(share) as turn, body.nest.when(count % cores == 0 or core * share + turn < count):
                do_job(core * share + turn)
    return body.kernel()
