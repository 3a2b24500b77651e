"""Nodes that onnx's own converter or shape inference reads differently from the runtimes, rewritten so all agree."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper, version_converter

from tunefarm.core.arrays import Array
from tunefarm.models.graph import attribute, set_attributes

_WITHDRAWN_MODE = b"tf_half_pixel_for_nn"


class Inexpressible(Exception):
    """The node has no equal in the current opset. The text says why."""


def keep_old_resize(node: NodeProto, scales: Array) -> None:
    """Opset 11 changed how pixels are picked, and the converter does not carry over all of the old way."""
    rounding = "ceil" if scales.min() < 1 else "floor"
    set_attributes(node, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


class Dispute(NamedTuple):
    sizes: Array
    other_scales: Array
    """With 1 for each disputed axis."""


def disputed_sizes(node: NodeProto, shape: Sequence[int], scales: Array) -> Dispute | None:
    """A Resize's sizes in the runtimes, if shape inference finds others: 20 × 0.7 is 14 in float32, and 13 there."""
    before = np.array(shape)[attribute(node, "axes", slice(None))]
    if before.shape != scales.shape:
        return None
    sizes = (before.astype("float32") * scales).astype("int64")
    disputed = sizes != (before * scales.astype("float64")).astype("int64")
    return Dispute(sizes, np.where(disputed, 1, scales).astype(scales.dtype)) if disputed.any() else None


def settle_same_padding(node: NodeProto, extent: Sequence[int]) -> Array | None:
    """States a pool's `SAME` padding where onnx reads it differently. Gives the pixels to skip first, if any.

    ONNX Runtime leaves dilation out of the padding, and centres windows that are too short to cover the image.
    """
    mode = attribute(node, "auto_pad", b"")
    if not mode.startswith(b"SAME"):
        return None
    strides = np.array(attribute(node, "strides", 1))
    totals = (np.array(extent) - 1) // strides * strides + attribute(node, "kernel_shape") - extent
    is_dilated = max(attribute(node, "dilations", [1])) > 1
    if totals.min() >= 0 and not is_dilated and not attribute(node, "ceil_mode"):
        return None
    leads = np.trunc((totals + (mode == b"SAME_LOWER")) / 2).astype(int)
    pads = np.array([leads, totals - leads])
    if (is_dilated and totals.min() < 0) or (len(node.output) > 1 and leads.min() < 0):
        raise Inexpressible("its SAME padding is negative")
    set_attributes(node, auto_pad=None, pads=np.maximum(pads, 0).ravel().tolist())
    return np.maximum(-leads, 0) if leads.min() < 0 else None


def drop_empty_windows(node: NodeProto, extent: Sequence[int]) -> NodeProto | None:
    """With ceil_mode, runtimes leave out a last window that starts in the padding; shape inference counts it.

    The node gets the padding that its windows need instead. Where padding cannot stand for an axis's ceil_mode, the
    node keeps only such axes, and this gives a pool over the others, which must run first.
    """
    if not attribute(node, "ceil_mode"):
        return None
    rank = len(extent)
    pads = np.reshape(attribute(node, "pads", [0] * 2 * rank), (2, rank))
    kernel = np.array(attribute(node, "kernel_shape"))
    strides = np.array(attribute(node, "strides", [1] * rank))
    reach = (kernel - 1) * attribute(node, "dilations", 1) + 1
    filled = pads[0] + extent
    last_start = -((reach - filled - pads[1]) // strides) * strides
    dropped = last_start >= filled
    if not dropped.any():
        return None
    ends = np.maximum(last_start - strides * dropped + reach - filled, 0)
    # ONNX Runtime takes no padding as wide as the kernel.
    needs_ceil = (ends > pads[1]) & (bool(attribute(node, "count_include_pad")) | (ends >= kernel))
    first = copy.deepcopy(node) if needs_ceil.any() else node
    set_attributes(first, auto_pad=None, ceil_mode=None, pads=[*pads[0].tolist(), *ends.tolist()])
    if first is node:
        return None
    if len(node.output) > 1:
        raise Inexpressible("ceil_mode treats its axes differently, and its indices are used")
    _pool_only(first, ~needs_ceil)
    _pool_only(node, needs_ceil)
    return first


def _pool_only(node: NodeProto, axes: Array) -> None:
    """Leaves the axes that are not marked as they are."""
    for name, neutral in (("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("pads", 0)):
        if (values := attribute(node, name)) is not None:
            set_attributes(node, **{name: np.where(np.resize(axes, len(values)), values, neutral).tolist()})


def upgraded(model: ModelProto, opset: int) -> ModelProto:
    """By onnx's converter, which refuses a Resize mode that opset 13 withdrew, and that the runtimes still take."""
    withdrawn = set()
    for node in model.graph.node:
        if node.op_type == "Resize" and attribute(node, "coordinate_transformation_mode") == _WITHDRAWN_MODE:
            withdrawn.add(node.output[0])
            set_attributes(node, coordinate_transformation_mode=None)
    converted = version_converter.convert_version(model, opset)
    for node in converted.graph.node:
        if withdrawn.intersection(node.output):
            set_attributes(node, coordinate_transformation_mode=_WITHDRAWN_MODE)
    return converted


def by_groups(node: NodeProto, shape: Sequence[int]) -> GraphProto:
    """The GroupNormalization of opset 18, which ONNX has withdrawn, has a scale and a bias for each group."""
    (x, scale, bias), (y,) = node.input, node.output
    rows, whole, grouped, normed = (f"{y}_{label}" for label in ("group_shape", "shape", "grouped", "normed"))
    epsilon = attribute(node, "epsilon", 1e-5)
    nodes = [
        helper.make_node("Reshape", [x, rows], [grouped], grouped),
        helper.make_node("InstanceNormalization", [grouped, scale, bias], [normed], node.name, epsilon=epsilon),
        helper.make_node("Reshape", [normed, whole], [y], f"{y}_ungrouped"),
    ]
    sizes = {rows: [shape[0], attribute(node, "num_groups"), -1], whole: shape}
    constants = [numpy_helper.from_array(np.array(value, "int64"), name) for name, value in sizes.items()]
    return helper.make_graph(nodes, "groups", [], [], constants)


def spell_out_old_batch_norms(source: GraphProto) -> None:
    """In place. Up to opset 8, `spatial=0` gave each pixel statistics of its own, which no later opset can say."""
    kinds, nodes = {tensor.name: tensor.data_type for tensor in source.initializer}, []
    for node in source.node:
        if node.op_type != "BatchNormalization" or attribute(node, "spatial", 1):
            nodes.append(node)
            continue
        (x, scale, bias, mean, variance), y = node.input, node.output[0]
        epsilon = helper.make_tensor(
            f"{y}_epsilon", kinds.get(variance, TensorProto.FLOAT), [], [attribute(node, "epsilon", 1e-5)]
        )
        source.initializer.append(epsilon)
        steps = [
            ("Add", [variance, epsilon.name], f"{y}_variance"),
            ("Sqrt", [f"{y}_variance"], f"{y}_spread"),
            ("Div", [scale, f"{y}_spread"], f"{y}_gain"),
            ("Sub", [x, mean], f"{y}_centred"),
            ("Mul", [f"{y}_centred", f"{y}_gain"], f"{y}_scaled"),
            ("Add", [f"{y}_scaled", bias], y),
        ]
        nodes += [helper.make_node(op, inputs, [output], output) for op, inputs, output in steps]
    source.ClearField("node")
    source.node.extend(nodes)
