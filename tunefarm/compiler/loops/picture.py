"""The GPU kernel that turns a picture's bytes into a model's input. runtime/picture.c does the same on a CPU."""

from typing import NamedTuple

from tvm import tirx

from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import unravel
from tunefarm.compiler.loops.nest import ZERO, Buffer, Expr, Nest, both, declare, number
from tunefarm.core.ends import Preprocessing
from tunefarm.core.operands import TensorType
from tunefarm.target.limits import ceil_div

NAME = "picture"
_THREADS = 128
_PLACE_BITS, _WEIGHT_BITS, _DROPPED_BITS = 32, 11, 4
_WHOLE = 1 << _WEIGHT_BITS
_GREY_FROM_BGR = (0.114, 0.587, 0.299)


class _Axis(NamedTuple):
    """The kernel's arguments for one direction, as bundle_feed.c gives them."""

    stride: Expr
    pixels: Expr
    first: Expr
    length: Expr
    start: Expr
    step: Expr

    def covers(self, place: Expr) -> Expr:
        return both(place >= self.first, place < self.first + self.length)

    def taps(self, nest: Nest, place: Expr) -> tuple[Expr, Expr, Expr]:
        """The offsets of the two pixels that one is made of, and the second one's weight."""
        exact = self.start + (place - self.first).astype("int64") * self.step
        at = nest.let((exact >> (_PLACE_BITS - _WEIGHT_BITS)).astype("int32"))
        at = nest.let(tirx.min(tirx.max(at, 0), (self.pixels - 1) * _WHOLE))
        near = nest.let(at >> _WEIGHT_BITS)
        return near * self.stride, tirx.min(near + 1, self.pixels - 1) * self.stride, at & (_WHOLE - 1)


def _axis(name: str) -> _Axis:
    types = ("int64" if field in ("start", "step") else "int32" for field in _Axis._fields)
    return _Axis(*(tirx.Var(f"{name}_{field}", kind) for field, kind in zip(_Axis._fields, types, strict=True)))


def _channels(
    nest: Nest, form: Preprocessing, pixels: Buffer, across: tuple[Expr, ...], down: tuple[Expr, ...]
) -> list[Expr]:
    def weighted_row(start: Expr, weight: Expr) -> Expr:
        near, far = (pixels[start + column].astype("int32") for column in across[:2])
        return ((near * (_WHOLE - across[2]) + far * across[2]) >> _DROPPED_BITS) * weight

    def colour(byte: int) -> Expr:
        near, far = weighted_row(down[0] + byte, _WHOLE - down[2]), weighted_row(down[1] + byte, down[2])
        if form.resize == "corners":
            return nest.let((near + far).astype("float32") * number(2.0**-18))
        return nest.let((((near >> 16) + (far >> 16) + 2) >> 2).astype("float32"))

    bgr = [colour(byte) for byte in range(3)]
    if form.channels == "grey":
        return [sum((value * number(share) for value, share in zip(bgr, _GREY_FROM_BGR, strict=True)), ZERO)]
    return bgr[::-1] if form.channels == "rgb" else bgr


def picture_function(form: Preprocessing, kind: TensorType) -> tirx.PrimFunc:
    """A thread for each of the input's pixels. Where the picture lies is an argument, so any size and fit will do."""
    nest, horizontal, vertical, planar = Nest(), _axis("x"), _axis("y"), form.layout == "nchw"
    pixels, tensor = declare("pixels", [tirx.Var("bytes", "int32")], "uint8"), declare("input", kind.shape, kind.dtype)
    height, width = kind.shape[2:] if planar else kind.shape[1:3]

    channels = 1 if form.channels == "grey" else 3
    with (
        nest.loop(ceil_div(height * width, _THREADS), "blockIdx.x") as block,
        nest.loop(_THREADS, "threadIdx.x") as thread,
        nest.when(block * _THREADS + thread < height * width),
    ):
        y, x = unravel(block * _THREADS + thread, height, width)
        values = nest.scratch("values", channels)
        for channel in range(channels):
            nest.store(values, channel, number(form.pad))
        with nest.when(both(horizontal.covers(x), vertical.covers(y))):
            taps = horizontal.taps(nest, x), vertical.taps(nest, y)
            for channel, value in enumerate(_channels(nest, form, pixels, *taps)):
                nest.store(values, channel, value)
        for channel, mean, std in zip(range(channels), form.mean, form.std, strict=False):
            value = values[channel] * number(form.scale / std) + number(-mean / std)
            if kind.dtype == "uint8":
                value = tirx.min(tirx.max(value + number(0.5), ZERO), number(255)).astype("uint8")
            nest.store(tensor, (0, channel, y, x) if planar else (0, y, x, channel), value)
    return Kernel(nest.function([pixels, tensor, *horizontal, *vertical]), {}, nest.apply).scheduled().mod["main"]
