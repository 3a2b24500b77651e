"""The knobs of copies and generic tasks on a GPU: the size of a block, and how many channels a thread copies."""

from tunefarm.compiler.graph.definition import Join
from tunefarm.compiler.graph.sizes import has_codes, vector_widths
from tunefarm.compiler.variants.cuda.launch import QUAD, Launch, OnGpu, block_sizes, moved_bytes
from tunefarm.compiler.variants.variant import Knobs, Traits
from tunefarm.target.limits import ceil_div


class GpuPlain(OnGpu[None]):
    def is_legal(self, knobs: Knobs) -> bool:
        return True

    def members(self) -> list[dict[str, int]]:
        return [{"threads": threads} for threads in block_sizes(self.definition.outputs[0].size, self.gpu, 40)]

    def estimate(self, knobs: Knobs) -> Traits:
        blocks = ceil_div(max(1, self.definition.outputs[0].size), knobs["threads"])
        return Launch(blocks, knobs["threads"], 24, 40, moved_bytes(self.definition)).traits(self.gpu)


class GpuCopy(OnGpu[Join]):
    def _widths(self) -> list[int]:
        definition, pieces = self.definition, self.operator.pieces
        if not definition.outputs[0].channels_last:
            return [1]
        counts = [n for one in pieces for n in (one.first, one.channels, definition.argument(one.source).shape[1])]
        widths = vector_widths(definition, [one.source for one in pieces], counts)
        if has_codes(definition) and QUAD in widths:
            widths += [width for width in (8, 16) if all(count % width == 0 for count in counts)]
        return widths

    def is_legal(self, knobs: Knobs) -> bool:
        return knobs["lanes"] in self._widths()

    def members(self) -> list[dict[str, int]]:
        size = self.definition.outputs[0].size
        return [
            {"threads": threads, "lanes": lanes}
            for lanes in self._widths()
            for threads in block_sizes(size // lanes, self.gpu, 40)
        ]

    def estimate(self, knobs: Knobs) -> Traits:
        threads, lanes = knobs["threads"], knobs["lanes"]
        blocks = ceil_div(max(1, self.definition.outputs[0].size), threads * lanes)
        per_lane = 0.25 + 2 * len(self.definition.steps) if has_codes(self.definition) else 4
        launch = Launch(blocks, threads, 24, 36 + per_lane * lanes, moved_bytes(self.definition))
        return launch.traits(self.gpu, tile_columns=lanes)
