"""A model as a quantised one. The same arguments give the same bytes on every host."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from tunefarm.compiler.graph.definition import Node
from tunefarm.compiler.graph.operators import moved_inputs
from tunefarm.compiler.int8.calibration import Calibration
from tunefarm.compiler.int8.structure import Structure, by_filter
from tunefarm.compiler.int8.writer import Writer
from tunefarm.core.model import Model

_SUMS = ".sums"


def quantised(model: Model, calibration: Calibration, kept: Collection[str] = ()) -> Model:
    """`kept` names the layers that stay in float32. The graph's structure depends on no weight and no scale."""
    structure = Structure(model)
    calibration.check_fits(structure)
    return _Rewrite(structure, calibration, kept).written().model(model)


def layer_of(sums: str) -> str:
    """The name in `kept` of the layer whose integer product has this result."""
    return sums.removesuffix(_SUMS)


def _codes(name: str) -> str:
    return f"{name}.codes"


class _Rewrite:
    def __init__(self, structure: Structure, calibration: Calibration, kept: Collection[str]) -> None:
        self._structure = structure
        self._network = structure.network
        self._calibration = calibration
        self._kept = kept
        self._forms = structure.forms(kept)
        self._writer = Writer(structure.network)

    def written(self) -> Writer:
        structure = self._structure
        moves = [move for result, move in structure.moves.items() if self._forms.only_codes(result)]
        on_codes = {index for move in moves for index in move.nodes}
        for name in self._network.inputs:
            self._quantise(name)
        for index, node in enumerate(self._network.nodes):
            if index in on_codes:
                self._move(node)
                continue
            if node.outputs[0] in structure.layers and node.outputs[0] not in self._kept:
                self._layer(node.outputs[0])
            elif structure.pools_codes(index) and self._forms.only_codes(node.inputs[0]):
                self._mean(node)
            else:
                self._in_float(node)
            for name in node.outputs:
                self._quantise(name)
        return self._writer

    def _quantise(self, name: str) -> None:
        if name in self._forms.coded:
            step, zero = self._calibration.grids[name]
            self._writer.quantise(name, 1 / step, zero, _codes(name), self._structure.axis(name))

    def _dequantise(self, codes: str, tensor: str, name: str) -> str:
        step, zero = self._calibration.grids[tensor]
        return self._writer.dequantise(codes, step, -zero * step, name)

    def _like(self, node: Node, names: Mapping[str, str], name: str) -> str:
        """The same node, with other inputs and a result of another name."""
        (result,) = node.outputs
        inputs = [names.get(each, each) for each in node.inputs]
        return self._writer.add(node.op, inputs, name, self._network.shape(result), result, **node.attributes)

    def _move(self, node: Node) -> None:
        self._like(node, {name: _codes(name) for name in moved_inputs(node)}, _codes(node.outputs[0]))

    def _mean(self, node: Node) -> None:
        (source,) = node.inputs
        (result,) = node.outputs
        self._dequantise(self._like(node, {source: _codes(source)}, f"{result}.mean"), source, result)

    def _in_float(self, node: Node) -> None:
        values: dict[str, str] = {}
        for position, name in enumerate(node.inputs):
            if self._forms.only_codes(name) and name not in values:
                values[name] = self._dequantise(_codes(name), name, f"{node.outputs[0]}.operand{position}")
        self._writer.keep(replace(node, inputs=tuple(values.get(name, name) for name in node.inputs)))

    def _layer(self, name: str) -> None:
        conv = self._structure.layers[name]
        zero = self._calibration.grids[conv.source].zero
        codes, scale, bias = self._calibration.weights[name]
        # A running sum adds in one order on every host.
        share = np.cumsum(codes.sum((2, 3), np.float64) * by_filter(zero, conv), axis=1)[:, -1]
        sums = self._writer.product(conv, _codes(conv.source), codes, np.rint(zero), name + _SUMS, name)
        self._writer.dequantise(sums, scale, bias - scale * share, name, -1 if conv.matrix else 1)
