"""Softmax and the norms on a CPU. A vector lies along a line if its values are adjacent, and else across lines."""

from collections.abc import Iterator

from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import KernelBody, unravel
from tunefarm.compiler.loops.nest import Expr, Nest
from tunefarm.compiler.loops.norm import Combine, Team, normalise
from tunefarm.compiler.variants.cpu.norm.space import Normalising
from tunefarm.compiler.variants.cpu.register_tile import panel_widths, sharing
from tunefarm.compiler.variants.variant import Knobs
from tunefarm.target.limits import ceil_div


class Lanes(Team):
    def __init__(self, nest: Nest, lanes: int) -> None:
        super().__init__(nest, lanes, lanes)

    def members(self, count: int) -> Iterator[tuple[Expr, Expr]]:
        with self.nest.vector(count) as lane:
            yield lane, lane

    def combined(self, combine: Combine) -> Expr:
        for level in range(1, self.size.bit_length()):
            for lane, _ in self.members(half := self.size >> level):
                self.nest.store(self.partials, lane, combine(self.partials[lane], self.partials[lane + half]))
        return self.partials[0]


class _OneLane(Team):
    """Inside a vector loop, each lane has a line to itself."""

    lane: Expr = 0

    def members(self, count: int) -> Iterator[tuple[Expr, Expr]]:
        yield 0, self.lane

    def combined(self, combine: Combine) -> Expr:
        return self.partials[self.lane]


def kernel(choices: Normalising, knobs: Knobs) -> Kernel:
    body, norm, lanes = KernelBody(choices.definition, choices.device), choices.operator, knobs["lanes"]
    nest = body.nest
    with nest.loop(choices.jobs(lanes), sharing(knobs)) as job:
        outer, part = unravel(job, norm.outer, ceil_div(norm.inner, lanes))
        if norm.inner == 1:
            normalise(body, norm, Lanes(nest, lanes), outer, 0)
        else:
            for width in panel_widths(nest, part, lanes, norm.inner):
                team = _OneLane(nest, 1, width)
                with nest.vector(width) as team.lane:
                    normalise(body, norm, team, outer, part * lanes + team.lane)
    return body.kernel()
