"""Weights and tensors that are too large or too small for float16."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from tunefarm.compiler.rounding.emulation import Emulation
from tunefarm.core.arrays import Array
from tunefarm.core.precision import FLOAT16

LEAST_HEADROOM = 4
"""Winograd's transforms make values up to this much larger."""
HEADROOM = 4 * LEAST_HEADROOM
"""For tensors, which other pictures may make larger."""
_SMALLEST_NORMAL = 2.0**-14
"""Below it, float16 has fewer and fewer digits."""


@dataclass(frozen=True)
class Finding:
    name: str
    """The weights or the tensor to keep in float32."""
    layer: str
    """The node, by its name in the model."""
    reason: str


def _peak(values: Array) -> float:
    """NaNs are passed over: one that float32 makes, as of 0 / 0 on a black picture, is no matter of range."""
    return max(float(np.fmax.reduce(values, None, initial=0)), -float(np.fmin.reduce(values, None, initial=0)))


class Ranges:
    """The largest magnitude of everything that kernels hold in float16, over the runs that it observes."""

    def __init__(self, emulation: Emulation, halves: Collection[str]) -> None:
        network = emulation.network
        self._peaks: defaultdict[str, float] = defaultdict(float)
        self._watched: defaultdict[str, list[Finding]] = defaultdict(list)
        for name in (name for name in network.producer if name in halves):
            self._watched[name].append(Finding(name, network.labels[name], "its results"))
        for index, conv in emulation.convolutions.items():
            if conv.weights in halves:
                sums = network.nodes[index].outputs[0]
                self._peaks[conv.weights] = _peak(network.constants[conv.weights])
                for name, what in ((conv.weights, "its weights"), (conv.source, "its inputs"), (sums, "its sums")):
                    self._watched[name].append(Finding(conv.weights, network.labels[sums], what))
        self._weights = frozenset(self._peaks)

    def observe(self, name: str, values: Array) -> None:
        if name in self._watched:
            self._peaks[name] = max(self._peaks[name], _peak(values))

    def too_large(self, headroom: float) -> list[Finding]:
        def most(name: str) -> float:
            return FLOAT16.largest / (LEAST_HEADROOM if name in self._weights else headroom)

        names = (name for name, peak in self._peaks.items() if peak > most(name))
        return [finding for name in names for finding in self._findings(name, "reach")]

    def too_small(self) -> list[Finding]:
        names = (name for name, peak in self._peaks.items() if 0 < peak < _SMALLEST_NORMAL)
        return [finding for name in names for finding in self._findings(name, "vanish, being at most")]

    def _findings(self, name: str, verb: str) -> Iterator[Finding]:
        size = f"{self._peaks[name]:.3g}"
        return (Finding(one.name, one.layer, f"{one.reason} {verb} {size}") for one in self._watched[name])
