"""The Focus stem of YOLOX and early YOLOv5, as one convolution.

It stacks a picture's four half-size phases and convolves them. A kernel of twice the size and stride gives the same
sums from the picture itself, and saves the kernels that slice and stack.
"""

from dataclasses import replace

import numpy as np

from tunefarm.compiler.graph.definition import Conv, Node
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.operators import recognise, slices_of
from tunefarm.core.operands import TensorType


def fold_focus(network: Network) -> None:
    network.set_nodes([folded_focus(node, network) or node for node in network.nodes])


def _phase(name: str, network: Network) -> tuple[str, int, int] | None:
    """The image of which this is every second row and column, with the first row and the first column."""
    cuts = []
    while (node := network.maker(name, "Slice")) and (cut := slices_of(node, network)):
        cuts.append(cut)
        name = node.inputs[0]
    whole = list(map(range, network.shape(name)))
    left = whole
    for cut in reversed(cuts):
        left = [indices[part] for indices, part in zip(left, cut, strict=True)]
    if left[:2] != whole[:2] or any(len(indices) % 2 for indices in whole[2:]):
        return None
    if any(left[axis] not in (whole[axis][::2], whole[axis][1::2]) for axis in (2, 3)):
        return None
    return name, left[2][0], left[3][0]


def folded_focus(node: Node, network: Network) -> Node | None:
    """The convolution that stands for this node and the stem before it, if they are one."""
    conv = recognise(node, network) if node.op == "Conv" else None
    if not isinstance(conv, Conv) or conv.groups > 1 or conv.window.dilation != (1, 1):
        return None
    stack = network.maker(conv.source, "Concat")
    if not stack or stack.attributes["axis"] % 4 != 1 or len(stack.inputs) != 4:
        return None
    phases = [phase for name in stack.inputs if (phase := _phase(name, network))]
    if len(set(phases)) != 4 or len({image for image, _, _ in phases}) != 1:
        return None
    window = conv.window
    weights = np.zeros((conv.filters, conv.channels // 4, *(2 * size for size in window.kernel)), np.float32)
    for (_, row, column), part in zip(phases, np.split(network.constants[conv.weights], 4, axis=1), strict=True):
        weights[:, :, row::2, column::2] = part
    name = f"{node.outputs[0]}.tunefarm.weights"
    network.constants[name] = weights
    network.types[name] = TensorType(weights.shape)
    attributes = {"pads": [2 * pad for pad in window.pads], "strides": [2 * stride for stride in window.stride]}
    return replace(node, inputs=(phases[0][0], name, *node.inputs[2:]), attributes=attributes)
