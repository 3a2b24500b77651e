"""What is gathered from the samples. Its size does not depend on their number."""

import numpy as np

from tunefarm.compiler.int8.running import FloatRun, Tensors
from tunefarm.compiler.int8.structure import Structure, by_channel
from tunefarm.core.arrays import Array
from tunefarm.core.errors import InputError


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


class TensorStatistics:
    def __init__(self, channels: int) -> None:
        self.above = Peaks(channels)
        self.below = Peaks(channels)
        """Of the negated values."""
        self.mean = np.zeros(channels)
        self._count = 0

    def add(self, rows: Array) -> None:
        self._count += 1
        self.above.add(rows.max(1))
        self.below.add(-rows.min(1))
        self.mean += (rows.mean(1) - self.mean) / self._count


class Statistics:
    """Of each tensor that may hold codes."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        self._run = FloatRun(structure.network)
        self.tensors = {name: TensorStatistics(structure.channels(name)) for name in structure.forms().coded}

    def add(self, sample: Tensors) -> None:
        self._run.observe(sample, self._look)

    def _look(self, name: str, values: Array) -> None:
        if name not in self.tensors:
            return
        with np.errstate(invalid="ignore", over="ignore"):
            self.tensors[name].add(by_channel(values, self._structure.axis(name)))
        if not np.isfinite(self.tensors[name].mean).all():
            raise InputError(
                f"On a sample, the model's tensor {name} is infinite or NaN even in float32, so it has no int8 scale. "
                "Check the weights and the preprocessing."
            )
