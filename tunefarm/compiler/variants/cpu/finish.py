"""From a quantised task's sums to what it stores, on a CPU, several registers at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, islice

from tvm import tirx

from tunefarm.compiler.loops.kernel_body import Image, KernelBody, Place
from tunefarm.compiler.loops.nest import Expr, Nest, number
from tunefarm.compiler.loops.vectors import (
    converted,
    element_of,
    held,
    in_powers_of_two,
    lanes_of,
    picked,
    ramp,
    reinterpreted,
)
from tunefarm.compiler.variants.cpu.folded_steps import FoldedSteps, Linear
from tunefarm.target.limits import vector_unit


@dataclass(frozen=True)
class Patch:
    """Adjacent pixels and channels whose values make one vector."""

    corner: Place
    pixels: int
    channels: int
    planar: bool = False
    """The vector has all of a channel's values together, and not all of a pixel's."""

    @cached_property
    def cells(self) -> list[tuple[int, int]]:
        """The pixel and the channel of each lane."""
        cells = [(pixel, channel) for pixel in range(self.pixels) for channel in range(self.channels)]
        return sorted(cells, key=lambda cell: cell[::-1]) if self.planar else cells

    @property
    def lanes(self) -> int:
        """Of the vectors that are computed: a power of two. LLVM drops the registers that are never stored.

        It would take any other vector apart into single values to keep it across a loop, as it does the constants.
        """
        return 1 << (len(self.cells) - 1).bit_length()

    def _picked(self, pieces: Sequence[Expr], places: Iterable[int]) -> Expr:
        """Takes a place for each cell. The pieces are equally long, and are repeated until they are a power of two."""
        count = 1 << (len(pieces) - 1).bit_length()
        return picked(list(islice(cycle(pieces), count)), islice(cycle(places), self.lanes))

    def spread(self, constant: Expr) -> Expr:
        """From a number, or a vector with a lane for each channel."""
        count = lanes_of(constant)
        return self._picked([constant], [channel % count for _, channel in self.cells])

    def gather(self, values: Callable[[int, int, int], Expr]) -> Expr:
        """`values` takes a pixel, a first channel and a count."""
        step = self.channels & -self.channels
        pieces = [values(pixel, at, step) for pixel in range(self.pixels) for at in range(0, self.channels, step)]
        return self._picked(pieces, [pixel * self.channels + channel for pixel, channel in self.cells])

    def _runs(self, image: Image) -> tuple[list[Expr], int, list[int]]:
        """The starts and the length of the runs in which the image holds it, and each cell's place in them."""
        offsets = [pixel * image.pixel_step + channel * image.channel_step for pixel, channel in self.cells]
        places = {offset: place for place, offset in enumerate(sorted(set(offsets)))}
        first = image.index(*self.corner)
        starts = [first + offset for offset in places if offset - 1 not in places]
        return starts, len(places) // len(starts), [places[offset] for offset in offsets]

    def load(self, image: Image) -> Expr:
        starts, length, places = self._runs(image)
        step = length & -length
        pieces = [image.buffer[ramp(start + at, step)] for start in starts for at in range(0, length, step)]
        return self._picked(pieces, places)

    def store(self, nest: Nest, image: Image, vector: Expr) -> None:
        starts, length, places = self._runs(image)
        lanes = sorted(range(len(places)), key=places.__getitem__)
        vector = held(nest, vector)
        for run, start in enumerate(starts):
            for at, size, _ in in_powers_of_two(length, length):
                first = run * length + at
                nest.put(image.buffer, ramp(start + at, size), picked([vector], lanes[first : first + size]))


def patch_values(body: KernelBody) -> int:
    """The most results that are finished together. An activation's long chains of instructions then overlap."""
    unit = vector_unit(body.device.cpu)
    return unit.lanes * unit.registers * 3 // 4


def write_sums(body: KernelBody, sums: Callable[[Expr, Expr], Expr], shape: tuple[int, int], corner: Place) -> None:
    """Finishes and stores a tile of so many pixels and channels. `sums` takes a pixel of it and a vector of columns."""
    pixels, channels = shape
    most = patch_values(body)

    def piece(pixel: Expr, column: Expr, row: int, at: int, count: int) -> Expr:
        return sums(pixel + row, ramp(column + at, count))

    for column, width in _pieces(body.nest, channels, most, vector_unit(body.device.cpu).lanes):
        for pixel, height in _pieces(body.nest, pixels, most // width, 1):
            patch = Patch((corner[0], corner[1] + pixel, corner[2] + column), height, width)
            write_patch(body, patch, patch.gather(partial(piece, pixel, column)))


def _pieces(nest: Nest, count: int, most: int, grain: int) -> Iterator[tuple[Expr, int]]:
    """Opens loops over `range(count)`. Gives the first place and the size of a piece.

    That is at most `most`, and a multiple of `grain` or a power of two.
    """
    whole, rest = divmod(count, most)
    if whole:
        with nest.unrolled(whole) as piece:
            yield piece * most, most
    if rest >= grain:
        yield whole * most, rest - rest % grain
    for first, size, _ in in_powers_of_two(rest % grain, grain):
        yield count - rest % grain + first, size


def write_patch(body: KernelBody, patch: Patch, results: Expr) -> None:
    """Takes the operator's results, in any type and with the patch's `lanes`, through the steps.

    The output may hold codes in a form that a product reads: as int16, or as uint8 with 128 added.
    """
    definition, stored = body.definition, str(body.output.buffer.dtype)
    if not (definition.steps or body.bias) and element_of(results) == stored:
        patch.store(body.nest, body.output, results)
        return
    steps = FoldedSteps(body, patch.spread)
    value = Linear.of(converted(results, "float32"))
    if bias := body.bias:
        value = value.added(_operand(bias, patch))
    value = steps.run({**_operands(body, patch), definition.result: value})
    if stored.startswith("float"):
        vector = converted(steps.floats(value), stored)
    elif stored == "uint8":
        vector = reinterpreted(steps.codes(value, "int8"), stored) ^ tirx.const(128, stored)
    else:
        vector = steps.codes(value, stored)
    patch.store(body.nest, body.output, vector)


def _operands(body: KernelBody, patch: Patch) -> dict[str, Linear]:
    """What the steps read beside the operator's result."""
    definition = body.definition
    read = {name for step in definition.steps for name in step.inputs} - {definition.result}
    values = {each.name: Linear(offset=number(each.values[0])) for each in definition.constants if each.name in read}
    return values | {
        each.name: _operand(body.image(each.name), patch) for each in definition.inputs if each.name in read
    }


def _operand(image: Image, patch: Patch) -> Linear:
    if image.pixel_step:
        return Linear.of(converted(patch.load(image), "float32"))
    return Linear(offset=converted(Patch(patch.corner, 1, patch.channels).load(image), "float32"))
