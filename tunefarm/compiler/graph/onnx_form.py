"""A task as an ONNX model of its own, and the test values that it is run on."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tunefarm.compiler.graph.definition import Argument, Conv, Definition, Node
from tunefarm.core.operands import Operand

_NEED_POSITIVE = frozenset(
    {"Acosh", "BatchNormalization", "Div", "Log", "Mod", "Pow", "Reciprocal", "ReduceLogSum", "Sqrt"}
)


def to_onnx(definition: Definition) -> onnx.ModelProto:
    constants = [
        numpy_helper.from_array(np.array(constant.values, constant.dtype).reshape(constant.shape), constant.name)
        for constant in definition.constants
    ]
    inputs, outputs = ([_value(argument) for argument in side] for side in (definition.inputs, definition.outputs))
    graph = helper.make_graph([_node(node) for node in definition.nodes], "task", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", definition.opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))


def _value(argument: Argument) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(argument.dtype))
    return helper.make_tensor_value_info(argument.name, element, argument.shape)


def _node(node: Node) -> onnx.NodeProto:
    proto = helper.make_node(node.op, node.inputs, node.outputs)
    for name, value in node.attributes.items():
        proto.attribute.append(_attribute(name, value))
    return proto


def _attribute(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, dict):
        return helper.make_attribute(name, numpy_helper.from_array(np.array(value["values"], value["dtype"])))
    return helper.make_attribute(name, value, attr_type=onnx.AttributeProto.INTS if value == [] else None)


def kernel_shape(definition: Definition, argument: Argument) -> tuple[int, ...]:
    """Our own kernels index flat arrays; TVM's keep ONNX's shapes."""
    return (argument.size,) if definition.operator else argument.shape


def plain_operands(definition: Definition) -> list[Operand]:
    """The kernel's test inputs before any packing, in ranges that keep every result finite and of a size near one."""
    ops, operator = {node.op for node in definition.nodes}, definition.operator
    divisors = {node.inputs[1] for node in definition.nodes if node.op in ("Div", "Mod")}
    operands = []
    for seed, argument in enumerate(definition.inputs, 1):
        shape = kernel_shape(definition, argument)
        if argument.dtype != "float32":
            # Zero is a valid index into anything.
            fill = not (argument.dtype.startswith("int") and any(op.startswith(("Gather", "Scatter")) for op in ops))
            operands.append(Operand(shape, seed, offset=float(fill), dtype=argument.dtype))
        elif isinstance(operator, Conv) and argument.name == operator.weights:
            operands.append(Operand(shape, seed, scale=4 / operator.depth**0.5))
        elif argument.name in divisors or (operator is None and ops & _NEED_POSITIVE):
            operands.append(Operand(shape, seed, offset=1.0, scale=1.0))
        else:
            operands.append(Operand(shape, seed))
    return operands
