"""Moves zero padding into the convolution that follows it, which saves a kernel and a copy."""

from onnx import NodeProto

from tunefarm.models.graph import attribute, set_attributes
from tunefarm.models.onnx_files.folding import Folding


def fold_padding(graph: Folding) -> None:
    """The Pad itself is left for the removal of dead nodes."""
    pads = {node.output[0]: node for node in graph.nodes if node.op_type == "Pad"}
    for node in graph.nodes:
        pad = pads.get(node.input[0]) if node.op_type == "Conv" else None
        if pad is None or attribute(node, "auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
            continue
        if (extra := _spatial_zeros(graph, pad)) is None:
            continue
        total = [own + more for own, more in zip(attribute(node, "pads", [0] * len(extra)), extra, strict=True)]
        set_attributes(node, auto_pad=None, pads=total)
        node.input[0] = pad.input[0]


def _spatial_zeros(graph: Folding, pad: NodeProto) -> list[int] | None:
    """The padding as a convolution lists it, if it adds nothing but zeros around the image."""
    amounts, value, axes = [*pad.input[1:], "", ""][:3]
    if axes or attribute(pad, "mode", b"constant") != b"constant" or amounts not in graph.constants:
        return None
    if value and (value not in graph.constants or graph.constants[value].any()):
        return None
    sides = graph.constants[amounts].reshape(2, -1)
    return None if sides[:, :2].any() or sides.min() < 0 else [int(size) for size in sides[:, 2:].flat]
