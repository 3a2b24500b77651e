"""Depthwise convolution and pools, in which a window slides over each channel by itself."""

import math
from collections.abc import Mapping

from tvm import tirx

from tunefarm.compiler.graph.definition import Conv, Pool
from tunefarm.compiler.loops.elementwise import number
from tunefarm.compiler.loops.kernel_body import KernelBody, digits, inside
from tunefarm.compiler.loops.nest import ZERO, Buffer, Expr, both, larger, load_if, smaller
from tunefarm.compiler.spaces.sizes import WIDEST_UNROLLED_WINDOW
from tunefarm.target.limits import ceil_div

_LOWEST = -3.4028234663852886e38


class _Sliding:
    """A run is `run` adjacent outputs of a row, which share their loads. The last run of a row is moved back to fit."""

    def __init__(self, body: KernelBody, operator: Conv | Pool, run: int, lanes: int) -> None:
        self.body, self.nest, self.operator, self.window = body, body.nest, operator, operator.window
        self.run, self.lanes = run, lanes
        self.runs = ceil_div(self.window.output[1], run)
        self.source = body.image(operator.source)
        self.mode = operator.mode if isinstance(operator, Pool) else "weighted"
        self.neutral = number(_LOWEST) if self.mode == "max" else ZERO
        if isinstance(operator, Conv):
            self.weights = body.pack(operator, ("tap", self.window.taps, 1), ("group", operator.channels, 1))

    def compute(self, batch: Expr, y: Expr, run: Expr, first_channel: Expr) -> None:
        nest, window, width = self.nest, self.window, self.window.output[1]
        x = smaller(run * self.run, width - self.run) if width % self.run else run * self.run
        results = nest.scratch("results", self.run * self.lanes)
        with nest.vector(self.lanes) as lane:
            channel = first_channel + lane
            with nest.unrolled(self.run) as step:
                nest.store(results, step * self.lanes + lane, self.neutral)
            with nest.loop(window.kernel[0]) as ky:
                row = y * window.stride[0] + ky * window.dilation[0] - window.pad[0]
                lowest = window.reach(0, window.output[0]) - 1 - window.pad[0]
                with nest.when(both(*inside(row, -window.pad[0], lowest, window.image[0]))):
                    self._add_row(
                        results, lane, self.source.index(batch, row * window.image[1], channel), ky, x, channel
                    )
            with nest.loop(self.run, self.body.finishing) as step:
                value = self._average(results[step * self.lanes + lane], y, x + step)
                self.body.write(value, batch, y * width + x + step, channel)

    def _add_row(self, results: Buffer, lane: Expr, start: Expr, ky: Expr, x: Expr, channel: Expr) -> None:
        nest, window = self.nest, self.window
        (_, stride), (_, dilation), (_, pad), taps = window.stride, window.dilation, window.pad, window.kernel[1]
        last_x = window.output[1] - self.run

        def load(offset: Expr, least: int, most: int) -> Expr:
            column = x * stride + offset - pad
            exists = both(*inside(column, least - pad, last_x * stride + most - pad, window.image[1]))
            return nest.let(load_if(exists, self.source.buffer, start + column * self.source.pixel_step, self.neutral))

        def add(step: int, kx: Expr, value: Expr) -> None:
            place = step * self.lanes + lane
            if self.mode == "weighted":
                value = value * self.weights[(ky * taps + kx) * self.operator.channels + channel]
            nest.store(
                results, place, tirx.max(results[place], value) if self.mode == "max" else results[place] + value
            )

        if taps > WIDEST_UNROLLED_WINDOW:
            with nest.loop(taps) as kx:
                for step in range(self.run):
                    add(step, kx, load(step * stride + kx * dilation, 0, step * stride + (taps - 1) * dilation))
            return
        uses = [(step * stride + kx * dilation, step, kx) for step in range(self.run) for kx in range(taps)]
        for offset in sorted({use[0] for use in uses}):
            value = load(offset, offset, offset)
            for _, step, kx in (use for use in uses if use[0] == offset):
                add(step, kx, value)

    def _average(self, total: Expr, y: Expr, x: Expr) -> Expr:
        window = self.window
        if self.mode != "mean":
            return total * number(1 / window.taps) if self.mode == "mean_with_padding" else total
        starts = [position * window.stride[axis] - window.pad[axis] for axis, position in enumerate((y, x))]
        counts = [
            smaller(at + window.kernel[axis], window.image[axis]) - larger(at, 0) for axis, at in enumerate(starts)
        ]
        return total / tirx.Cast("float32", math.prod(counts))


def emit_cpu(body: KernelBody, operator: Conv | Pool, knobs: Mapping[str, int]) -> None:
    nest, lanes, height = body.nest, knobs["lanes"], operator.window.output[0]
    sliding, vectors = _Sliding(body, operator, knobs["run"], lanes), ceil_div(operator.channels, lanes)
    extents = (vectors, sliding.runs) if knobs["by_channel"] else (sliding.runs, vectors)
    with (
        nest.loop(operator.batch * height, "parallel" if knobs["parallel"] else "serial") as job,
        nest.loop(extents[0]) as outer,
        nest.loop(extents[1]) as inner,
    ):
        vector, run = (outer, inner) if knobs["by_channel"] else (inner, outer)
        first = smaller(vector * lanes, operator.channels - lanes) if operator.channels % lanes else vector * lanes
        batch, y = digits(job, operator.batch, height)
        sliding.compute(batch, y, run, first)


def emit_gpu(body: KernelBody, operator: Conv | Pool, knobs: Mapping[str, int]) -> None:
    sliding, height = _Sliding(body, operator, knobs["run"], 1), operator.window.output[0]
    with body.thread_each(operator.batch * height * sliding.runs * operator.channels, knobs["threads"]) as item:
        if sliding.source.channel_step == 1:
            batch, y, run, channel = digits(item, operator.batch, height, sliding.runs, operator.channels)
        else:
            batch, channel, y, run = digits(item, operator.batch, operator.channels, height, sliding.runs)
        sliding.compute(batch, y, run, channel)
