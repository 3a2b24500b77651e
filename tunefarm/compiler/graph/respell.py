"""Rewriting operators on images in terms of those that have fast kernels."""

from dataclasses import replace
from itertools import product

import numpy as np

from tunefarm.compiler.graph.definition import Node
from tunefarm.core.arrays import Array
from tunefarm.core.operands import TensorType


class Respeller:
    """Takes the nodes in order, and adds the values that it makes to the tables that it is given."""

    def __init__(self, constants: dict[str, Array], types: dict[str, TensorType]) -> None:
        self._constants, self._types = constants, types
        self._zero_padded: dict[str, tuple[str, list[int]]] = {}

    def respell(self, node: Node) -> list[Node]:
        if node.op == "Swish":
            return self._swish(node)
        kinds = [self._types.get(name) for name in (*node.inputs[:1], *node.outputs)]
        if not all(kind and len(kind.shape) == 4 and kind.dtype == "float32" for kind in kinds):
            return [node]
        match node.op:
            case "Split" if node.attributes.get("axis", 0) % 4 == 1:
                return self._slices(node)
            case "ReduceMean" if self._reduced_axes(node) == {2, 3}:
                return [Node("GlobalAveragePool", node.inputs[:1], node.outputs)]
            case "Pad":
                self._note_padding(node)
            case "Conv" if node.inputs[0] in self._zero_padded:
                return [self._with_padding(node)]
            case "ConvTranspose" if self._is_plain_upsampling(node):
                return self._phases(node)
        return [node]

    def _constant(self, name: str, value: Array) -> str:
        self._constants[name], self._types[name] = value, TensorType(value.shape, str(value.dtype))
        return name

    def _swish(self, node: Node) -> list[Node]:
        """As steps that a convolution's kernel can take in."""
        (x,), (output,), alpha = node.inputs, node.outputs, node.attributes.get("alpha", 1)
        steep, gate, nodes = x, f"{output}.tunefarm.gate", []
        if alpha != 1:
            steep = f"{output}.tunefarm.steep"
            factor = self._constant(f"{output}.tunefarm.alpha", np.array(alpha, self._types[x].dtype))
            nodes.append(Node("Mul", (x, factor), (steep,)))
        self._types[steep] = self._types[gate] = self._types[x]
        return [*nodes, Node("Sigmoid", (steep,), (gate,)), Node("Mul", (x, gate), (output,))]

    def _slices(self, node: Node) -> list[Node]:
        slices, first = [], 0
        for name in node.outputs:
            end = first + self._types[name].shape[1]
            bounds = (self._constant(f"tunefarm.{value}", np.array([value], np.int64)) for value in (first, end, 1))
            slices.append(Node("Slice", (node.inputs[0], *bounds), (name,)))
            first = end
        return slices

    def _reduced_axes(self, node: Node) -> set[int]:
        axes = self._constants.get(node.inputs[1], ()) if len(node.inputs) > 1 else node.attributes.get("axes", ())
        return {int(axis) % 4 for axis in axes}

    def _note_padding(self, node: Node) -> None:
        settings = [self._constants.get(name) for name in node.inputs[1:]]
        pads, fill, *axes = (*settings, np.zeros(1)) if len(settings) == 1 else settings
        if pads is None or fill is None or axes or fill.any() or node.attributes.get("mode", "constant") != "constant":
            return
        if pads.min() >= 0 and not pads[[0, 1, 4, 5]].any():
            self._zero_padded[node.outputs[0]] = node.inputs[0], pads[[2, 3, 6, 7]].tolist()

    def _with_padding(self, node: Node) -> Node:
        if node.attributes.get("auto_pad", "NOTSET").startswith("SAME"):
            return node
        source, pads = self._zero_padded[node.inputs[0]]
        pads = np.add(pads, node.attributes.get("pads", 0)).tolist()
        attributes = {**node.attributes, "pads": pads, "auto_pad": "NOTSET"}
        return replace(node, inputs=(source, *node.inputs[1:]), attributes=attributes)

    def _is_plain_upsampling(self, node: Node) -> bool:
        setting = node.attributes.get
        before = self._types[node.inputs[0]].shape
        after = self._types[node.outputs[0]].shape
        stride, *others = setting("strides", [1, 1])
        return (
            others == [stride]
            and setting("dilations", [1, 1]) == [1, 1]
            and setting("group", 1) == 1
            and setting("output_shape") is None
            and setting("auto_pad", "NOTSET") in ("NOTSET", "VALID")
            and after[2:] == (before[2] * stride, before[3] * stride)
            and all(name in self._constants for name in node.inputs[1:])
        )

    def _phases(self, node: Node) -> list[Node]:
        """A transposed convolution is a plain one for each position within a stride, with the results interleaved."""
        stride, pads = node.attributes.get("strides", [1])[0], node.attributes.get("pads", [0, 0])
        weights, (output,) = self._constants[node.inputs[1]], node.outputs
        channels, filters, *kernel = weights.shape
        before = [max(0, (kernel[axis] - 1 - pads[axis]) // stride) for axis in (0, 1)]
        after = [(stride - 1 + pads[axis]) // stride for axis in (0, 1)]
        shape = (stride, stride, filters, channels, before[0] + after[0] + 1, before[1] + after[1] + 1)
        plain = np.zeros(shape, weights.dtype)
        for ky, kx in product(*map(range, kernel)):
            (down, row), (across, column) = divmod(ky - pads[0], stride), divmod(kx - pads[1], stride)
            plain[row, column, :, :, before[0] - down, before[1] - across] = weights[:, :, ky, kx].T
        inputs = [node.inputs[0], self._constant(f"{output}.tunefarm.weights", plain.reshape(-1, *shape[3:]))]
        for bias in node.inputs[2:]:
            inputs.append(self._constant(f"{output}.tunefarm.bias", np.tile(self._constants[bias], stride**2)))
        if stride == 1:
            return [Node("Conv", tuple(inputs), (output,), {"pads": [*before, *after]})]
        batch, _, height, width = self._types[node.inputs[0]].shape
        phases = f"{output}.tunefarm.phases"
        self._types[phases] = TensorType((batch, filters * stride**2, height, width))
        return [
            Node("Conv", tuple(inputs), (phases,), {"pads": [*before, *after]}),
            Node("DepthToSpace", (phases,), (output,), {"blocksize": stride}),
        ]
