"""What a cost model sees of a candidate. Each feature means the same for every task and variant."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple, Protocol

from tunefarm.compiler.graph.definition import Conv, Definition, Pool
from tunefarm.compiler.spaces.sizes import is_planar
from tunefarm.core.device import Device
from tunefarm.target.limits import vector_unit

FEATURE_VERSION = 1

Knobs = Mapping[str, int]

_ALGORITHMS = ("direct", "gemm", "winograd2", "winograd4", "depthwise", "pool", "copy", "generic")


class Traits(NamedTuple):
    """A candidate as its decisions imply it. What does not apply to a variant is zero."""

    cycles: float
    """The estimate of its time. Only the order that it gives has to be roughly right; measurements correct it."""
    work: float = 1
    """Operations done, padding included, over those of the plain algorithm."""
    tile_rows: float = 0
    tile_columns: float = 0
    """Pixels and channels that one thread holds in registers."""
    block_rows: float = 0
    block_columns: float = 0
    """The same for one job of a CPU, or one block of a GPU."""
    step: float = 0
    """The unrolled length of the sum."""
    registers: float = 0
    """A share of a CPU's vector registers; the count for a GPU thread."""
    reuse: float = 0
    """Operations for each load in the innermost loop."""
    row_waste: float = 0
    column_waste: float = 0
    jobs: float = 0
    balance: float = 0
    """The share of the cores' time that the jobs fill."""
    parallel: float = 0
    staged: float = 0
    prefetch: float = 0
    by_channel: float = 0
    inner_footprint: float = 0
    """What the innermost loops reuse, over the first-level cache; shared memory over its limit on a GPU."""
    outer_footprint: float = 0
    """What a job reuses, over the second-level cache."""
    weight_footprint: float = 0
    memory_share: float = 0
    """Of the estimate, the part that waits for memory."""
    threads: float = 0
    occupancy: float = 0


class Variant(Protocol):
    @property
    def name(self) -> str: ...

    def members(self) -> list[dict[str, int]]:
        """Every valid set of decisions. No two of them give the same code."""

    def traits(self, knobs: Knobs) -> Traits: ...


def combinations(fixed: Knobs, **choices: Sequence[int]) -> list[dict[str, int]]:
    return [{**fixed, **dict(zip(choices, values, strict=True))} for values in product(*choices.values())]


def task_features(definition: Definition, flops: int, device: Device) -> list[float]:
    operator, output = definition.operator, definition.outputs[0]
    moved = sum(argument.size for argument in (*definition.inputs, *definition.outputs))
    sizes, planar_input = [0.0] * 7, False
    if isinstance(operator, Conv | Pool):
        window, conv = operator.window, operator if isinstance(operator, Conv) else None
        sizes = [
            operator.batch * window.output[0] * window.output[1],
            window.output[1],
            operator.channels,
            conv.filters if conv else operator.channels,
            conv.depth if conv else window.taps,
            window.taps,
            max(window.stride),
        ]
        planar_input = is_planar(definition, operator.source)
    return [
        *(math.log2(1 + size) for size in (flops, moved, flops / max(1, moved), *sizes)),
        planar_input,
        is_planar(definition, output.name),
        isinstance(operator, Conv) and operator.pooled,
        len(definition.steps),
        device.gpu.sms if device.gpu else device.cpu.cores,
        0 if device.gpu else vector_unit(device.cpu).lanes,
    ]


def candidate_features(variant: str, traits: Traits, flops: int, best_cycles: float) -> list[float]:
    algorithm = variant.removeprefix("gpu_")
    return [
        *(algorithm == name for name in _ALGORITHMS),
        math.log2(traits.cycles / flops),
        math.log2(traits.cycles / best_cycles),
        *traits[1:],
    ]
