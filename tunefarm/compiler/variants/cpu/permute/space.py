"""The knobs of a transpose on a CPU, and an estimate of what each choice costs."""

import math
from functools import cached_property

from tunefarm.compiler.graph.forms.axes import Permute
from tunefarm.compiler.graph.permutes import Orders, orders_of
from tunefarm.compiler.graph.sizes import FLOAT_BYTES
from tunefarm.compiler.variants.cpu.machine import LINE_FLOATS, OUTER_BYTES_PER_CYCLE, OnCpu, power_of_two_within
from tunefarm.compiler.variants.variant import Knobs, Traits
from tunefarm.target.limits import ceil_div

_SMALLEST_SIDE = 4


class Permuting(OnCpu[Permute]):
    @cached_property
    def orders(self) -> Orders:
        return orders_of(self.definition, self.operator)

    @property
    def side(self) -> int:
        """Of the square that is turned in registers. At 1, the values of a vector are read where they lie."""
        read, written, _ = self.orders
        if read is None or min(read.size, written.size) < _SMALLEST_SIDE:
            return 1
        return power_of_two_within(min(read.size, written.size, self.machine.unit.lanes))

    def rows(self, block: int) -> int:
        """How far a job goes along the axis in which the source's values are adjacent."""
        read = self.orders.read
        return min(block, read.size // self.side) * self.side if read else 1

    def jobs(self, block: int) -> list[int]:
        """Their number along each of the other axes, and along that one."""
        read, _, others = self.orders
        return [*(axis.size for axis in others), ceil_div(read.size, self.rows(block)) if read else 1]

    def members(self) -> list[dict[str, int]]:
        blocks = {self.rows(count) // self.side for count in (1, 2, 4, 16)}
        return [
            {"block": block, "parallel": parallel}
            for block in sorted(blocks)
            for parallel in self.machine.sharings(math.prod(self.jobs(block)))
        ]

    def estimate(self, knobs: Knobs) -> Traits:
        rows, jobs = self.rows(knobs["block"]), math.prod(self.jobs(knobs["block"]))
        # A short run wastes the rest of its cache line, and a long one keeps too many of the output's lines open.
        waste = max(LINE_FLOATS / rows, (rows / LINE_FLOATS) ** 0.25) if self.orders.read else 1
        value_cycles = 1 / max(self.side, 2) + (1 + waste) * FLOAT_BYTES / OUTER_BYTES_PER_CYCLE
        cycles = jobs * rows * self.orders.written.size * value_cycles
        return self.machine.shared_out(cycles, jobs, knobs["parallel"])._replace(block_rows=rows)
