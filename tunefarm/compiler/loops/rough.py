"""Activations of a CPU's vectors whose results become codes.

Each is within 0.0001 of the true value, relatively, which is a fortieth of a code in any range that includes zero.
A GELU is within 0.00004 of it besides. Each takes its argument times one constant, and gives its result over another,
so that both can be folded into the neighbouring steps.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tvm import tirx

from tunefarm.compiler.loops.nest import Expr, Nest, number
from tunefarm.compiler.loops.vectors import held, reinterpreted

_LOG2_E = 1 / math.log(2)
_CUBIC = (18.123934, 12.565520, 4.397385)
"""A minimax fit of two to a power within a half of zero, over its leading coefficient, which saves a product."""
_LEADING = 0.05517169 / 2
"""That coefficient, halved since the power of two beside it is doubled."""
_ROUNDER = 1.5 * 2**23 + 128
"""Added to a float, it leaves the nearest whole number in the lowest bits, with one more than an exponent's bias.

It is even, so that a tie goes the same way as in any other rounding.
"""
_LARGEST_POWER = 48.0
"""No activation changes beyond it, and a power's square is still a normal float."""
_GELU = (2.30112056, 0.106776728, -0.00101448492)
"""The normal distribution's log odds to base two, as an odd polynomial."""
_TANH_GELU = tuple(each * math.sqrt(8 / math.pi) * _LOG2_E for each in (1, 0.044715, 0))
_LARGEST_GELU = 6.5


class Rough:
    """Writes them into a nest. `nearest` rounds to whole numbers."""

    def __init__(self, nest: Nest, nearest: Callable[[Expr], Expr]) -> None:
        self._hold, self._nearest = partial(held, nest), nearest

    def _at_most(self, x: Expr, limit: float) -> Expr:
        return self._hold(tirx.min(x, number(limit)))

    def _at_least(self, x: Expr, limit: float) -> Expr:
        return self._hold(tirx.max(x, number(limit)))

    def _power(self, exponent: Expr) -> Expr:
        """Two to a bounded exponent, over `_LEADING`."""
        rest = self._hold(exponent - self._nearest(exponent))
        cubic = (self._hold(rest + number(_CUBIC[2])) * rest + number(_CUBIC[1])) * rest + number(_CUBIC[0])
        biased = reinterpreted(exponent + number(_ROUNDER), "int32")
        return cubic * reinterpreted(biased << 23, "float32")

    def _one_more(self, exponent: Expr) -> Expr:
        return self._power(exponent) + number(1 / _LEADING)

    def sigmoid(self, x: Expr) -> Expr:
        return number(1) / self._one_more(self._at_least(self._at_most(x, _LARGEST_POWER), -_LARGEST_POWER))

    def silu(self, x: Expr) -> Expr:
        x = self._at_most(x, _LARGEST_POWER)
        return x / self._one_more(self._at_least(x, -_LARGEST_POWER))

    def mish(self, x: Expr) -> Expr:
        x = self._at_least(x, -_LARGEST_POWER)
        grown = self._hold(self._power(self._at_most(x, _LARGEST_POWER)))
        product = self._hold(grown * (grown + number(2 / _LEADING)))
        return x * (product / (product + number(2 / _LEADING**2)))

    def gelu(self, x: Expr, odds: tuple[float, ...] = _GELU) -> Expr:
        x = self._at_most(x, _LARGEST_GELU)
        bounded = self._at_least(x, -_LARGEST_GELU)
        square = self._hold(bounded * bounded)
        even = (square * number(odds[2]) + number(odds[1])) * square + number(odds[0])
        return x / self._one_more(self._hold(bounded * even))


class Activation(NamedTuple):
    """Of `x`, it is `after * compute(before * x)`."""

    before: float
    compute: Callable[[Rough, Expr], Expr]
    after: float


SIGMOID = Activation(-_LOG2_E, Rough.sigmoid, 1 / _LEADING)
SILU = Activation(-_LOG2_E, Rough.silu, -1 / (_LOG2_E * _LEADING))
MISH = Activation(_LOG2_E, Rough.mish, 1 / _LOG2_E)
GELU = Activation(-1, Rough.gelu, -1 / _LEADING)
TANH_GELU = Activation(-1, partial(Rough.gelu, odds=_TANH_GELU), -1 / _LEADING)
