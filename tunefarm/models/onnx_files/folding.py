"""One pass through a graph that gives every tensor a fixed shape and computes all that the inputs do not affect."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tunefarm.core.arrays import Array
from tunefarm.core.errors import InputError
from tunefarm.core.refusals import shapes_text
from tunefarm.models import graph
from tunefarm.models.graph import TensorInfo
from tunefarm.models.limits import MAX_NODES, check_tensor, check_weight_bytes
from tunefarm.models.onnx_files.meanings import (
    Inexpressible,
    by_groups,
    disputed_sizes,
    drop_empty_windows,
    keep_old_resize,
    settle_same_padding,
)
from tunefarm.models.onnx_files.operators import NOT_STANDARD, UNCOMPILABLE, Refusals, node_text
from tunefarm.models.onnx_files.spelling import Spelling
from tunefarm.models.onnx_files.transformers import attention, rotary_embedding

_SHAPE_DATA_ELEMENTS = 1024
"""A constant that decides a shape is a short list; larger ones need not be copied for shape inference."""

_KEEPS_VALUES = ("Cast", "Dropout", "Expand", "Flatten", "Identity", "Reshape")
"""These do nothing when their result has the type and shape of their input."""

_SPELT_OUT = {"Attention": attention, "RotaryEmbedding": rotary_embedding}

_REFUSED_TYPES = (TensorProto.BFLOAT16, TensorProto.STRING)


class HalfLayers(InputError):
    """The file computes in float16, and must be widened before it is folded."""


class Folding:
    def __init__(self, origin: str, file_opset: int, inputs: Mapping[str, TensorInfo], refusals: Refusals) -> None:
        self.origin, self.opset, self._file_opset = origin, max(file_opset, graph.OPSET), file_opset
        self.nodes: list[NodeProto] = []
        self.tensors = dict(inputs)
        self.constants: dict[str, Array] = {}
        self._inputs, self._refusal = set(inputs), refusals.of
        self._aliases: dict[str, str] = {}
        self._read: set[str] = set()
        self._constant_bytes = 0

    def read(self, source: GraphProto) -> None:
        self._read.update(name for node in source.node for name in graph.reads(node))
        self._read.update(value.name for value in source.output)
        for tensor in source.initializer:
            if tensor.name in self._read:
                self._add_stored(tensor.name, tensor)
        for node in source.node:
            self.add_node(node)
        if len(self.nodes) > MAX_NODES:
            raise InputError(f"{self.origin} has more than the limit of {MAX_NODES:,} nodes.")

    def fresh_name(self, name: str) -> str:
        while name in self.tensors or name in self._aliases:
            name += "_"
        return name

    def resolved(self, name: str) -> str:
        """The tensor that a result turned out to be."""
        return self._aliases.get(name, name)

    def add_constant(self, name: str, value: Array) -> str:
        self.constants[name] = value
        self.tensors[name] = (helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        return name

    def name_outputs(self, outputs: Sequence[str]) -> None:
        """Gives back its name to each output that turned out to be another tensor."""
        renamed: dict[str, str] = {}
        for name in outputs:
            source = self.resolved(name)
            if source not in self.tensors:
                raise InputError(f"{self.origin} is not a valid ONNX model: nothing computes its output {name!r}.")
            if source == name and name in self.constants:
                source = self.add_constant(self.fresh_name(name), self.constants.pop(name))
                for node in self.nodes:
                    node.input[:] = [source if each == name else each for each in node.input]
            self.tensors[name] = self.tensors[source]
            if source == name:
                continue
            if source in self._inputs or source in self.constants or source in outputs or source in renamed:
                self.nodes.append(helper.make_node("Identity", [source], [name], name))
            else:
                renamed[source] = name
        graph.rename(self.nodes, renamed)

    def used_constants(self, nodes: Sequence[NodeProto]) -> Iterator[tuple[str, Array]]:
        users = {name: node for node in nodes for name in node.input if name in self.constants}
        for name, node in users.items():
            value = self.constants[name]
            # Infinities are proper in masks and bounds, but never in a layer's weights.
            is_weight = node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
            if value.dtype.kind == "f" and (np.isnan(value).any() or (is_weight and np.isinf(value).any())):
                raise InputError(
                    f"{self.origin} has NaN or infinite values in the weights of {node_text(node)}. "
                    "The file is damaged, or training diverged; use an earlier checkpoint."
                )
            yield name, value

    def _reserve(self, name: str, kind: int, shape: Sequence[int]) -> None:
        what = f"{self.origin}: the constant {name!r}"
        check_tensor(shape, what)
        self._constant_bytes += math.prod(shape) * helper.tensor_dtype_to_np_dtype(kind).itemsize
        check_weight_bytes(self._constant_bytes, what)

    def _add_stored(self, name: str, tensor: TensorProto) -> None:
        self._reserve(name, tensor.data_type, tensor.dims)
        self.add_constant(name, numpy_helper.to_array(tensor))

    def add_node(self, node: NodeProto) -> None:
        node.input[:] = list(map(self.resolved, node.input))
        for name in node.input:
            if name and name not in self.tensors:
                raise InputError(f"{self.origin}: {node_text(node)} reads {name!r}, which nothing provides.")
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "Constant" and "value" in attributes:
            self._add_stored(node.output[0], attributes["value"])
        elif node.op_type in ("Shape", "Size"):
            sizes = self.tensors[node.input[0]][1][attributes.get("start") : attributes.get("end")]
            self.add_constant(node.output[0], np.array(sizes if node.op_type == "Shape" else math.prod(sizes), "int64"))
        elif node.op_type == "If" and node.input[0] in self.constants:
            # PyTorch writes these for operations that depend on a dynamic shape, which is now fixed.
            branch = attributes["then_branch" if self.constants[node.input[0]].item() else "else_branch"]
            self.read(branch)
            for name, value in zip(node.output, branch.output, strict=True):
                self._aliases[name] = self.resolved(value.name)
        elif node.op_type == "GroupNormalization" and self.opset < 21:
            self.read(by_groups(node, self.tensors[node.input[0]][1]))
        else:
            self._add_operator(node)

    def _add_operator(self, node: NodeProto) -> None:
        if node.op_type in ("Dropout", "MaxPool") and not self._read.intersection(node.output[1:]):
            del node.output[1:]
        if not onnx.defs.has(node.op_type, self.opset):
            raise self._refusal(node, NOT_STANDARD)
        is_constant = all(name in self.constants for name in node.input if name)
        # The indices of a constant's non-zero elements are how older exporters spell a range.
        if is_constant and node.op_type == "NonZero":
            self.add_constant(node.output[0], np.array(np.nonzero(self.constants[node.input[0]]), "int64"))
            return
        if node.op_type in UNCOMPILABLE:
            raise self._refusal(node, UNCOMPILABLE[node.op_type])
        if node.op_type == "BatchNormalization" and graph.attribute(node, "training_mode"):
            raise InputError(f"{self.origin}: {node_text(node)} is in training mode. Export the model in eval mode.")
        if node.op_type in _SPELT_OUT:
            self._check(node)
            _SPELT_OUT[node.op_type](Spelling(self, node))
            return
        self._settle_meaning(node)
        results = self._infer(node)
        if node.op_type in _KEEPS_VALUES and list(results.values()) == [self.tensors[node.input[0]]]:
            self._aliases[node.output[0]] = node.input[0]
        elif is_constant:
            self._compute(node, results)
        else:
            if any(kind in _REFUSED_TYPES for kind, _ in results.values()):
                raise InputError(
                    f"{self.origin}: {node_text(node)} works on bfloat16 or on text. Export the model in float32."
                )
            if any(kind == TensorProto.FLOAT16 for kind, _ in results.values()):
                raise HalfLayers(
                    f"{self.origin}: {node_text(node)} works only in float16. Export the model in float32."
                )
            self.tensors.update(results)
            self.nodes.append(node)

    def _settle_meaning(self, node: NodeProto) -> None:
        try:
            if node.op_type in ("AveragePool", "LpPool", "MaxPool"):
                self._settle_pool(node)
            elif node.op_type == "TopK" and not graph.attribute(node, "sorted", 1):
                # Any order is right then, but a kernel and its reference must agree on one.
                graph.set_attributes(node, sorted=1)
            elif node.op_type == "MeanVarianceNormalization":
                # Shape inference fails on the default.
                graph.set_attributes(node, axes=graph.attribute(node, "axes", [0, 2, 3]))
            elif node.op_type == "Concat":
                empty = [name for name in node.input if name in self.constants and not self.constants[name].size]
                node.input[:] = [name for name in node.input if name not in empty] or node.input[:1]
            elif node.op_type == "Resize":
                # Exporters pass an empty tensor for an optional input that they leave out.
                node.input[1:] = [name if name and 0 not in self.tensors[name][1] else "" for name in node.input[1:]]
                if self._file_opset <= 10 and node.input[2] in self.constants:
                    self._settle_old_resize(node)
                self._settle_sizes(node)
        except Inexpressible as error:
            raise self._refusal(node, str(error)) from error

    def _add_before(self, node: NodeProto, first: NodeProto, label: str) -> None:
        """`first` does a part of the node's work, and the node then reads its result."""
        first.name = first.output[0] = self.fresh_name(f"{node.output[0]}_{label}")
        self._add_operator(first)
        node.input[0] = first.output[0]

    def _settle_pool(self, node: NodeProto) -> None:
        extent = self.tensors[node.input[0]][1][2:]
        if (skipped := settle_same_padding(node, extent)) is not None:
            axes = range(2, 2 + len(extent))
            node.input[0] = Spelling(self, node).op("Slice", node.input[0], skipped, extent, axes)
        if first := drop_empty_windows(node, self.tensors[node.input[0]][1][2:]):
            self._add_before(node, first, "pooled")

    def _settle_old_resize(self, node: NodeProto) -> None:
        """Nearest pixels were found by rounding up where an axis shrinks and down where it grows, so those go apart."""
        scales = self.constants[node.input[2]]
        if graph.attribute(node, "mode", b"nearest") == b"nearest" and scales.min() < 1 < scales.max():
            first = copy.deepcopy(node)
            first.input[2] = self.add_constant(self.fresh_name(f"{node.output[0]}_down"), np.minimum(scales, 1))
            self._add_before(node, first, "shrunk")
            node.input[2] = self.add_constant(self.fresh_name(f"{node.output[0]}_up"), np.maximum(scales, 1))
        keep_old_resize(node, self.constants[node.input[2]])

    def _settle_sizes(self, node: NodeProto) -> None:
        """Axes whose sizes are disputed get them stated, and the others are resized first, by their scales."""
        scales = self.constants.get(node.input[2]) if len(node.input) > 2 else None
        if scales is None or not (found := disputed_sizes(node, self.tensors[node.input[0]][1], scales)):
            return
        first, (output,) = copy.deepcopy(node), node.output
        first.input[2] = self.add_constant(self.fresh_name(f"{output}_scales"), found.other_scales)
        self._add_before(node, first, "scaled")
        node.input[2:] = ["", self.add_constant(self.fresh_name(f"{output}_sizes"), found.sizes)]

    def _alone(self, node: NodeProto) -> ModelProto:
        """A model of this one node."""
        inputs, small = [], []
        for name in dict.fromkeys(filter(None, node.input)):
            if name in self.constants and self.constants[name].size <= _SHAPE_DATA_ELEMENTS:
                small.append(numpy_helper.from_array(self.constants[name], name))
            else:
                inputs.append(helper.make_tensor_value_info(name, *self.tensors[name]))
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        return graph.versioned_model(helper.make_graph([node], "node", inputs, outputs, small), self.opset)

    def _check(self, node: NodeProto) -> ModelProto:
        """Refuses a node that is not valid. Gives a model of it alone, with what is known of its results' shapes."""
        model = self._alone(node)
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = model.ir_version, {"": self.opset}
        try:
            onnx.checker.check_node(node, context)
            return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        except onnx.checker.ValidationError as error:
            raise InputError(
                f"{self.origin}: {node_text(node)} is not valid: its attributes, or the number of its inputs or "
                f"outputs, are not those of opset {self.opset}. Export the model again."
            ) from error
        except onnx.shape_inference.InferenceError as error:
            raise self._misfit(node) from error

    def _infer(self, node: NodeProto) -> dict[str, TensorInfo]:
        results = {}
        for value in self._check(node).graph.output:
            if node.op_type == "MaxUnpool" and len(node.input) > 2 and node.input[2] in self.constants:
                # Shape inference does not read this input.
                stated = self.constants[node.input[2]].tolist()
                value.CopyFrom(helper.make_tensor_value_info(value.name, self.tensors[node.input[0]][0], stated))
            kind = value.type.tensor_type
            if not kind.HasField("shape") or not all(dim.HasField("dim_value") for dim in kind.shape.dim):
                raise self._refusal(node, "its result is not a tensor of a fixed shape")
            shape = tuple(dim.dim_value for dim in kind.shape.dim)
            if min(shape, default=0) < 0:
                raise InputError(f"{self.origin}: {node_text(node)} needs a larger input. Check --input-shape.")
            check_tensor(shape, f"{self.origin}: the result of {node_text(node)}")
            if node.op_type == "Reshape" and math.prod(shape) != math.prod(self.tensors[node.input[0]][1]):
                raise self._misfit(node)
            results[value.name] = (kind.elem_type, shape)
        return results

    def _misfit(self, node: NodeProto) -> InputError:
        kinds = (self.tensors[name] for name in node.input if name)
        read = shapes_text((helper.tensor_dtype_to_np_dtype(kind).name, shape) for kind, shape in kinds)
        return InputError(
            f"{self.origin}: {node_text(node)} is not valid for its inputs ({read}). "
            "Check --input-shape, or export the model again."
        )

    def _compute(self, node: NodeProto, results: Mapping[str, TensorInfo]) -> None:
        from tunefarm.core.onnx_runtime import plain_session

        for name, (kind, shape) in results.items():
            self._reserve(name, kind, shape)
        model = self._alone(node)
        feeds = {value.name: self.constants[value.name] for value in model.graph.input}
        try:
            values = plain_session(model.SerializeToString()).run(list(results), feeds)
        except Exception as error:  # ONNX Runtime's errors have no common class.
            raise self._misfit(node) from error
        for name, value in zip(results, values, strict=True):
            self.add_constant(name, value)
