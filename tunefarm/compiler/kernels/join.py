"""Concatenation along the channels, with slices and nearest upsampling folded in, and elementwise tasks."""

from collections.abc import Iterator, Mapping

from tunefarm.compiler.graph.definition import Join, Piece
from tunefarm.compiler.kernels.cpu_tile import spread
from tunefarm.compiler.kernels.frame import Frame, digits
from tunefarm.compiler.kernels.nest import Expr, both
from tunefarm.compiler.spaces.hardware import vector_unit


def _placed(join: Join) -> Iterator[tuple[Piece, int]]:
    first = 0
    for piece in join.pieces:
        yield piece, first
        first += piece.channels


def _copy(frame: Frame, piece: Piece, first: int, position: tuple[Expr, Expr, Expr, Expr]) -> None:
    """`position` is the batch, row and column in the output, and the channel within the piece."""
    (batch, y, x, channel), width = position, frame.definition.outputs[0].shape[3]
    pixel = y // piece.scale[0] * (width // piece.scale[1]) + x // piece.scale[1]
    value = frame.image(piece.source).at(batch, pixel, piece.first + channel)
    frame.write(value, batch, y * width + x, first + channel)


def emit_cpu(frame: Frame, join: Join, knobs: Mapping[str, int]) -> None:
    nest, (batches, _, height, width) = frame.nest, frame.definition.outputs[0].shape
    lanes = vector_unit(frame.device.cpu).lanes
    with nest.loop(batches * height, "parallel" if knobs["parallel"] else "serial") as job:
        batch, y = digits(job, batches, height)
        if frame.output.channel_step == 1:
            with nest.loop(width) as x:
                for piece, first in _placed(join):
                    for channel, _ in spread(nest, piece.channels, lanes, "serial"):
                        _copy(frame, piece, first, (batch, y, x, channel))
            return
        for piece, first in _placed(join):
            with nest.loop(piece.channels) as channel:
                for x, _ in spread(nest, width, lanes, "serial"):
                    _copy(frame, piece, first, (batch, y, x, channel))


def emit_gpu(frame: Frame, join: Join, knobs: Mapping[str, int]) -> None:
    output = frame.definition.outputs[0]
    batches, channels, height, width = output.shape
    with frame.thread_each(output.size, knobs["threads"]) as item:
        if output.channels_last:
            batch, y, x, channel = digits(item, batches, height, width, channels)
        else:
            batch, channel, y, x = digits(item, *output.shape)
        for piece, first in _placed(join):
            end = first + piece.channels
            with frame.nest.when(both(first == 0 or channel >= first, end == channels or channel < end)):
                _copy(frame, piece, first, (batch, y, x, channel - first))
