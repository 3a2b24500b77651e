"""A task as an ONNX model of its own."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper

from tunefarm.compiler.graph.definition import Argument, Definition, Node
from tunefarm.compiler.graph.integers import DOMAIN, functions_for, in_our_domain
from tunefarm.core.precision import FLOAT32


def to_onnx(definition: Definition) -> onnx.ModelProto:
    """In ONNX's own operators."""
    model = node_for_node(definition)
    return inliner.inline_local_functions(model) if model.functions else model


def node_for_node(definition: Definition) -> onnx.ModelProto:
    """The operators of a quantised graph are calls of functions."""
    constants = [
        numpy_helper.from_array(np.array(constant.values, constant.dtype).reshape(constant.shape), constant.name)
        for constant in definition.constants
    ]
    inputs = [value_info(each.name, each.dtype, each.shape) for each in definition.inputs]
    outputs = [value_info(each.name, each.dtype, each.shape) for each in definition.outputs]
    graph = helper.make_graph([node_proto(node) for node in definition.nodes], "task", inputs, outputs, constants)
    return model_proto(graph, definition.opset)


def model_proto(graph: onnx.GraphProto, opset: int) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", opset)]
    version = helper.find_min_ir_version_for(opsets)
    if functions := functions_for(graph.node, opset):
        opsets.append(helper.make_opsetid(DOMAIN, 1))
    return helper.make_model(graph, opset_imports=opsets, ir_version=version, functions=functions)


def as_stored(definition: Definition) -> Definition:
    """The same task, with the widening of its inputs and the narrowing of its outputs as nodes."""
    before = [_cast(_stored(each), each) for each in definition.inputs if each.format.is_narrow]
    after = [_cast(each, _stored(each)) for each in definition.outputs if each.format.is_narrow]
    return replace(
        definition,
        inputs=tuple(map(_stored, definition.inputs)),
        outputs=tuple(map(_stored, definition.outputs)),
        nodes=(*before, *definition.nodes, *after),
    )


def _stored(argument: Argument) -> Argument:
    if not argument.format.is_narrow:
        return argument
    return replace(argument, name=f"{argument.name}_half", dtype=argument.stored_as, format=FLOAT32)


def _cast(source: Argument, result: Argument) -> Node:
    return Node("Cast", (source.name,), (result.name,), {"to": helper.np_dtype_to_tensor_dtype(np.dtype(result.dtype))})


def value_info(name: str, dtype: str, shape: tuple[int, ...] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def node_proto(node: Node) -> onnx.NodeProto:
    proto = helper.make_node(node.op, node.inputs, node.outputs)
    in_our_domain(proto)
    for name, value in node.attributes.items():
        proto.attribute.append(_attribute(name, value))
    return proto


def _attribute(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, dict):
        return helper.make_attribute(name, numpy_helper.from_array(np.array(value["values"], value["dtype"])))
    return helper.make_attribute(name, value, attr_type=onnx.AttributeProto.INTS if value == [] else None)


def kernel_shape(definition: Definition, argument: Argument) -> tuple[int, ...]:
    """Our own kernels index flat arrays; TVM's keep ONNX's shapes."""
    return (argument.whole.size,) if definition.operator else argument.shape
