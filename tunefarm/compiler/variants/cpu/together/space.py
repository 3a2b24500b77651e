"""The knobs of small layers that share a launch of a CPU's threads. Each takes as much of the one tile as it can."""

import math
from functools import cached_property

from tunefarm.compiler.graph.definition import Conv, Definition, Pool, Together
from tunefarm.compiler.graph.sizes import summing_knobs
from tunefarm.compiler.variants.cpu.direct.space import Direct
from tunefarm.compiler.variants.cpu.machine import LAUNCH_CYCLES, UNROLL, OnCpu, power_of_two_within
from tunefarm.compiler.variants.cpu.sliding.space import Sliding
from tunefarm.compiler.variants.variant import Knobs, Traits

_ANY_SIZE = 1 << 10


class Sharing(OnCpu[Together]):
    def _choices(self, part: Definition) -> Direct | Sliding:
        operator = part.operator
        if isinstance(operator, Conv) and not operator.depthwise:
            return Direct(part, operator, self.device)
        assert isinstance(operator, Conv | Pool)
        return Sliding(part, operator, self.device)

    @cached_property
    def parts(self) -> list[Direct | Sliding]:
        return list(map(self._choices, self.operator.parts))

    def knobs_of(self, part: Direct | Sliding, knobs: Knobs) -> dict[str, int]:
        (height, width), lanes = part.operator.window.output, self.machine.unit.lanes
        if isinstance(part, Sliding):
            widest = power_of_two_within(part.operator.channels)
            own = {"run": min(knobs["rows"], width), "lanes": min(widest, lanes), "by_channel": 0}
            return {**own, **summing_knobs(part.operator), "parallel": 1}
        conv = part.operator
        return {
            "rows": min(knobs["rows"], height * width),
            "columns": min(knobs["columns"], math.ceil(conv.filters // conv.groups / lanes) * lanes),
            "block": knobs["block"],
            "staged": int(not conv.window.padded),
            "unroll": math.gcd(conv.channels // conv.groups, UNROLL),
            "parallel": 1,
        }

    def members(self) -> list[dict[str, int]]:
        tiles = self.machine.tiles(_ANY_SIZE, _ANY_SIZE, 1)
        every = [{"rows": rows, "columns": columns, "block": block} for rows, columns in tiles for block in (1, 4)]
        return list({repr([self.knobs_of(part, knobs) for part in self.parts]): knobs for knobs in every}.values())

    def estimate(self, knobs: Knobs) -> Traits:
        each = [part.estimate(self.knobs_of(part, knobs)) for part in self.parts]
        cycles = sum(traits.cycles for traits in each) - (len(each) - 1) * LAUNCH_CYCLES
        return max(each)._replace(cycles=cycles, work=1, added_weights=sum(traits.added_weights for traits in each))
