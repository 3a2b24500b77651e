"""Activations of a CPU's vectors whose results become codes.

Each is within 0.0001 of the true value, relatively, which is a fortieth of a code however narrow a channel's range is.
A GELU is within 0.00004 of it besides. Each takes its argument times one constant, and gives its result over another,
so that both can be folded into the neighbouring steps.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tvm import tirx

from tunefarm.compiler.loops.nest import Expr, number
from tunefarm.compiler.loops.vectors import reinterpreted

Hold = Callable[[Expr], Expr]

_LOG2_E = 1 / math.log(2)
_LEADING = 0.05517169
_CUBIC = (18.123934, 12.565520, 4.397385)
"""A minimax fit of two to a power within a half of zero, over its leading coefficient, which saves a product."""
_ROUNDER = 1.5 * 2**23 + 127
"""Added to a float, it leaves the nearest whole number in the lowest bits, with an exponent's bias."""
_LARGEST_POWER = 48.0
"""No activation changes beyond it, and a power's square is still a normal float."""
_GELU = (2.30112056, 0.106776728, -0.00101448492)
"""The normal distribution's log odds to base two, as an odd polynomial."""
_TANH_GELU = tuple(each * math.sqrt(8 / math.pi) * _LOG2_E for each in (1, 0.044715, 0))
_LARGEST_GELU = 6.5


class Rough(NamedTuple):
    """The function of `x` is `after * compute(before * x)`."""

    before: float
    compute: Callable[[Expr, Hold], Expr]
    after: float


def _power(exponent: Expr, hold: Hold) -> Expr:
    """Two to a bounded exponent, over `_LEADING`."""
    biased = hold(exponent + number(_ROUNDER))
    rest = hold(exponent - (biased - number(_ROUNDER)))
    cubic = (hold(rest + number(_CUBIC[2])) * rest + number(_CUBIC[1])) * rest + number(_CUBIC[0])
    return cubic * reinterpreted(reinterpreted(biased, "int32") << 23, "float32")


def _at_most(x: Expr, limit: float, hold: Hold) -> Expr:
    return hold(tirx.min(x, number(limit)))


def _at_least(x: Expr, limit: float, hold: Hold) -> Expr:
    return hold(tirx.max(x, number(limit)))


def _one_more(exponent: Expr, hold: Hold) -> Expr:
    return _power(exponent, hold) + number(1 / _LEADING)


def _sigmoid(x: Expr, hold: Hold) -> Expr:
    return number(1) / _one_more(_at_least(_at_most(x, _LARGEST_POWER, hold), -_LARGEST_POWER, hold), hold)


def _silu(x: Expr, hold: Hold) -> Expr:
    x = _at_most(x, _LARGEST_POWER, hold)
    return x / _one_more(_at_least(x, -_LARGEST_POWER, hold), hold)


def _mish(x: Expr, hold: Hold) -> Expr:
    x = _at_least(x, -_LARGEST_POWER, hold)
    grown = hold(_power(_at_most(x, _LARGEST_POWER, hold), hold))
    product = hold(grown * (grown + number(2 / _LEADING)))
    return x * (product / (product + number(2 / _LEADING**2)))


def _gelu(odds: tuple[float, ...], x: Expr, hold: Hold) -> Expr:
    x = _at_most(x, _LARGEST_GELU, hold)
    bounded = _at_least(x, -_LARGEST_GELU, hold)
    square = hold(bounded * bounded)
    exponent = hold(bounded * ((square * number(odds[2]) + number(odds[1])) * square + number(odds[0])))
    return x / _one_more(exponent, hold)


SIGMOID = Rough(-_LOG2_E, _sigmoid, 1 / _LEADING)
SILU = Rough(-_LOG2_E, _silu, -1 / (_LOG2_E * _LEADING))
MISH = Rough(_LOG2_E, _mish, 1 / _LOG2_E)
GELU = Rough(-1, partial(_gelu, _GELU), -1 / _LEADING)
TANH_GELU = Rough(-1, partial(_gelu, _TANH_GELU), -1 / _LEADING)
