"""Winograd's transforms along one axis, in whole numbers. They work on anything that adds, subtracts and multiplies.

Transformed codes fit 16 bits. The sums may wrap around, since every step is right modulo 2³².
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

TAPS = 3
_LARGEST_PRODUCT = 128 * 128

Transform = Callable[[Sequence[Any]], list[Any]]


@dataclass(frozen=True)
class Method:
    size: int
    """The outputs that it makes at once."""
    stride: int
    points: int
    """The products that it takes for them."""
    inputs: Transform
    weights: Transform
    outputs: Transform
    multiple: int = 1
    """Of the true sums, which `outputs` gives so that no step has a fraction."""

    @property
    def span(self) -> int:
        """The inputs that it reads."""
        return (self.size - 1) * self.stride + TAPS

    @property
    def shift(self) -> int:
        """The power of two in the multiple of both axes. So many bits of a sum are lost."""
        return 2 * ((self.multiple & -self.multiple).bit_length() - 1)

    @property
    def inverse(self) -> int:
        """Of the rest of that multiple, which is odd, modulo 2³²."""
        return pow(self.multiple**2 >> self.shift, -1, 1 << 32)

    @property
    def most_channels(self) -> int:
        """With more, a sum might need the bits that are lost."""
        return ((1 << 31 - self.shift) - 1) // (TAPS**2 * _LARGEST_PRODUCT)


def _inputs_of_four(d: Sequence[Any]) -> list[Any]:
    even, odd = d[4] - d[2] * 4, d[3] - d[1] * 4
    near, far = d[4] - d[2], d[3] - d[1]
    return [(d[0] - d[2]) * 4 + near, even + odd, even - odd, near + far * 2, near - far * 2, d[5] - d[3] - far * 4]


def _weights_of_four(g: Sequence[Any]) -> list[Any]:
    ends, weighted = g[0] + g[2], g[0] + g[2] * 4
    return [g[0], ends + g[1], ends - g[1], weighted + g[1] * 2, weighted - g[1] * 2, g[2]]


def _outputs_of_four(m: Sequence[Any]) -> list[Any]:
    plus, minus = (m[1] + m[2]) * 4, (m[1] - m[2]) * 4
    far_plus, far_minus = m[3] + m[4], m[3] - m[4]
    return [m[0] * 6 + far_plus - plus, far_minus * 2 - minus, far_plus * 4 - plus, m[5] * 24 + far_minus * 8 - minus]


TWO = Method(
    size=2,
    stride=1,
    points=4,
    inputs=lambda d: [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]],
    weights=lambda g: [g[0] * 2, g[0] + g[2] + g[1], g[0] + g[2] - g[1], g[2] * 2],
    outputs=lambda m: [m[0] + m[1] + m[2], m[1] - m[2] - m[3]],
    multiple=2,
)
FOUR = Method(4, 1, 6, _inputs_of_four, _weights_of_four, _outputs_of_four, multiple=24)
STRIDED = Method(
    size=2,
    stride=2,
    points=5,
    inputs=lambda d: [d[0] - d[2], d[1], d[2], d[3], d[4] - d[2]],
    weights=lambda g: [g[0], g[1], g[0] + g[2], g[1], g[2]],
    outputs=lambda m: [m[0] + m[1] + m[2], m[2] + m[3] + m[4]],
)
"""The outer taps read the even inputs, and share a product there. The middle tap reads the odd ones."""
