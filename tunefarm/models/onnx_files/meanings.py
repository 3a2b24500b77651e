"""Nodes that onnx's own converter or shape inference reads differently from the runtimes, rewritten so all agree."""

from collections.abc import Sequence

from onnx import NodeProto

from tunefarm.core.arrays import Array
from tunefarm.models.graph import attribute, set_attributes


class Inexpressible(Exception):
    """The node has no equal in the current opset. The text says why."""


def keep_old_resize(node: NodeProto, scales: Array) -> None:
    """Opset 11 changed how pixels are picked, and the converter does not carry over all of the old way."""
    if attribute(node, "mode", b"nearest") == b"nearest" and scales.min() < 1 < scales.max():
        raise Inexpressible("it shrinks one axis and enlarges another, which later opsets round differently")
    rounding = "ceil" if scales.min() < 1 else "floor"
    set_attributes(node, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


def drop_empty_windows(node: NodeProto, extent: Sequence[int]) -> None:
    """With ceil_mode, runtimes leave out a last window that starts in the padding; shape inference counts it."""
    if not attribute(node, "ceil_mode") or attribute(node, "auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
        return
    rank = len(extent)
    pads, kernel = attribute(node, "pads", [0] * 2 * rank), attribute(node, "kernel_shape")
    strides, dilations = attribute(node, "strides", [1] * rank), attribute(node, "dilations", [1] * rank)
    ends, dropped = [], False
    for axis, size in enumerate(extent):
        reach, step, filled = (kernel[axis] - 1) * dilations[axis] + 1, strides[axis], pads[axis] + size
        last_start = -((reach - filled - pads[rank + axis]) // step) * step
        if last_start >= filled:
            last_start, dropped = last_start - step, True
        ends.append(max(last_start + reach - filled, 0))
    if not dropped:
        return
    if attribute(node, "count_include_pad") and any(new > old for new, old in zip(ends, pads[rank:], strict=True)):
        raise Inexpressible("ceil_mode and count_include_pad treat its axes differently")
    set_attributes(node, auto_pad=None, ceil_mode=None, pads=[*pads[:rank], *ends])
