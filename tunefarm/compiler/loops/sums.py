"""Sums, means and norms for generic tasks, in place of TVM's, whose long float32 sums drift on a flat picture."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx, topi

from tunefarm.compiler.graph.sizes import LONGEST_SUM
from tunefarm.compiler.loops.kernel_body import unravel
from tunefarm.target.limits import ceil_div

Axes = Sequence[int]


def sum_of(x: te.Tensor, axes: Axes, keepdims: bool) -> te.Tensor:
    shape = [int(size) for size in x.shape]
    summed = [shape[axis] for axis in axes]
    terms = math.prod(summed)
    if terms <= LONGEST_SUM or not str(x.dtype).startswith("float"):
        return topi.sum(x, list(axes), keepdims)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    step = te.reduce_axis((0, LONGEST_SUM))

    def run_sum(*at: Any) -> Any:
        term = at[-1] * LONGEST_SUM + step
        place = dict(zip((*kept, *axes), (*at[:-1], *unravel(term, *summed)), strict=True))
        value = x[tuple(place[axis] for axis in range(len(shape)))]
        return te.sum(tirx.if_then_else(term < terms, value, tirx.const(0, x.dtype)), axis=step)

    runs = te.compute((*(shape[axis] for axis in kept), ceil_div(terms, LONGEST_SUM)), run_sum, name="runs")
    total = sum_of(runs, [len(kept)], keepdims=False)
    return topi.reshape(total, [1 if axis in axes else size for axis, size in enumerate(shape)]) if keepdims else total


def mean_of(x: te.Tensor, axes: Axes, keepdims: bool) -> te.Tensor:
    return topi.divide(sum_of(x, axes, keepdims), tirx.const(math.prod(int(x.shape[axis]) for axis in axes), x.dtype))


def _variance(x: te.Tensor, axes: Axes, keepdims: bool) -> te.Tensor:
    deviation = x - mean_of(x, axes, keepdims=True)
    return mean_of(deviation * deviation, axes, keepdims)


def _group_norm(x: te.Tensor, scale: te.Tensor, bias: te.Tensor, groups: int, epsilon: float) -> te.Tensor:
    batch, channels, *image = (int(size) for size in x.shape)
    grouped = topi.reshape(x, (batch, groups, channels // groups * math.prod(image)))
    deviation = grouped - mean_of(grouped, [2], keepdims=True)
    spread = topi.sqrt(mean_of(deviation * deviation, [2], keepdims=True) + tirx.const(epsilon, x.dtype))
    by_channel = (channels, *(1 for _ in image))
    return topi.reshape(deviation / spread, x.shape) * topi.reshape(scale, by_channel) + topi.reshape(bias, by_channel)


def _over_axes(reduction: Callable[[te.Tensor, Axes, bool], te.Tensor]) -> Callable[[Any, Any], Any]:
    def lower(builder: Any, call: Any) -> Any:
        rank, stated = call.args[0].ty.ndim, call.attrs.axis
        axes = range(rank) if stated is None else sorted(int(axis) % rank for axis in stated)
        return builder.call_te(lambda x: reduction(x, axes, call.attrs.keepdims), call.args[0])

    return lower


LOWERINGS = {
    "relax.sum": _over_axes(sum_of),
    "relax.mean": _over_axes(mean_of),
    "relax.variance": _over_axes(_variance),
    "relax.nn.group_norm": lambda builder, call: builder.call_te(
        _group_norm, *call.args, int(call.attrs.num_groups), float(call.attrs.epsilon)
    ),
}
