"""A model's outputs when one layer alone is quantised."""

from collections.abc import Collection, Iterator

import numpy as np

from tunefarm.compiler.graph.operators import only_moves
from tunefarm.compiler.int8.calibration import Calibration
from tunefarm.compiler.int8.running import FloatRun, Tensors, feeds
from tunefarm.compiler.int8.structure import Structure, by_filter
from tunefarm.compiler.int8.writer import along
from tunefarm.core.arrays import Array


class LayerTrials:
    """A sample goes through the float model once. Each trial branches off at its layer, and runs only the rest."""

    def __init__(self, structure: Structure, calibration: Calibration) -> None:
        self._structure = structure
        self._network = structure.network
        self._calibration = calibration
        self._run = FloatRun(structure.network)

    def outputs(self, sample: Tensors, layers: Collection[str]) -> Iterator[tuple[str, Tensors]]:
        values = feeds(self._network, sample)
        for index, node in enumerate(self._network.nodes):
            if node.outputs[0] in layers:
                yield node.outputs[0], self._trial(index, dict(values))
            self._run.step(index, values)
            self._run.drop_unread(index, values)

    def _trial(self, first: int, values: dict[str, Array]) -> Tensors:
        nodes = self._network.nodes
        source = nodes[first].inputs[0]
        rounded = {source: self._rounded(source, values[source])}
        self._layer(first, values, rounded)
        for index in range(first + 1, len(nodes)):
            # A residual shares this layer's codes. Other layers would round the source even if this one were kept.
            shares_codes = nodes[index].outputs[0] not in self._structure.layers and not only_moves(nodes[index])
            self._run.step(index, values, rounded if shares_codes else {})
            self._run.drop_unread(index, values)
        known = self._network.constants | values
        return {name: known[name] for name in self._network.outputs}

    def _rounded(self, name: str, values: Array) -> Array:
        step, zero = (along(each, self._structure.axis(name), values.ndim) for each in self._calibration.grids[name])
        return np.asarray((np.rint(values / step + zero).clip(-128, 127) - zero) * step)

    def _layer(self, index: int, values: dict[str, Array], rounded: Tensors) -> None:
        name = self._network.nodes[index].outputs[0]
        conv = self._structure.layers[name]
        codes, scale, bias = self._calibration.weights[name]
        weights = codes * (scale[:, None] / by_filter(self._calibration.grids[conv.source].step, conv))[..., None, None]
        if conv.matrix:
            weights = weights[:, :, 0, 0].T if conv.filters_last else weights[:, :, 0, 0]
        self._run.step(index, values, {**rounded, conv.weights: weights})
        correction = bias - np.ravel(self._network.constants.get(conv.bias, np.float32(0)))
        values[name] = values[name] + along(correction, -1 if conv.matrix else 1, values[name].ndim)
