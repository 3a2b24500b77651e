"""A model as other engines are given it."""

from graphlib import TopologicalSorter
from pathlib import Path

import onnx

from tunefarm.core.model import Model, ModelSpec
from tunefarm.models.graph import OPSET, versioned_model
from tunefarm.models.onnx_files.reader import read_whole

_OLD_OPSET = 13
"""The newest that all of JetPack 4's engines read. What both have means the same in it as in ours."""


def peer_model(spec: ModelSpec, base: Path, model: Model) -> bytes:
    """The user's own file where there is one and it was not cut, with the shapes of the job's inputs."""
    ours = onnx.load_from_string(model.onnx)
    if Path(spec.source).suffix.lower() != ".onnx" or spec.output_names:
        return _restated(ours) or model.onnx
    own = read_whole(base / spec.source)
    stated = {value.name: value.type for value in (*ours.graph.input, *ours.graph.output)}
    if spec.input_shapes:
        # What the file says of the other tensors may be for another size.
        own.graph.ClearField("value_info")
    for value in (*own.graph.input, *own.graph.output):
        if value.name in stated:
            value.type.CopyFrom(stated[value.name])
    data: bytes = own.SerializeToString()
    return data


def _restated(model: onnx.ModelProto) -> bytes | None:
    if model.opset_import[0].version != OPSET:
        return None
    data: bytes = versioned_model(model.graph, _OLD_OPSET).SerializeToString()
    try:
        onnx.checker.check_model(data)
    except onnx.checker.ValidationError:
        return None
    return data


def as_float16(serialised: bytes) -> bytes:
    """For an engine that takes its number types from the model."""
    from tunefarm.core.onnx_runtime import in_float16

    model = in_float16(onnx.load_from_string(serialised))
    # The converter puts its casts last, whatever reads them.
    makers = {name: index for index, node in enumerate(model.graph.node) for name in node.output}
    needs = {
        index: [makers[name] for name in node.input if name and name in makers]
        for index, node in enumerate(model.graph.node)
    }
    ordered = [model.graph.node[index] for index in TopologicalSorter(needs).static_order()]
    model.graph.ClearField("node")
    model.graph.node.extend(ordered)
    data: bytes = model.SerializeToString()
    return data
