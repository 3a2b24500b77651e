"""Folds batch norm into the layer before it, or else into one multiplication and one addition."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from tunefarm.core.arrays import Array
from tunefarm.core.errors import InputError
from tunefarm.models.onnx_files.folding import Folding
from tunefarm.models.onnx_files.operators import node_text


def _attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def fold_batch_norms(graph: Folding, outputs: Sequence[str]) -> None:
    readers = Counter([*outputs, *(name for node in graph.nodes for name in node.input)])
    writers = {name: node for node in graph.nodes for name in node.output}
    nodes = []
    for node in graph.nodes:
        if node.op_type != "BatchNormalization" or not all(name in graph.constants for name in node.input[1:]):
            nodes.append(node)
            continue
        if _attribute(node, "training_mode", 0):
            raise InputError(f"{graph.origin}: {node_text(node)} is in training mode. Export the model in eval mode.")
        scale, bias, mean, variance = (graph.constants[name].astype(np.float64) for name in node.input[1:])
        with np.errstate(all="ignore"):
            gain = scale / np.sqrt(variance + _attribute(node, "epsilon", 1e-5))
            shift = bias - mean * gain
            layer = writers.get(node.input[0])
            if layer and readers[node.input[0]] == 1 and _absorb(graph, layer, gain, shift):
                layer.output[0] = node.output[0]
                writers[node.output[0]] = layer
            else:
                nodes += _affine(graph, node, gain, shift)
    graph.nodes = nodes


def _absorb(graph: Folding, layer: NodeProto, gain: Array, shift: Array) -> bool:
    parameters = [name for name in layer.input[1:] if name]
    if not all(name in graph.constants for name in parameters):
        return False
    if layer.op_type == "Conv":
        axis = 0
    elif layer.op_type == "ConvTranspose" and _attribute(layer, "group", 1) == 1:
        axis = 1
    elif layer.op_type == "Gemm" and _attribute(layer, "beta", 1.0) == 1:
        axis = 0 if _attribute(layer, "transB", 0) else 1
    else:
        return False
    weight, *bias = (graph.constants[name] for name in parameters)
    scaled = weight * gain.reshape([-1 if each == axis else 1 for each in range(weight.ndim)])
    values = {"weight": scaled, "bias": bias[0] * gain + shift if bias else shift}
    layer.input[1:] = [
        graph.add_constant(graph.fresh_name(f"{layer.output[0]}_{label}"), value.astype(weight.dtype))
        for label, value in values.items()
    ]
    return True


def _affine(graph: Folding, node: NodeProto, gain: Array, shift: Array) -> list[NodeProto]:
    source, result = node.input[0], node.output[0]
    kind, shape = graph.tensors[source]

    def constant(label: str, value: Array) -> str:
        column = value.reshape(1, -1, *[1] * (len(shape) - 2)).astype(helper.tensor_dtype_to_np_dtype(kind))
        return graph.add_constant(graph.fresh_name(f"{result}_{label}"), column)

    scaled = graph.fresh_name(f"{result}_scaled")
    graph.tensors[scaled] = (kind, shape)
    return [
        helper.make_node("Mul", [source, constant("gain", gain)], [scaled], scaled),
        helper.make_node("Add", [scaled, constant("shift", shift)], [result], node.name),
    ]
