"""What both readers do with ONNX graphs: cut them, and write them in the form that the compiler takes."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import NodeProto, helper, numpy_helper

from tunefarm.core.arrays import Array
from tunefarm.core.errors import InputError

OPSET = 17

TensorInfo = tuple[int, tuple[int, ...]]
"""ONNX's number for the element type, and the shape."""


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def set_attributes(node: NodeProto, **values: Any) -> None:
    """None removes one."""
    kept = [each for each in node.attribute if each.name not in values]
    node.ClearField("attribute")
    node.attribute.extend(kept + [helper.make_attribute(*each) for each in values.items() if each[1] is not None])


def reads(node: NodeProto) -> Iterator[str]:
    """The tensors that a node uses, with those that its subgraphs take from outside."""
    yield from filter(None, node.input)
    for each in node.attribute:
        if each.HasField("g"):
            body = each.g
            own = {value.name for value in body.input} | {value.name for value in body.initializer}
            own.update(name for inner in body.node for name in inner.output)
            used = [name for inner in body.node for name in reads(inner)] + [value.name for value in body.output]
            yield from (name for name in used if name not in own)


def needed_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(reads(node))
            kept.append(node)
    return kept[::-1]


def check_output_names(names: Iterable[str], known: Collection[str], outputs: Iterable[str], model: str) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known)
            hint = f" Similar names: {', '.join(close)}." if close else ""
            raise InputError(f"{model} computes no tensor {name!r}. Its outputs are: {', '.join(outputs)}.{hint}")


def rename(nodes: Iterable[NodeProto], names: Mapping[str, str]) -> None:
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]


def serialize(
    name: str,
    nodes: Sequence[NodeProto],
    tensors: Mapping[str, TensorInfo],
    constants: Iterable[tuple[str, Array]],
    inputs: Sequence[str],
    outputs: Sequence[str],
    opset: int = OPSET,
) -> bytes:
    def described(names: Iterable[str]) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(each, *tensors[each]) for each in names]

    between = described(each for node in nodes for each in node.output if each and each not in outputs)
    graph = helper.make_graph(nodes, name, described(inputs), described(outputs), value_info=between)
    model = versioned_model(graph, opset)
    for each, value in constants:
        model.graph.initializer.add().CopyFrom(numpy_helper.from_array(value, each))
    data: bytes = model.SerializeToString()
    return data


def versioned_model(graph: onnx.GraphProto, opset: int) -> onnx.ModelProto:
    """With the oldest IR version that fits, since ONNX Runtime lags behind the onnx package's default."""
    opsets = [helper.make_opsetid("", opset)]
    ir_version = helper.find_min_ir_version_for(opsets)
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, producer_name="tunefarm")
