"""Concatenation along the channels, with slices and nearest upsampling folded in, and elementwise tasks."""

from collections.abc import Iterator, Mapping

from tunefarm.compiler.graph.definition import Join, Piece
from tunefarm.compiler.loops.cpu_tile import spread
from tunefarm.compiler.loops.kernel_body import KernelBody, digits
from tunefarm.compiler.loops.nest import Expr, both
from tunefarm.target.limits import vector_unit


def _placed(join: Join) -> Iterator[tuple[Piece, int]]:
    first = 0
    for piece in join.pieces:
        yield piece, first
        first += piece.channels


def _copy(body: KernelBody, piece: Piece, first: int, position: tuple[Expr, Expr, Expr, Expr]) -> None:
    """`position` is the batch, row and column in the output, and the channel within the piece."""
    (batch, y, x, channel), width = position, body.definition.outputs[0].shape[3]
    pixel = y // piece.scale[0] * (width // piece.scale[1]) + x // piece.scale[1]
    value = body.image(piece.source).at(batch, pixel, piece.first + channel)
    body.write(value, batch, y * width + x, first + channel)


def emit_cpu(body: KernelBody, join: Join, knobs: Mapping[str, int]) -> None:
    nest, (batches, _, height, width) = body.nest, body.definition.outputs[0].shape
    lanes = vector_unit(body.device.cpu).lanes
    with nest.loop(batches * height, "parallel" if knobs["parallel"] else "serial") as job:
        batch, y = digits(job, batches, height)
        if body.output.channel_step == 1:
            with nest.loop(width) as x:
                for piece, first in _placed(join):
                    for channel, _ in spread(nest, piece.channels, lanes, "serial"):
                        _copy(body, piece, first, (batch, y, x, channel))
            return
        for piece, first in _placed(join):
            with nest.loop(piece.channels) as channel:
                for x, _ in spread(nest, width, lanes, "serial"):
                    _copy(body, piece, first, (batch, y, x, channel))


def emit_gpu(body: KernelBody, join: Join, knobs: Mapping[str, int]) -> None:
    output = body.definition.outputs[0]
    batches, channels, height, width = output.shape
    with body.thread_each(output.size, knobs["threads"]) as item:
        if output.channels_last:
            batch, y, x, channel = digits(item, batches, height, width, channels)
        else:
            batch, channel, y, x = digits(item, *output.shape)
        for piece, first in _placed(join):
            end = first + piece.channels
            with body.nest.when(both(first == 0 or channel >= first, end == channels or channel < end)):
                _copy(body, piece, first, (batch, y, x, channel - first))
