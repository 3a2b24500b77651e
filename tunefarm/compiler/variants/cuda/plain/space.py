"""The one knob of copies and generic tasks on a GPU: the size of a block."""

from tunefarm.compiler.variants.cuda.launch import Launch, OnGpu, Operator, block_sizes, moved_bytes
from tunefarm.compiler.variants.variant import Knobs, Traits
from tunefarm.target.limits import ceil_div


class GpuPlain(OnGpu[Operator]):
    def is_legal(self, knobs: Knobs) -> bool:
        return True

    def members(self) -> list[dict[str, int]]:
        return [{"threads": threads} for threads in block_sizes(self.definition.outputs[0].size, self.gpu, 40)]

    def estimate(self, knobs: Knobs) -> Traits:
        blocks = ceil_div(max(1, self.definition.outputs[0].size), knobs["threads"])
        return Launch(blocks, knobs["threads"], 24, 40, moved_bytes(self.definition)).traits(self.gpu)
