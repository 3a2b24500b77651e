"""What is gathered from the samples. Its size does not depend on their number."""

from collections.abc import Iterator

import numpy as np

from tunefarm.compiler.graph.network import PRODUCTS
from tunefarm.compiler.int8.running import FloatRun, Tensors
from tunefarm.compiler.int8.structure import Structure, by_channel
from tunefarm.compiler.int8.writer import along
from tunefarm.core.arrays import Array
from tunefarm.core.errors import InputError

_MOST_PAIRED_CHANNELS = 2048
_PIXELS_A_SAMPLE = 512


class Peaks:
    """Each sample's largest value in each channel: the largest of them, their mean and their spread."""

    def __init__(self, channels: int) -> None:
        self.largest = np.full(channels, -np.inf)
        self.mean = np.zeros(channels)
        self._squares = np.zeros(channels)
        self._count = 0

    def add(self, peaks: Array) -> None:
        self._count += 1
        self.largest = np.maximum(self.largest, peaks)
        change = peaks - self.mean
        self.mean += change / self._count
        self._squares += change * (peaks - self.mean)

    @property
    def spread(self) -> Array:
        return np.sqrt(self._squares / max(self._count - 1, 1))


class Variation:
    """How a tensor's values vary, over some pixels of each sample: alone, between channels, and between neighbours."""

    def __init__(self, channels: int, paired: bool) -> None:
        self.count = 0
        self._random = np.random.default_rng(0)
        self._centre = np.zeros((channels, 1), np.float32)
        self._sums = np.zeros(channels)
        self._squares = np.zeros(channels)
        self._changes = np.zeros(channels)
        self._products = np.zeros((channels, channels), np.float32) if paired else None

    def add(self, rows: Array) -> None:
        pixels = np.arange(rows.shape[1])
        if len(pixels) > _PIXELS_A_SAMPLE:
            pixels = np.sort(self._random.integers(len(pixels), size=_PIXELS_A_SAMPLE))
        chosen = rows.take(pixels, axis=1)
        if not self.count:
            # Sums about a value near the mean do not cancel.
            self._centre = chosen.mean(1, keepdims=True)
        centred = chosen - self._centre
        self.count += len(pixels)
        self._sums += centred.sum(1)
        self._squares += np.square(centred).sum(1)
        self._changes += np.square(chosen - rows.take(pixels - 1, axis=1)).sum(1)
        if self._products is not None:
            self._products += centred @ centred.T

    @property
    def variance(self) -> Array:
        return np.maximum(self._squares / self.count - np.square(self._sums / self.count), 0)

    @property
    def with_neighbour(self) -> Array:
        """Each channel's covariance with itself, one pixel on."""
        return self.variance - self._changes / (2 * self.count)

    @property
    def covariance(self) -> Array | None:
        mean = self._sums / self.count
        return None if self._products is None else self._products / self.count - np.outer(mean, mean)


class TensorStatistics:
    def __init__(self, channels: int, paired: bool) -> None:
        self.above = Peaks(channels)
        self.below = Peaks(channels)
        """Of the negated values."""
        self.mean = np.zeros(channels)
        self.variation = Variation(channels, paired and channels <= _MOST_PAIRED_CHANNELS)
        self.pixels = 0
        """Of one sample."""
        self._count = 0

    def add(self, rows: Array) -> None:
        self._count += 1
        self.pixels = rows.shape[1]
        self.above.add(rows.max(1))
        self.below.add(-rows.min(1))
        self.mean += (rows.mean(1) - self.mean) / self._count
        self.variation.add(rows)


class Statistics:
    """Of each tensor that may hold codes."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        self._run = FloatRun(structure.network)
        mixed = {conv.source for conv in structure.layers.values() if conv.groups == 1}
        coded = structure.forms().coded
        self.tensors = {name: TensorStatistics(structure.channels(name), name in mixed) for name in coded}

    def add(self, sample: Tensors) -> None:
        for name, values in self._run.tensors(sample):
            if name not in self.tensors:
                continue
            with np.errstate(invalid="ignore", over="ignore"):
                self.tensors[name].add(by_channel(values, self._structure.axis(name)))
            if not np.isfinite(self.tensors[name].mean).all():
                raise InputError(
                    f"On a sample, the model's tensor {name} is infinite or NaN even in float32, so it has no scale "
                    "in int8. Check the weights and the preprocessing."
                )

    def picture_ranges(self) -> dict[str, tuple[Array, Array]]:
        """For the tensors that only restate the picture's bytes, each channel's lowest and highest possible value."""
        structure = self._structure
        wanted = set(self.tensors) - structure.network.downstream(lambda node: node.op in PRODUCTS)
        if not structure.picture or not wanted:
            return {}
        ranges = {name: (-self.tensors[name].below.largest, self.tensors[name].above.largest) for name in wanted}
        for sample in self._black_and_white():
            for name, values in self._run.tensors(sample):
                if name in wanted:
                    rows = np.nan_to_num(by_channel(values, structure.axis(name)), posinf=0, neginf=0)
                    low, high = ranges[name]
                    ranges[name] = np.minimum(low, rows.min(1)), np.maximum(high, rows.max(1))
        return ranges

    def _black_and_white(self) -> Iterator[Tensors]:
        picture = self._structure.picture
        assert picture
        shape = self._structure.network.shape(picture.input)
        axis = 1 if picture.layout == "nchw" else 3
        for byte in (0, 255):
            values = np.array(picture.values_of(byte))
            yield {picture.input: np.broadcast_to(along(values[: shape[axis]], axis, len(shape)), shape)}
