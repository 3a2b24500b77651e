"""The variants for a CUDA GPU: their decisions, and an estimate of what each choice costs."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from tunefarm.compiler.graph.definition import Conv, Definition, Pool
from tunefarm.compiler.spaces.features import Knobs, Traits, Variant
from tunefarm.compiler.spaces.sizes import FLOAT4, FLOAT_BYTES, load_width, suits_winograd
from tunefarm.core.device import Gpu
from tunefarm.target.limits import MAX_SHARED_BYTES, WARP, ceil_div, multiprocessor

_LAUNCH_CYCLES = 5000
_BLOCK_CYCLES = 60
_WARPS_TO_HIDE_LATENCY = 16
_MOST_REGISTERS = 168
"""Well under the hardware's 255, since the count is an estimate and a spill costs far more than it saves."""
_SPARE_REGISTERS = 8
_MOST_UNROLLED_PRODUCTS = 1024
_L2_HIT_SHARE = 0.75
_BLOCK_THREADS = (32, 64, 128, 256, 512)


def gpu_variants(definition: Definition, gpu: Gpu) -> list[Variant]:
    operator = definition.operator
    if isinstance(operator, Conv) and not operator.depthwise:
        sizes = (0, 2, 4) if suits_winograd(operator) else (0,)
        return [_Direct(definition, operator, gpu), *(_Tiled(definition, operator, gpu, size) for size in sizes)]
    if isinstance(operator, Conv | Pool):
        return [_Sliding(definition, operator, gpu)]
    return [_Plain(definition, gpu)]


class _Launch(NamedTuple):
    blocks: int
    threads: int
    registers: int
    instructions: float
    """For each thread."""
    memory_bytes: float
    shared_bytes: int = 0
    independence: float = 1
    """How many warps one warp is worth in hiding latency, through work that does not wait on its loads."""

    def traits(self, gpu: Gpu, extra_cycles: float = 0, **own: float) -> Traits:
        sm, warps = multiprocessor(gpu.arch), ceil_div(self.threads, WARP)
        turns = ceil_div(self.blocks, gpu.sms)
        resident = min(turns, max(1, sm.resident_blocks(self.threads, self.registers, self.shared_bytes)))
        hidden = resident * warps * self.independence
        busy = hidden / (hidden + _WARPS_TO_HIDE_LATENCY / 4)
        computing = turns * (warps * WARP * self.instructions / sm.cores / busy + _BLOCK_CYCLES / resident)
        waiting = self.memory_bytes / (sm.bytes_per_cycle * gpu.sms)
        cycles = max(computing, waiting) + min(computing, waiting) / 4 + _LAUNCH_CYCLES + extra_cycles
        return Traits(
            cycles,
            registers=self.registers,
            jobs=self.blocks / gpu.sms,
            balance=self.blocks / (ceil_div(turns, resident) * resident * gpu.sms),
            inner_footprint=self.shared_bytes / MAX_SHARED_BYTES,
            memory_share=waiting / (computing + waiting),
            threads=self.threads,
            occupancy=resident * warps / sm.warps,
            **own,
        )


def _moved_bytes(definition: Definition) -> int:
    return sum(argument.size for argument in (*definition.inputs, *definition.outputs)) * FLOAT_BYTES


def _block_sizes(items: int, gpu: Gpu, registers: int) -> list[int]:
    """Twice the estimated registers must fit, so that ptxas never has to spill to launch the block."""
    fitting = [
        size for size in _BLOCK_THREADS if multiprocessor(gpu.arch).resident_blocks(size, min(255, 2 * registers), 0)
    ]
    return [size for size in fitting if size < 2 * items or size == WARP]


@dataclass(frozen=True)
class _Direct:
    definition: Definition
    conv: Conv
    gpu: Gpu
    name: str = "gpu_direct"

    def _grid(self, rows: int, columns: int) -> tuple[int, int]:
        conv, (height, width) = self.conv, self.conv.window.output
        return ceil_div(conv.batch * height * width, rows), conv.groups * ceil_div(conv.filters // conv.groups, columns)

    def _registers(self, rows: int, columns: int) -> int:
        return rows * columns + rows * (load_width(self.definition, self.conv) + 3) + columns + 16

    def members(self) -> list[dict[str, int]]:
        conv, found = self.conv, []
        for rows, columns in product((1, 2, 4, 8), (4, 8, 16)):
            strips, panels = self._grid(rows, columns)
            useful = rows < 2 * self._grid(1, 1)[0] and (columns == FLOAT4 or columns < 2 * conv.filters // conv.groups)
            if useful and rows % conv.fold == 0 and rows * columns <= 64:
                sizes = _block_sizes(strips * panels, self.gpu, self._registers(rows, columns))
                found += [{"rows": rows, "columns": columns, "threads": threads} for threads in sizes]
        return found

    def traits(self, knobs: Knobs) -> Traits:
        conv, rows, columns, threads = self.conv, knobs["rows"], knobs["columns"], knobs["threads"]
        (strips, panels), width = self._grid(rows, columns), load_width(self.definition, self.conv)
        loads = rows / width + columns / FLOAT4
        instructions = (
            conv.depth * (rows * columns + 10 * loads) + conv.window.taps * rows * 8 + rows * (4 * columns + 20)
        )
        blocks = ceil_div(strips * panels, threads)
        reread = blocks * conv.depth * min(panels, threads) * columns * FLOAT_BYTES * (1 - _L2_HIT_SHARE)
        row_waste, column_waste = strips * rows / self._grid(1, 1)[0], panels * columns / conv.filters
        launch = _Launch(
            blocks, threads, self._registers(rows, columns), instructions, _moved_bytes(self.definition) + reread
        )
        return launch.traits(
            self.gpu,
            work=row_waste * column_waste,
            tile_rows=rows,
            tile_columns=columns,
            step=width,
            reuse=rows * columns / loads,
            row_waste=row_waste,
            column_waste=column_waste,
        )


@dataclass(frozen=True)
class _Tiled:
    """A matrix product through shared memory: the convolution itself, or with a `size` Winograd's products."""

    definition: Definition
    conv: Conv
    gpu: Gpu
    size: int

    @property
    def name(self) -> str:
        return f"gpu_winograd{self.size}" if self.size else "gpu_gemm"

    @cached_property
    def _shape(self) -> tuple[int, int, int, int]:
        """Batches, rows, columns and depth."""
        conv, (height, width) = self.conv, self.conv.window.output
        if self.size:
            tiles = conv.batch * ceil_div(height, self.size) * ceil_div(width, self.size)
            return (self.size + 2) ** 2, tiles, conv.filters, conv.channels
        return conv.groups, conv.batch * height * width, conv.filters // conv.groups, conv.depth

    @cached_property
    def _load_width(self) -> int:
        return FLOAT4 if self.size else load_width(self.definition, self.conv)

    def members(self) -> list[dict[str, int]]:
        (_, all_rows, all_columns, depth), sm, found = self._shape, multiprocessor(self.gpu.arch), []
        steps = [step for step in (4, 8, 16, 32) if step == 4 or step < 2 * depth]
        heights = [rows for rows in (1, 2, 4, 8) if self.size or rows % self.conv.fold == 0]
        for rows, columns, down, across in product(heights, (4, 8), (2, 4, 8, 16, 32, 64), (2, 4, 8, 16, 32)):
            too_large = rows * down >= max(2 * all_rows, 4) or columns * across >= max(2 * all_columns, 16)
            if too_large or not WARP <= down * across <= 256 or (rows * down) % FLOAT4:
                continue
            for step, prefetch in product(steps, (1, 0)):
                knobs = {
                    "rows": rows,
                    "columns": columns,
                    "threads_down": down,
                    "threads_across": across,
                    "step": step,
                    "prefetch": prefetch,
                }
                registers, shared_bytes = self._resources(knobs)
                fits = registers <= _MOST_REGISTERS and sm.resident_blocks(
                    down * across, registers + _SPARE_REGISTERS, shared_bytes
                )
                sensible = rows * columns * step <= _MOST_UNROLLED_PRODUCTS and (step < depth or not prefetch)
                if fits and sensible and shared_bytes <= MAX_SHARED_BYTES:
                    found.append(knobs)
        return found

    def _loads(self, knobs: Knobs) -> tuple[int, int]:
        """A thread's loads for each step, from the left matrix and from the right."""
        down, across, step = knobs["threads_down"], knobs["threads_across"], knobs["step"]
        return ceil_div(knobs["rows"] * step, across * self._load_width), ceil_div(
            knobs["columns"] * step, down * FLOAT4
        )

    def _resources(self, knobs: Knobs) -> tuple[int, int]:
        rows, columns, (left, right) = knobs["rows"], knobs["columns"], self._loads(knobs)
        in_flight = (left * self._load_width + right * FLOAT4) * (1 if knobs["prefetch"] else 0.5)
        registers = rows * columns + rows + columns + in_flight + 3 * left + 20
        floats = knobs["step"] * (rows * knobs["threads_down"] + FLOAT4 + columns * knobs["threads_across"])
        return int(registers), floats * FLOAT_BYTES

    def traits(self, knobs: Knobs) -> Traits:
        conv, (batches, all_rows, all_columns, depth) = self.conv, self._shape
        rows, columns, step = knobs["rows"], knobs["columns"], knobs["step"]
        height, width = rows * knobs["threads_down"], columns * knobs["threads_across"]
        strips, panels, steps = ceil_div(all_rows, height), ceil_div(all_columns, width), ceil_div(depth, step)
        (left, right), (registers, shared_bytes) = self._loads(knobs), self._resources(knobs)
        addressing = 4 if self.size or conv.window.taps == 1 else 10 if conv.channels // conv.groups % step == 0 else 25
        # Shared memory delivers a float for every four multiply-adds; a warp's equal addresses count about half.
        multiplying = step * max(rows * columns + ceil_div(rows, FLOAT4) + columns / FLOAT4, 2.5 * (rows + columns))
        fetching = left * (addressing + 2 * self._load_width) + right * 6 + 12
        blocks = batches * strips * panels
        moved, extra_cycles = _moved_bytes(self.definition), 0.0
        if self.size:
            transformed = batches * all_rows * (depth + all_columns) * FLOAT_BYTES
            extra_cycles = 2 * _LAUNCH_CYCLES + (moved + transformed) / (
                multiprocessor(self.gpu.arch).bytes_per_cycle * self.gpu.sms
            )
            moved = transformed + batches * depth * all_columns * FLOAT_BYTES
        launch = _Launch(
            blocks,
            knobs["threads_down"] * knobs["threads_across"],
            registers,
            steps * (multiplying + fetching) + 4 * rows * columns + 20 * left + 30,
            moved + blocks * depth * (height + width) * FLOAT_BYTES * (1 - _L2_HIT_SHARE),
            shared_bytes,
            (1 + knobs["prefetch"]) * (rows * columns / 16) ** 0.5,
        )
        pixels = conv.batch * conv.window.output[0] * conv.window.output[1]
        return launch.traits(
            self.gpu,
            extra_cycles,
            work=blocks * height * width * steps * step / (pixels * conv.filters * conv.depth),
            tile_rows=rows,
            tile_columns=columns,
            block_rows=height,
            block_columns=width,
            step=step,
            reuse=rows * columns / (ceil_div(rows, FLOAT4) + columns / FLOAT4),
            row_waste=strips * height / all_rows,
            column_waste=panels * width / all_columns,
            staged=bool(self.size),
            prefetch=knobs["prefetch"],
        )


@dataclass(frozen=True)
class _Sliding:
    definition: Definition
    operator: Conv | Pool
    gpu: Gpu

    @property
    def name(self) -> str:
        return "gpu_depthwise" if isinstance(self.operator, Conv) else "gpu_pool"

    def _items(self, run: int) -> int:
        height, width = self.operator.window.output
        return self.operator.batch * height * ceil_div(width, run) * self.operator.channels

    def _registers(self, run: int) -> int:
        return 2 * run + min(16, self.operator.window.kernel[1]) + 16

    def members(self) -> list[dict[str, int]]:
        width = self.operator.window.output[1]
        runs = sorted({ceil_div(width, ceil_div(width, wanted)) for wanted in range(1, 9)})
        return [
            {"run": run, "threads": threads}
            for run in runs
            for threads in _block_sizes(self._items(run), self.gpu, self._registers(run))
        ]

    def traits(self, knobs: Knobs) -> Traits:
        window, run, threads = self.operator.window, knobs["run"], knobs["threads"]
        loads = window.reach(1, run) + window.kernel[1] * isinstance(self.operator, Conv)
        instructions = window.kernel[0] * (run * window.kernel[1] + 4 * loads + 6) + 8 * run + 40
        blocks, waste = ceil_div(self._items(run), threads), self._items(run) * run / self._items(1)
        launch = _Launch(blocks, threads, self._registers(run), instructions, _moved_bytes(self.definition))
        reuse = run * window.kernel[1] / loads
        return launch.traits(self.gpu, work=waste, tile_rows=run, tile_columns=1, reuse=reuse, row_waste=waste)


@dataclass(frozen=True)
class _Plain:
    """Copies and generic tasks: a thread for each element."""

    definition: Definition
    gpu: Gpu

    @property
    def name(self) -> str:
        return "gpu_copy" if self.definition.operator else "gpu_generic"

    def members(self) -> list[dict[str, int]]:
        return [{"threads": threads} for threads in _block_sizes(self.definition.outputs[0].size, self.gpu, 40)]

    def traits(self, knobs: Knobs) -> Traits:
        blocks = ceil_div(max(1, self.definition.outputs[0].size), knobs["threads"])
        return _Launch(blocks, knobs["threads"], 24, 40, _moved_bytes(self.definition)).traits(self.gpu)
