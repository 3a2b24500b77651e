"""What every kernel of ours starts from: its arguments, and the fused steps that end it."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from tunefarm.compiler.graph.activation import Steps, around_activation
from tunefarm.compiler.graph.definition import Argument, Definition, in_part, works_on_images
from tunefarm.compiler.graph.forms.images import Conv
from tunefarm.compiler.loops.elementwise import Elementwise, is_costly
from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.nest import ZERO, Buffer, Expr, Nest, declare, load, number, smaller, spread
from tunefarm.core.device import Device
from tunefarm.core.operands import PackedAxis, Packing
from tunefarm.target.limits import ceil_div, vector_unit

Place = tuple[Expr, Expr, Expr]
"""A batch, a pixel and a channel."""


@dataclass(frozen=True)
class Image:
    """A flat buffer seen as (batch, pixel, channel). A broadcast axis has the step zero."""

    buffer: Buffer
    batch_step: int
    pixel_step: int
    channel_step: int
    first: Expr = 0

    def index(self, batch: Expr, pixel: Expr, channel: Expr) -> Expr:
        return batch * self.batch_step + pixel * self.pixel_step + channel * self.channel_step + self.first

    def at(self, batch: Expr, pixel: Expr, channel: Expr) -> Expr:
        return load(self.buffer, self.index(batch, pixel, channel))


class KernelBody:
    def __init__(self, definition: Definition, device: Device, nest: Nest | None = None) -> None:
        self.definition, self.device, self.nest = definition, device, nest or Nest()
        arguments = (*definition.inputs, *definition.outputs)
        self.buffers = {each.name: declare(each.name, [each.whole.size], each.stored_as) for each in arguments}
        self.packings: dict[str, Packing] = {}
        self.output = self.image(definition.outputs[0].name)
        self.finishing = "serial" if device.gpu is None and is_costly(definition.steps) else "unroll"
        """How a loop around `write` should run."""
        self.elementwise = Elementwise(self.nest, device.gpu is not None, definition.outputs[0].format)

    def kernel(self) -> Kernel:
        return Kernel(self.nest.function(list(self.buffers.values())), self.packings, self.nest.apply)

    def image(self, name: str) -> Image:
        return self._view(self.definition.argument(name))

    def _view(self, argument: Argument, shape: tuple[int, ...] | None = None) -> Image:
        operator, shape = self.definition.operator, shape or argument.whole.shape or (1,)
        if not works_on_images(operator):
            batch, channels, pixels, channels_last = 1, shape[-1], math.prod(shape[:-1]), True
        else:
            batch, channels, height, width = (1,) * (4 - len(shape)) + shape
            pixels, channels_last = height * width, argument.channels_last
        pixel_step, channel_step = (channels, 1) if channels_last else (1, pixels)
        steps = (batch > 1) * channels * pixels, (pixels > 1) * pixel_step, (channels > 1) * channel_step
        return Image(self.buffers[argument.name], *steps, argument.before)

    def padding(self, conv: Conv, channel: Expr) -> Expr:
        """A channel's value outside the image."""
        return load(self.buffers[conv.padding], channel) if conv.padding else ZERO

    def pack(self, conv: Conv, *axes: tuple[str, int, int], mix: tuple[tuple[float, ...], ...] = ()) -> Buffer:
        """The weights, laid out along `axes`: each is `group`, `filter`, `channel` or `tap`, a size and a step."""
        sizes = {"group": conv.groups, "filter": conv.filters // conv.groups, "channel": conv.channels // conv.groups}
        order = ["group", *(("channel", "filter") if conv.filters_last else ("filter", "channel"))]
        shape = (*(sizes[name] for name in order), conv.window.taps)
        packed = tuple(PackedAxis(size, [*order, "tap"].index(name), step) for name, size, step in axes)
        self.packings[conv.weights] = Packing(shape, packed, mix)
        size = self.packings[conv.weights].size
        self.buffers[conv.weights] = declare(conv.weights, [size], self.definition.weight_format.dtype)
        return self.buffers[conv.weights]

    def pack_panels(self, conv: Conv, width: int) -> Buffer:
        """As [group][panel][tap][channel][width], so that a tile reads its weights in one run."""
        return self.pack(
            conv,
            ("group", conv.groups, 1),
            ("filter", ceil_div(conv.filters // conv.groups, width), width),
            ("tap", conv.window.taps, 1),
            ("channel", conv.channels // conv.groups, 1),
            ("filter", width, 1),
        )

    def finish(self, value: Expr, batch: Expr, pixel: Expr, channel: Expr) -> Expr:
        """Adds the bias to one result of the operator, and applies the elementwise steps."""
        place = batch, pixel, channel
        return self._stepped(Steps(self.definition.result, self.definition.steps), self._biased(value, place), place)

    @property
    def bias(self) -> Image | None:
        operator = self.definition.operator
        if not (isinstance(operator, Conv) and operator.bias):
            return None
        shape = None if operator.matrix else (operator.filters, 1, 1)
        return self._view(self.definition.argument(operator.bias), shape)

    def _biased(self, value: Expr, place: Place) -> Expr:
        return value + bias.at(*place) if (bias := self.bias) else value

    def _stepped(self, steps: Steps, value: Expr, place: Place) -> Expr:
        if not steps.nodes:
            return value
        read = {name for step in steps.nodes for name in step.inputs}
        values = {each.name: number(each.values[0]) for each in self.definition.constants if each.name in read}
        for argument in self.definition.inputs:
            if argument.name in read and argument.name != steps.source:
                values[argument.name] = self.nest.let(self._view(argument).at(*place))
        values[steps.source] = self.nest.let(value)
        return self.elementwise.run(steps.nodes, values)

    def write(self, value: Expr, batch: Expr, pixel: Expr, channel: Expr) -> None:
        value = self.finish(value, batch, pixel, channel)
        self.nest.store(self.output.buffer, self.output.index(batch, pixel, channel), value)

    def finish_vectors(self, knobs: Mapping[str, int]) -> int:
        """Above 1, results go through `write_tile`. A part of a chain that has no activation ignores the knob."""
        return knobs.get("finish_vectors", 1) if around_activation(self.definition) else 1

    def write_tile(
        self, sums: Callable[[Expr, Expr], Expr], shape: tuple[int, int], corner: Place, vectors: int
    ) -> None:
        """Writes so many pixels and channels on a CPU, and takes the activation through `vectors` registers at once.

        An exponential is one long chain of instructions, and a processor may overlap several.
        """
        parts = around_activation(self.definition)
        assert parts is not None
        before, activation, after = parts
        nest, lanes = self.nest, vector_unit(self.device.cpu).lanes
        pixels, channels = shape
        values = nest.scratch("values", pixels * channels)

        def cells() -> Iterator[tuple[Expr, Expr, Place]]:
            with nest.unrolled(pixels) as pixel:
                for channel, _ in spread(nest, channels, lanes, "unroll"):
                    yield pixel, channel, (corner[0], corner[1] + pixel, corner[2] + channel)

        for pixel, channel, place in cells():
            value = self._stepped(before, self._biased(sums(pixel, channel), place), place)
            nest.store(values, pixel * channels + channel, value)
        for at, _ in spread(nest, pixels * channels, vectors * lanes, "serial"):
            nest.store(values, at, self._stepped(activation, values[at], corner))
        for pixel, channel, place in cells():
            value = self._stepped(after, values[pixel * channels + channel], place)
            nest.store(self.output.buffer, self.output.index(*place), value)

    @contextmanager
    def thread_each(self, count: int, threads: int) -> Iterator[Expr]:
        """A GPU kernel with a thread for each of `count` items."""
        nest = self.nest
        with nest.loop(ceil_div(count, threads), "blockIdx.x") as block, nest.loop(threads, "threadIdx.x") as thread:
            item = block * threads + thread
            with nest.when(count % threads == 0 or item < count):
                yield item


class PartedBody:
    """Of a task of several parts, each of which has a body of its own in the one nest."""

    def __init__(self, definition: Definition, device: Device) -> None:
        self.definition, self.nest = definition, Nest()
        self.parts = [KernelBody(part, device, self.nest) for part in definition.parts]

    def kernel(self) -> Kernel:
        parts = list(enumerate(self.parts))
        buffers = {in_part(at, name): buffer for at, part in parts for name, buffer in part.buffers.items()}
        packings = {in_part(at, name): packing for at, part in parts for name, packing in part.packings.items()}
        parameters = [buffers[each.name] for each in (*self.definition.inputs, *self.definition.outputs)]
        return Kernel(self.nest.function(parameters), packings, self.nest.apply)


def unravel(index: Expr, *sizes: int) -> list[Expr]:
    """The position of a flat index in an array of these sizes."""
    found = []
    for axis, size in enumerate(sizes):
        quotient = index // math.prod(sizes[axis + 1 :])
        found.append(0 if size == 1 else quotient % size if math.prod(sizes[:axis]) > 1 else quotient)
    return found


def moved_back(tile: Expr, size: int, total: int) -> Expr:
    """Where a tile starts. One that would pass the end overlaps its neighbour instead, and needs no bounds check."""
    return smaller(tile * size, total - size) if total % size else tile * size


def inside(position: Expr, lowest: int, highest: int, size: int) -> list[Expr]:
    """The conditions for a position, known to be from `lowest` to `highest`, to lie in `range(size)`."""
    return [lowest >= 0 or position >= 0, highest < size or position < size]
