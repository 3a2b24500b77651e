"""Operators on quantised values. Their sums are exact, in 32-bit integers."""

import math

import numpy as np
from tvm import te, tirx, topi

from tunefarm.compiler.loops.nest import Expr
from tunefarm.compiler.loops.operators.call import (
    Call,
    Unsupported,
    broadcast,
    compute,
    only,
    real,
    shape_of,
    steps,
    whole,
    with_item,
)
from tunefarm.compiler.loops.operators.windows import convolved


def _saturated(value: Expr, zero: Expr, dtype: str) -> Expr:
    limits, moved = np.iinfo(dtype), tirx.nearbyint(value) + zero.astype("float32")
    return tirx.min(tirx.max(moved, real(limits.min)), real(limits.max)).astype(dtype)


def _along(values: te.Tensor, axes_after: int) -> te.Tensor:
    """A list with a value for each row or filter, shaped to broadcast."""
    return topi.reshape(values, [values.shape[0], *[whole(1)] * axes_after]) if values.ndim == 1 else values


def _centred(call: Call, index: int, zero_index: int, axes_after: int = 0) -> te.Tensor:
    x = topi.cast(call.tensor(index), "int32")
    return x - topi.cast(_along(call.tensor(zero_index), axes_after), "int32") if call.has(zero_index) else x


def _requantised(call: Call, sums: te.Tensor, *scales: te.Tensor) -> te.Tensor:
    left, right, own = (topi.cast(each, "float32") for each in (*scales, call.tensor(6)))
    scaled = Call([sums, left * right / own, call.tensor(7)], {}, call.results)
    return scaled.each(lambda total, by, zero: _saturated(total.astype("float32") * by, zero, call.results[0].dtype))


def _setting(call: Call, index: int, at: tuple[Expr, ...]) -> Expr:
    """An element's scale or zero point, of which there is one, one for each slice, or one for each block."""
    if not call.has(index):
        return real(0)
    values = call.tensor(index)
    if math.prod(shape_of(values)) == 1:
        return only(values).astype("float32")
    axis, block = call.axis(1, len(at)), call.attributes.get("block_size")
    return values[with_item(at, axis, at[axis] // block) if block else (at[axis],)].astype("float32")


def quantise(call: Call) -> te.Tensor:
    return call.each(
        lambda x, factor, zero: tirx.nearbyint(tirx.min(tirx.max(x * factor + zero, real(-128)), real(127)))
    )


def dequantise(call: Call) -> te.Tensor:
    return call.each(lambda x, scale, offset: x * scale + offset)


def quantize_linear(call: Call) -> te.Tensor:
    x, kind = call.tensor(0), call.results[0]
    if kind.dtype not in ("int8", "uint8", "int16", "uint16"):
        raise Unsupported("it quantises to a type other than integers of 8 or 16 bits")

    def element(*at: Expr) -> Expr:
        return _saturated(x[at].astype("float32") / _setting(call, 1, at), _setting(call, 2, at), kind.dtype)

    return compute(kind.shape, element, name="quantised")


def dequantize_linear(call: Call) -> te.Tensor:
    x, kind = call.tensor(0), call.results[0]

    def element(*at: Expr) -> Expr:
        return ((x[at].astype("float32") - _setting(call, 2, at)) * _setting(call, 1, at)).astype(kind.dtype)

    return compute(kind.shape, element, name="dequantised")


def conv_integer(call: Call) -> te.Tensor:
    return convolved(call, _centred(call, 0, 2), _centred(call, 1, 3, call.tensor(1).ndim - 1))


def qlinear_conv(call: Call) -> te.Tensor:
    rank = call.tensor(0).ndim
    sums = convolved(call, _centred(call, 0, 2), _centred(call, 3, 5, rank - 1))
    if call.has(8):
        sums += _along(call.tensor(8), rank - 2)
    return _requantised(call, sums, call.tensor(1), _along(call.tensor(4), rank - 2))


def qlinear_matmul(call: Call) -> te.Tensor:
    left, right = _centred(call, 0, 2, 1), _centred(call, 3, 5)
    if min(left.ndim, right.ndim) < 2:
        raise Unsupported("one of its factors is a vector")

    def element(*at: Expr) -> Expr:
        step = steps(shape_of(left)[-1])
        return te.sum(broadcast(left, (*at[:-1], step.var)) * broadcast(right, (*at[:-2], step.var, at[-1])), step)

    sums = compute(call.results[0].shape, element, name="product")
    return _requantised(call, sums, _along(call.tensor(1), 1), call.tensor(4))


def dynamic_quantize_linear(call: Call) -> list[te.Tensor]:
    x = call.tensor(0)
    low, high = topi.minimum(topi.min(x), real(0)), topi.maximum(topi.max(x), real(0))
    scale = compute((), lambda: tirx.Select(high[()] > low[()], (high[()] - low[()]) / 255, real(1)), name="scale")
    zero = compute((), lambda: _saturated(-low[()] / scale[()], real(0), "uint8"), name="zero")
    return [compute(shape_of(x), lambda *at: _saturated(x[at] / scale[()], zero[()], "uint8"), name="y"), scale, zero]
