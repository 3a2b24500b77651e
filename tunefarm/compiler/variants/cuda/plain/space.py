"""The knobs of copies and generic tasks on a GPU: the size of a block, and how many channels a thread copies."""

from tunefarm.compiler.graph.definition import Join
from tunefarm.compiler.graph.sizes import vector_widths
from tunefarm.compiler.variants.cuda.launch import Launch, OnGpu, block_sizes, moved_bytes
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
        return vector_widths(definition, [one.source for one in pieces], counts)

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
        launch = Launch(blocks, threads, 24, 36 + 4 * lanes, moved_bytes(self.definition))
        return launch.traits(self.gpu, tile_columns=lanes)
