"""The range that each channel's 256 codes span.

A few samples seldom hold a channel's largest value, and sometimes hold a freak one. So a range ends where the samples'
peaks suggest that clipping would begin to cost as much as rounding, and not at the largest value that was seen.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tunefarm.compiler.graph.operators import ELEMENTWISE
from tunefarm.compiler.int8.calibration import Grid
from tunefarm.compiler.int8.statistics import Peaks, Statistics, TensorStatistics
from tunefarm.compiler.int8.structure import Structure, filters_of
from tunefarm.core.arrays import Array

_STEPS = 255
_LOWEST_CODE = -128
_TINY = 1e-12
_SPREAD_OF_PEAKS = 1.28
"""The standard deviation of the largest of many values, over the scale of their exponential tail (Gumbel's law)."""
_COST_OF_CLIPPING = 4 * 12 * _STEPS**2
"""Against rounding, whose variance is a twelfth of a step's square. Large values come in patches, and so count more."""
_LEAST_REACH = 3
"""In scales of the tail, beyond the mean peak."""
_WIDEST = 2
"""A channel that fires in few samples gets up to so many times the width that its readers can afford."""
_AFFORDED_BY_DEPTHWISE = 0.25
"""A depthwise filter's error is not diluted among other channels."""


class _Range(NamedTuple):
    """For each channel. It takes in zero, which is what a convolution pads with."""

    low: Array
    high: Array

    @property
    def width(self) -> Array:
        return np.asarray(self.high - self.low)

    def grid(self) -> Grid:
        step = np.maximum(self.width, _TINY) / _STEPS
        return Grid(step.astype(np.float32), (_LOWEST_CODE - self.low / step).astype(np.float32))


def choose_grids(structure: Structure, statistics: Statistics) -> dict[str, Grid]:
    """A tensor that is moved from others keeps their grids, channel by channel, so that a concat needs no rescaling."""
    network = structure.network
    forms = structure.forms()
    pictures = statistics.picture_ranges()
    ranges = {name: _range(seen) for name, seen in statistics.tensors.items()}
    affordable = _affordable_widths(structure, {name: each.width for name, each in ranges.items()})
    grids: dict[str, Grid] = {}
    for name in (name for name in (*network.inputs, *network.producer) if name in forms.coded):
        if name in structure.moves and forms.only_codes(name):
            move = structure.moves[name]
            parts = zip(*(grids[source] for source in move.sources), strict=True)
            grids[name] = Grid(*(np.concatenate(part)[move.channels] for part in parts))
        elif name in pictures:
            # Each byte is then one code.
            grids[name] = _with_zero(*pictures[name]).grid()
        else:
            step, zero = _widened(ranges[name], affordable[name], statistics.tensors[name]).grid()
            # Padding, and all that a ReLU cuts off, are then exact.
            grids[name] = Grid(step, np.rint(zero))
    return grids


def _with_zero(low: Array, high: Array) -> _Range:
    return _Range(np.minimum(low, 0), np.maximum(high, 0))


def _range(seen: TensorStatistics) -> _Range:
    width = _with_zero(-seen.below.largest, seen.above.largest).width
    return _with_zero(-_bound(seen.below, width, seen.pixels), _bound(seen.above, width, seen.pixels))


def _bound(peaks: Peaks, width: Array, pixels: int) -> Array:
    """Where the sum of both squared errors is least, if the values have an exponential tail."""
    tail = peaks.spread / _SPREAD_OF_PEAKS
    odds = _COST_OF_CLIPPING * tail / (pixels * np.maximum(width, _TINY))
    return np.asarray(peaks.mean + tail * np.log(np.maximum(odds, np.exp(_LEAST_REACH))))


def _widened(found: _Range, affordable: Array, seen: TensorStatistics) -> _Range:
    """A channel whose peak varies much between samples, or that never fired, may fire far harder on other pictures."""
    usual_peak = seen.above.mean + np.maximum(seen.below.mean, 0)
    fickleness = np.where(usual_peak > 0, seen.above.spread / np.maximum(usual_peak, _TINY), 1)
    if not found.width.any():
        # The tensor was zero in all samples, which leaves no size to go by.
        return _Range(found.low - 1, found.high + 1)
    width = np.minimum(_WIDEST * np.minimum(fickleness, 1) * affordable, found.width.max())
    return _Range(found.low, np.maximum(found.high, found.low + width))


def _affordable_widths(structure: Structure, widths: Mapping[str, Array]) -> dict[str, Array]:
    """For each channel, the width at which its rounding would disturb no reader more than a typical channel's does."""
    network = structure.network
    affordable = {name: np.full(len(width), width.max()) for name, width in widths.items()}

    def limit(name: str, width: Array | float) -> None:
        affordable[name] = np.minimum(affordable[name], width)

    for conv in structure.layers.values():
        squares = np.square(filters_of(conv, network)).sum((2, 3), np.float64)
        gains = np.sqrt(squares.reshape(conv.groups, -1, squares.shape[1]).sum(1)).ravel()
        share = _AFFORDED_BY_DEPTHWISE if conv.groups == conv.channels > 1 else 1
        limit(conv.source, share * _typical(gains * widths[conv.source]) / np.maximum(gains, _TINY))
    for name, width in widths.items():
        if any(network.nodes[reader].op in ELEMENTWISE for reader in network.consumers[name]):
            limit(name, _typical(width))
    for name, move in reversed(structure.moves.items()):
        if all(each in affordable for each in (name, *move.sources)):
            ends = np.cumsum([structure.channels(source) for source in move.sources])
            joined = np.full(ends[-1], np.inf)
            np.minimum.at(joined, move.channels, affordable[name])
            for source, part in zip(move.sources, np.split(joined, ends[:-1]), strict=True):
                limit(source, part)
    return affordable


def _typical(sizes: Array) -> float:
    return float(np.sqrt(np.square(sizes).mean()))
