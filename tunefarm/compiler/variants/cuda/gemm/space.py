"""The knobs of a tiled matrix product on a GPU, its geometry, and an estimate of what each choice costs."""

from functools import cached_property
from itertools import product
from typing import NamedTuple

from tunefarm.compiler.graph.definition import Conv
from tunefarm.compiler.graph.sizes import FLOAT4, FLOAT_BYTES, load_width
from tunefarm.compiler.variants.cuda.launch import L2_HIT_SHARE, Launch, OnGpu, moved_bytes
from tunefarm.compiler.variants.variant import Knobs, Traits, combinations
from tunefarm.core.device import Gpu
from tunefarm.target.limits import MAX_SHARED_BYTES, MAX_THREADS, WARP, ceil_div, multiprocessor

_MOST_REGISTERS = 168
"""Well under the hardware's 255, since the count is an estimate and a spill costs far more than it saves."""
_SPARE_REGISTERS = 8
_MOST_UNROLLED_PRODUCTS = 1024


class Shape(NamedTuple):
    """A batch of matrix products."""

    batches: int
    rows: int
    columns: int
    depth: int
    left_width: int
    """How many values along the depth one load of the left matrix may take."""
    fold: int
    """How many adjacent rows make one result."""


class Tiling:
    """A block's share of a product. The estimate and the loops both read it."""

    def __init__(self, shape: Shape, knobs: Knobs) -> None:
        self.shape, self.prefetch = shape, knobs["prefetch"]
        self.rows, self.columns, self.step = knobs["rows"], knobs["columns"], knobs["step"]
        self.grid = knobs["threads_down"], knobs["threads_across"]
        self.threads = self.grid[0] * self.grid[1]
        self.height, self.width = self.rows * self.grid[0], self.columns * self.grid[1]
        self.pitch = self.height + FLOAT4
        self.strips, self.panels = ceil_div(shape.rows, self.height), ceil_div(shape.columns, self.width)
        self.steps = ceil_div(shape.depth, self.step)
        # The loads of one step: the block's, and a thread's.
        self.left_units, self.right_units = (
            self.height * self.step // shape.left_width,
            self.width * self.step // FLOAT4,
        )
        self.left_loads = ceil_div(self.left_units, self.threads)
        self.right_loads = ceil_div(self.right_units, self.threads)
        self.shared_bytes = self.step * (self.pitch + self.width) * FLOAT_BYTES


def _registers(tiling: Tiling) -> int:
    rows, columns = tiling.rows, tiling.columns
    in_flight = tiling.left_loads * tiling.shape.left_width + tiling.right_loads * FLOAT4
    return int(
        rows * columns + rows + columns + in_flight * (1 if tiling.prefetch else 0.5) + 3 * tiling.left_loads + 20
    )


def legal_tiling(tiling: Tiling) -> bool:
    aligned = not any(size % FLOAT4 for size in (tiling.height, tiling.columns, tiling.step))
    whole_runs = FLOAT4 % tiling.rows == 0 or tiling.rows % FLOAT4 == 0
    fits = tiling.threads <= MAX_THREADS and tiling.shared_bytes <= MAX_SHARED_BYTES
    return aligned and whole_runs and tiling.rows % tiling.shape.fold == 0 and fits


def _is_sensible(tiling: Tiling, gpu: Gpu) -> bool:
    registers, sm = _registers(tiling), multiprocessor(gpu.arch)
    return (
        legal_tiling(tiling)
        and registers <= _MOST_REGISTERS
        and sm.resident_blocks(tiling.threads, registers + _SPARE_REGISTERS, tiling.shared_bytes) > 0
        and tiling.rows * tiling.columns * tiling.step <= _MOST_UNROLLED_PRODUCTS
        and (tiling.steps > 1 or not tiling.prefetch)
    )


def tilings_for(shape: Shape, gpu: Gpu) -> list[dict[str, int]]:
    found, steps = [], [step for step in (4, 8, 16, 32) if step == 4 or step < 2 * shape.depth]
    for rows, columns, down, across in product((1, 2, 4, 8), (4, 8), (2, 4, 8, 16, 32, 64), (2, 4, 8, 16, 32)):
        too_large = rows * down >= max(2 * shape.rows, 4) or columns * across >= max(2 * shape.columns, 16)
        if not too_large and WARP <= down * across <= 256:
            # As many strips of fewer rows pad less: the 49 tiles of a 26×26 image take 56 rows and not 64.
            snug = ceil_div(shape.rows, rows * ceil_div(shape.rows, rows * down))
            downs = (down, snug) if down // 2 < snug < down and snug * across % WARP == 0 else (down,)
            fixed = {"rows": rows, "columns": columns, "threads_across": across}
            found += combinations(fixed, threads_down=downs, step=steps, prefetch=(1, 0))
    return [knobs for knobs in found if _is_sensible(Tiling(shape, knobs), gpu)]


class Costs(NamedTuple):
    """What a product's estimate needs besides its tiling."""

    multiplications: int
    """Of the plain algorithm."""
    left_values: int
    """The distinct ones of one left matrix."""
    value_bytes: int
    addressing: float
    """The instructions that find one load of the left matrix."""
    moved: float
    """Bytes, with the first read of each value."""
    extra_cycles: float = 0


def product_traits(tiling: Tiling, gpu: Gpu, costs: Costs) -> Traits:
    shape, rows, columns, step = tiling.shape, tiling.rows, tiling.columns, tiling.step
    # Shared memory delivers a float for every four multiply-adds; a warp's equal addresses count about half.
    multiplying = step * max(rows * columns + ceil_div(rows, FLOAT4) + columns / FLOAT4, 2.5 * (rows + columns))
    fetching = tiling.left_loads * (costs.addressing + 2 * shape.left_width) + tiling.right_loads * 6 + 12
    blocks = shape.batches * tiling.strips * tiling.panels
    once = min(shape.rows * shape.depth, costs.left_values) + shape.depth * shape.columns
    reread = blocks * shape.depth * (tiling.height + tiling.width) - shape.batches * once
    launch = Launch(
        blocks,
        tiling.threads,
        _registers(tiling),
        tiling.steps * (multiplying + fetching) + 4 * rows * columns + 20 * tiling.left_loads + 30,
        costs.moved + reread * costs.value_bytes * (1 - L2_HIT_SHARE),
        tiling.shared_bytes,
        (1 + tiling.prefetch) * (rows * columns / 16) ** 0.5,
    )
    return launch.traits(
        gpu,
        costs.extra_cycles,
        work=blocks * tiling.height * tiling.width * tiling.steps * step / costs.multiplications,
        tile_rows=rows,
        tile_columns=columns,
        block_rows=tiling.height,
        block_columns=tiling.width,
        step=step,
        reuse=rows * columns / (ceil_div(rows, FLOAT4) + columns / FLOAT4),
        row_waste=tiling.strips * tiling.height / shape.rows,
        column_waste=tiling.panels * tiling.width / shape.columns,
        prefetch=tiling.prefetch,
    )


class GpuGemm(OnGpu[Conv]):
    @cached_property
    def shape(self) -> Shape:
        conv, (height, width) = self.operator, self.operator.window.output
        sizes = conv.groups, conv.batch * height * width, conv.filters // conv.groups, conv.depth
        return Shape(*sizes, load_width(self.definition, conv), conv.fold)

    def is_legal(self, knobs: Knobs) -> bool:
        return legal_tiling(Tiling(self.shape, knobs))

    def members(self) -> list[dict[str, int]]:
        return tilings_for(self.shape, self.gpu)

    def estimate(self, knobs: Knobs) -> Traits:
        conv = self.operator
        addressing = 4 if conv.window.taps == 1 else 10 if conv.channels // conv.groups % knobs["step"] == 0 else 25
        return self._product_traits(knobs, addressing, moved_bytes(self.definition))

    def _product_traits(self, knobs: Knobs, addressing: int, moved: float, extra_cycles: float = 0) -> Traits:
        conv, definition = self.operator, self.definition
        plain = conv.batch * conv.window.output[0] * conv.window.output[1] * conv.filters * conv.depth
        left = definition.argument(conv.source).size // conv.groups
        costs = Costs(plain, left, definition.weights.bytes, addressing, moved, extra_cycles)
        tiling = Tiling(self.shape, knobs)
        packed = self.shape.batches * tiling.panels * tiling.width * self.shape.depth
        return product_traits(tiling, self.gpu, costs)._replace(added_weights=packed - conv.filters * conv.depth)
