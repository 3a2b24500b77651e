"""RoiAlign in `max` mode, which takes the largest weighted corner of any sample. TVM's takes the largest sample."""

from functools import reduce
from itertools import product
from typing import NamedTuple

from tvm import te, tirx

from tunefarm.compiler.loops.nest import Expr
from tunefarm.compiler.loops.operators.call import Call, clamped, compute, shape_of, whole


class _Samples(NamedTuple):
    """A bin's samples along one axis."""

    step: tirx.IterVar
    inside: Expr
    neighbours: tuple[tuple[Expr, Expr], ...]
    """The pixel on each side of the sample, with its weight."""


def _samples(call: Call, region: Expr, axis: int, place: Expr) -> _Samples:
    """`axis` is 2 or 3, and `place` is the bin's along it."""
    boxes = call.tensor(1)
    size = shape_of(call.tensor(0))[axis]
    setting = call.attributes.get

    def number(value: float) -> Expr:
        return tirx.const(value, boxes.dtype)

    centred = setting("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    scale = number(setting("spatial_scale", 1))
    start, end = (boxes[region, column - axis] * scale - number(0.5 * centred) for column in (3, 5))
    length = end - start if centred else tirx.max(end - start, number(1))
    width = length / number(call.results[0].shape[axis])
    count = whole(ratio) if (ratio := setting("sampling_ratio", 0)) > 0 else tirx.ceil(width).astype("int64")
    # A bin with no samples gives zero, as does a sample outside the image.
    step = te.reduce_axis((whole(0), tirx.max(count, whole(1))))
    offset = (step.var.astype(boxes.dtype) + number(0.5)) * width / count.astype(boxes.dtype)
    exact = start + place.astype(boxes.dtype) * width + offset
    inside = tirx.all(count > 0, exact >= -1, exact <= size)
    within = tirx.min(tirx.max(exact, number(0)), number(size - 1))
    low = tirx.floor(within).astype("int64")
    share = within - tirx.floor(within)
    return _Samples(step, inside, ((clamped(low, size), 1 - share), (clamped(low + 1, size), share)))


def largest_in_regions(call: Call) -> te.Tensor:
    x = call.tensor(0)

    def element(region: Expr, channel: Expr, row: Expr, column: Expr) -> Expr:
        item = clamped(call.tensor(2)[region], shape_of(x)[0])
        down = _samples(call, region, 2, row)
        across = _samples(call, region, 3, column)
        corners = [
            y_weight * x_weight * x[item, channel, y_pixel, x_pixel]
            for (y_pixel, y_weight), (x_pixel, x_weight) in product(down.neighbours, across.neighbours)
        ]
        value = tirx.Select(tirx.all(down.inside, across.inside), reduce(tirx.max, corners), tirx.const(0, x.dtype))
        return te.max(value, axis=[down.step, across.step])

    return compute(call.results[0].shape, element, name="largest")
