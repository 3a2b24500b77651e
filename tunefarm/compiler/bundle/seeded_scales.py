"""Scales for a quantised model with seeded weights, such that a fault in any layer shows in its outputs."""

import numpy as np

from tunefarm.compiler.graph.definition import Node
from tunefarm.compiler.graph.integers import DEQUANTISE, QUANTISE
from tunefarm.compiler.graph.network import Network
from tunefarm.core.arrays import Array, unit_values

_SPREAD, _MEAN = 0.75, 1.5
"""Of a layer's values, for a size of 1. Most then pass an activation as they are. A deep model of random weights
whose activations cut off half of them either forgets its first layers, or magnifies every flipped code."""
_FEWEST_TO_CENTRE = 4
"""Values in a channel."""
_VARIETY = 0.2
"""How much the channels of a scale, or of an offset, differ."""


class SeededScales:
    """Sets the constants of each Quantise and Dequantise from the values that come to it, as an emulation runs."""

    def __init__(self, network: Network, weights: dict[str, Array], size: float) -> None:
        self._network = network
        self._weights = weights
        self._size = size
        self._wanted = {node.inputs[0] for node in network.nodes if node.op in (QUANTISE, DEQUANTISE)}
        self._seen: dict[str, Array] = {}
        self._set: set[str] = set()

    def note(self, name: str, values: Array) -> None:
        if name in self._wanted:
            self._seen[name] = values

    def levelled(self, node: Node, result: Array) -> Array:
        """The node's result with its new constants."""
        if node.op not in (QUANTISE, DEQUANTISE) or not self._weights.keys() - self._set >= {*node.inputs[1:]}:
            return result
        source = self._seen[node.inputs[0]]
        if len(self._network.consumers[node.inputs[0]]) == 1:
            del self._seen[node.inputs[0]]
        if not np.isfinite(source).all():
            return result
        return (
            self._quantised(source, *node.inputs[1:]) if node.op == QUANTISE else self._values(source, *node.inputs[1:])
        )

    def _quantised(self, values: Array, factors: str, zeros: str) -> Array:
        low, high = float(values.min()), float(values.max())
        factor = self._put(factors, 255 / (high - low or 1) * (1 - self._variety(factors)))
        zero = self._put(zeros, np.rint(-0.5 - factor * (high + low) / 2))
        return np.asarray(np.rint(np.clip(values * factor + zero, -128, 127)))

    def _values(self, codes: Array, scales: str, offsets: str) -> Array:
        """Each channel is centred. Otherwise their means grow from layer to layer, until they drown the picture."""
        shape = self._weights[offsets].shape
        shape = (1,) * (codes.ndim - len(shape)) + shape
        axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
        has_enough = codes.size >= _FEWEST_TO_CENTRE * self._weights[offsets].size
        centre = codes.mean(axes if has_enough else None, keepdims=True)
        gain = self._size * _SPREAD / (float((codes - centre).std()) or 1)
        scale = self._put(scales, gain * (1 - self._variety(scales)))
        mean = self._size * (_MEAN + self._variety(offsets))
        offset = self._put(offsets, (mean - scale * centre).reshape(mean.shape))
        return np.asarray(codes * scale + offset)

    def _variety(self, name: str) -> Array:
        old = self._weights[name]
        return _VARIETY * unit_values(len(self._set), old.size).reshape(old.shape)

    def _put(self, name: str, values: Array) -> Array:
        stored = np.asarray(values, np.float32)
        self._weights[name] = stored
        self._network.constants[name] = stored
        self._set.add(name)
        return stored
