"""Kernel arguments as recipes, so that a board can make them from a few bytes."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class TensorType:
    shape: tuple[int, ...]
    dtype: str = "float32"


@dataclass(frozen=True)
class PackedAxis:
    size: int
    source_axis: int
    step: int


@dataclass(frozen=True)
class Packing:
    """How a weight is laid out for a kernel.

    The weight is seen as `source_shape`. If there is a `mix`, the last axis is replaced by `mix @ that axis`
    (Winograd's transform). Then element `i` of the result, whose shape is the sizes of `axes`, is the element
    whose index on each source axis is the sum of `i[k] * axes[k].step` over the axes `k` that name it, or zero
    where that lies outside the source.
    """

    source_shape: tuple[int, ...]
    axes: tuple[PackedAxis, ...]
    mix: tuple[tuple[float, ...], ...] = ()

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)


@dataclass(frozen=True)
class Operand:
    """A test input. `tunefarm.core.arrays` is the definition; the board's runtime makes the same values.

    A float32 element is `(unit(seed, flat index) + offset) * scale`, with `unit` in [0, 1), made before any packing.
    A packed operand of another type is made in the same way, and narrowed last: to int8, towards zero.
    Any other element is `offset + unit * spread`, cast, with the product rounded down unless the type is a float.
    """

    shape: tuple[int, ...]
    seed: int
    offset: float = -0.5
    scale: float = 2.0
    dtype: str = "float32"
    packing: Packing | None = None
    spread: float = 0.0
