"""Nodes that make a choice, such as a rank or a quantised step, which the last bit of a sum can change."""

import numpy as np

from tunefarm.compiler.graph.definition import Node
from tunefarm.compiler.graph.integers import INTEGER_PRODUCTS
from tunefarm.compiler.graph.network import PRODUCTS, Network
from tunefarm.compiler.graph.operators import rounds_to_whole
from tunefarm.core.arrays import Array

# fmt: off
_SUMS = PRODUCTS | INTEGER_PRODUCTS | {
    "AveragePool", "CumSum", "DeformConv", "Einsum", "GlobalAveragePool", "GridSample", "GroupNormalization",
    "InstanceNormalization", "LayerNormalization", "LogSoftmax", "ReduceMean", "ReduceSum",
}
_FUNCTIONS = frozenset({
    "Div", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "Log", "LpNormalization", "Mish", "Pow", "Sigmoid",
    "Softmax", "Softplus", "Tanh",
})
_CHOICES = frozenset({
    "ArgMax", "ArgMin", "Ceil", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual", "Round", "Sign",
    "ThresholdedRelu", "TopK",
})
# fmt: on
_ERROR_OF_A_SUM, _ERROR_OF_A_FUNCTION = 2e-5, 5e-7
"""Several times what float32 kernels differ by: as a share of a sum's typical size, and of a function's own value."""
_SHARE_TRUNCATED = 0.2
"""Of a resized picture's whole numbers, at most about so many come out one lower in another order of arithmetic."""


def _blends(node: Node) -> bool:
    return node.op == "Resize" and rounds_to_whole(node)


def chosen_outputs(network: Network) -> set[str]:
    """The outputs that depend on a choice among values which two right kernels need not agree on exactly."""
    inexact = network.downstream(lambda node: node.op in _SUMS or node.op in _FUNCTIONS or _blends(node))

    def chooses(node: Node) -> bool:
        kinds = [network.types[name].dtype for name in node.outputs if name in network.types]
        whole = not all(kind.startswith("float") for kind in kinds)
        if whole and _blends(node):
            return True
        rounds = whole and (node.op in ("Cast", "MaxPool") or rounds_to_whole(node))
        return (rounds or node.op in _CHOICES) and not inexact.isdisjoint(node.inputs)

    return network.downstream(chooses).intersection(network.outputs)


def ranked_outputs(network: Network) -> set[str]:
    """Those in which near ties may swap whole rows."""
    return network.downstream(lambda node: node.op == "TopK") & chosen_outputs(network)


class LastBits:
    """Stands for the differences between two right float32 kernels."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def __call__(self, node: Node, values: Array) -> Array:
        if values.dtype.kind != "f" and _blends(node):
            lower = (self._random.random(values.shape) < _SHARE_TRUNCATED) & (values > 0)
            return np.asarray(values - lower, values.dtype)
        if values.dtype.kind != "f":
            return values
        if node.op in _SUMS:
            finite = values[np.isfinite(values)]
            size = _ERROR_OF_A_SUM * np.abs(finite).sum(dtype=np.float64) / max(finite.size, 1)
            return np.asarray(values + self._noise(values) * np.float32(size), values.dtype)
        if node.op in _FUNCTIONS or _blends(node):
            return np.asarray(values * (1 + self._noise(values) * _ERROR_OF_A_FUNCTION), values.dtype)
        return values

    def _noise(self, values: Array) -> Array:
        return self._random.standard_normal(values.shape, np.float32)
