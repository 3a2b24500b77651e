"""Operators with a window that slides over any number of axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import mul
from typing import Any

from tvm import te, tirx

from tunefarm.compiler.loops.kernel_body import unravel
from tunefarm.compiler.loops.nest import Expr
from tunefarm.compiler.loops.operators.call import Call, clamped, compute, extreme, shape_of, steps, whole


@dataclass(frozen=True)
class _Window:
    image: Sequence[int]
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[int]
    """Before each axis, and then after each."""

    def pixel(self, at: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
        return [at[i] * self.strides[i] + tap[i] * self.dilations[i] - self.pads[i] for i in range(len(self.image))]

    def reach(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1


def _window(call: Call, image: Sequence[int], kernel: Sequence[int]) -> _Window:
    setting, rank = call.attributes.get, len(image)
    pads = list(setting("pads", [0] * 2 * rank))
    window = _Window(image, kernel, setting("strides", [1] * rank), setting("dilations", [1] * rank), pads)
    if setting("auto_pad", "NOTSET").startswith("SAME"):
        for axis, size in enumerate(call.results[0].shape[2:]):
            total = max(0, (size - 1) * window.strides[axis] + window.reach(axis) - image[axis])
            pads[axis] = (total + (setting("auto_pad") == "SAME_LOWER")) // 2
    return window


def _inside(places: Sequence[Expr], sizes: Sequence[int]) -> Expr:
    return tirx.all(*(tirx.all(place >= 0, place < size) for place, size in zip(places, sizes, strict=True)))


def _flat(places: Sequence[Expr], sizes: Sequence[int]) -> Expr:
    return sum(place * math.prod(sizes[axis + 1 :]) for axis, place in enumerate(places))


def max_pool_with_indices(call: Call) -> list[te.Tensor]:
    x, shape = call.tensor(0), call.results[0].shape
    window, lowest = _window(call, shape_of(x)[2:], call.attributes["kernel_shape"]), extreme(x.dtype, highest=False)
    taps = math.prod(window.kernel)

    def pixel(at: tuple[Expr, ...], tap: Expr) -> list[Expr]:
        return window.pixel(at[2:], unravel(tap, *window.kernel))

    def largest(*at: Expr) -> Expr:
        tap = steps(taps)
        place = pixel(at, tap.var)
        return te.max(tirx.if_then_else(_inside(place, window.image), x[(*at[:2], *place)], lowest), axis=tap)

    values = compute(shape, largest, name="largest")

    def first_tap(*at: Expr) -> Expr:
        tap = steps(taps)
        place = pixel(at, tap.var)
        holds = tirx.if_then_else(_inside(place, window.image), x[(*at[:2], *place)] >= values[at], tirx.const(False))
        return te.min(tirx.Select(holds, tap.var, whole(taps - 1)), axis=tap)

    winners, order = compute(shape, first_tap, name="winners"), -1 if call.attributes.get("storage_order") else 1

    def index(*at: Expr) -> Expr:
        return _flat([*at[:2], *pixel(at, winners[at])[::order]], [*shape[:2], *window.image[::order]])

    return [values, compute(shape, index, name="indices")]


def lp_pool(call: Call) -> te.Tensor:
    x = call.tensor(0)
    shape = call.results[0].shape
    window = _window(call, shape_of(x)[2:], call.attributes["kernel_shape"])
    power = call.attributes.get("p", 2)

    def total(*at: Expr) -> Expr:
        taps = [steps(size) for size in window.kernel]
        place = window.pixel(at[2:], [tap.var for tap in taps])
        term = reduce(mul, [tirx.abs(x[(*at[:2], *place)])] * power)
        return te.sum(tirx.if_then_else(_inside(place, window.image), term, tirx.const(0, x.dtype)), axis=taps)

    totals = compute(shape, total, name="totals")
    return compute(shape, lambda *at: tirx.power(totals[at], tirx.const(1 / power, x.dtype)), name="norms")


def convolved(call: Call, x: te.Tensor, weights: te.Tensor) -> te.Tensor:
    """In the operands' own type."""
    filters, depth, *kernel = shape_of(weights)
    window, per_group = _window(call, shape_of(x)[2:], kernel), filters // call.attributes.get("group", 1)

    def element(*at: Expr) -> Expr:
        summed = [steps(size) for size in (depth, *kernel)]
        channel, *tap = (each.var for each in summed)
        place = window.pixel(at[2:], tap)
        value = x[(at[0], at[1] // per_group * depth + channel, *place)]
        padded = tirx.if_then_else(_inside(place, window.image), value, tirx.const(0, x.dtype))
        return te.sum(padded * weights[(at[1], channel, *tap)], axis=summed)

    return compute(call.results[0].shape, element, name="convolved")


def col2im(call: Call) -> te.Tensor:
    x, shape = call.tensor(0), call.results[0].shape
    window, rank = _window(call, shape[2:], call.constant(2, "block shape").tolist()), len(shape) - 2
    blocks = [
        (size + window.pads[axis] + window.pads[rank + axis] - window.reach(axis)) // window.strides[axis] + 1
        for axis, size in enumerate(window.image)
    ]

    def element(*at: Expr) -> Expr:
        taps = [steps(size) for size in window.kernel]
        starts = [at[2 + i] + window.pads[i] - taps[i].var * window.dilations[i] for i in range(rank)]
        block = [start // stride for start, stride in zip(starts, window.strides, strict=True)]
        met = [(start % stride).equal(0) for start, stride in zip(starts, window.strides, strict=True)]
        value = x[at[0], _flat([at[1], *(tap.var for tap in taps)], [shape[1], *window.kernel]), _flat(block, blocks)]
        return te.sum(tirx.if_then_else(tirx.all(_inside(block, blocks), *met), value, tirx.const(0, x.dtype)), taps)

    return compute(shape, element, name="folded")


def deform_conv(call: Call) -> te.Tensor:
    x, weights, offsets, shape = call.tensor(0), call.tensor(1), call.tensor(2), call.results[0].shape
    (filters, depth, *kernel), (batch, channels, *image) = shape_of(weights), shape_of(x)
    window, taps, rank = _window(call, image, kernel), math.prod(kernel), len(image)

    def sample(*at: Expr) -> Expr:
        item, channel, tap, *output = at
        moved = channel // (channels // call.attributes.get("offset_group", 1)) * taps + tap
        places = [
            place.astype(x.dtype) + offsets[(item, moved * rank + axis, *output)]
            for axis, place in enumerate(window.pixel(output, unravel(tap, *kernel)))
        ]
        value = _between_pixels(x, (item, channel), places)
        return value * call.tensor(4)[(item, moved, *output)] if call.has(4) else value

    samples = compute((batch, channels, taps, *shape[2:]), sample, name="samples")

    def element(*at: Expr) -> Expr:
        channel, tap = steps(depth), steps(taps)
        first = at[1] // (filters // call.attributes.get("group", 1)) * depth
        weight = weights[(at[1], channel.var, *unravel(tap.var, *kernel))]
        return te.sum(samples[(at[0], first + channel.var, tap.var, *at[2:])] * weight, axis=[channel, tap])

    sums = compute(shape, element, name="sums")
    return compute(shape, lambda *at: sums[at] + call.tensor(3)[at[1]], name="biased") if call.has(3) else sums


def _between_pixels(x: te.Tensor, plane: tuple[Expr, Expr], places: Sequence[Expr]) -> Expr:
    """Linear along each axis, with zeros around the image."""
    image, total = shape_of(x)[2:], tirx.const(0, x.dtype)
    for corner in product((0, 1), repeat=len(image)):
        pixel = [tirx.floor(place).astype("int64") + side for place, side in zip(places, corner, strict=True)]
        value = x[(*plane, *map(clamped, pixel, image))]
        for place, side in zip(places, corner, strict=True):
            value *= place - tirx.floor(place) if side else 1 - (place - tirx.floor(place))
        total += tirx.Select(_inside(pixel, image), value, tirx.const(0, x.dtype))
    return total


def transposed_padding(call: Call, image: Sequence[int], kernel: Sequence[int]) -> dict[str, Any]:
    """The attributes that give a ConvTranspose its result's shape, without `output_shape` and `auto_pad`."""
    window, setting = _window(call, image, kernel), call.attributes.get
    leads, trails, extras = [], [], []
    for axis, size in enumerate(call.results[0].shape[2:]):
        full = (image[axis] - 1) * window.strides[axis] + window.reach(axis)
        total = max(0, full + setting("output_padding", [0] * len(image))[axis] - size)
        leads.append((total + (setting("auto_pad") != "SAME_UPPER")) // 2)
        trails.append(max(0, full - leads[-1] - size))
        extras.append(max(0, size + leads[-1] - full))
    return {"pads": (*leads, *trails), "output_padding": tuple(extras)}
