"""The knobs of a depthwise convolution or a pool on a GPU, and an estimate of what each choice costs."""

from tunefarm.compiler.graph.definition import Conv, Pool
from tunefarm.compiler.graph.sizes import summing_knobs
from tunefarm.compiler.variants.cuda.launch import Launch, OnGpu, block_sizes, moved_bytes
from tunefarm.compiler.variants.variant import Knobs, Traits
from tunefarm.target.limits import ceil_div


class GpuSliding(OnGpu[Conv | Pool]):
    def items(self, run: int) -> int:
        height, width = self.operator.window.output
        return self.operator.batch * height * ceil_div(width, run) * self.operator.channels

    def _registers(self, run: int) -> int:
        return 2 * run + min(16, self.operator.window.kernel[1]) + 16

    def is_legal(self, knobs: Knobs) -> bool:
        return knobs["run"] <= self.operator.window.output[1]

    def members(self) -> list[dict[str, int]]:
        width = self.operator.window.output[1]
        runs = sorted({ceil_div(width, ceil_div(width, wanted)) for wanted in range(1, 9)})
        return [
            {"run": run, "threads": threads, **summing_knobs(self.operator)}
            for run in runs
            for threads in block_sizes(self.items(run), self.gpu, self._registers(run))
        ]

    def estimate(self, knobs: Knobs) -> Traits:
        window, run, threads = self.operator.window, knobs["run"], knobs["threads"]
        loads = window.reach(1, run) + window.kernel[1] * isinstance(self.operator, Conv)
        instructions = window.kernel[0] * (run * window.kernel[1] + 4 * loads + 6) + 8 * run + 40
        blocks, waste = ceil_div(self.items(run), threads), self.items(run) * run / self.items(1)
        launch = Launch(blocks, threads, self._registers(run), instructions, moved_bytes(self.definition))
        reuse = run * window.kernel[1] / loads
        return launch.traits(self.gpu, work=waste, tile_rows=run, tile_columns=1, reuse=reuse, row_waste=waste)
