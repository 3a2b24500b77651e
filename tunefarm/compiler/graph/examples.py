"""Small ONNX models with awkward sizes, on which the kit and the tests check every variant."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tunefarm.compiler.graph.integers import in_our_domain
from tunefarm.compiler.graph.merges import with_merges
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.onnx_form import model_proto, value_info
from tunefarm.compiler.graph.partition import partition
from tunefarm.core.model import Model
from tunefarm.core.precision import FLOAT16, Precision
from tunefarm.core.tuning import Task


class Graph:
    def __init__(self, seed: int = 0, opset: int = 18) -> None:
        self.random, self.opset = np.random.default_rng(seed), opset
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.constants: list[onnx.TensorProto] = []

    def input(self, *shape: int, dtype: str = "float32") -> str:
        name = f"input{len(self.inputs)}"
        self.inputs.append(value_info(name, dtype, shape))
        return name

    def constant(self, values: Any) -> str:
        array = np.array(values)
        name = f"constant{len(self.constants)}"
        self.constants.append(
            numpy_helper.from_array(array.astype("float32") if array.dtype.kind == "f" else array, name)
        )
        return name

    def weight(self, *shape: int) -> str:
        return self.constant(self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:])))

    def node(self, op: str, outputs: int, *inputs: Any, **attributes: Any) -> list[str]:
        """An input that is not a name becomes a constant."""
        named = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = f"{op.lower()}{len(self.nodes)}"
        names = [f"{name}.{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, named, names, name, **attributes))
        in_our_domain(self.nodes[-1])
        return names

    def op(self, op: str, *inputs: Any, **attributes: Any) -> str:
        return self.node(op, 1, *inputs, **attributes)[0]

    def conv(
        self,
        x: str,
        channels: int,
        filters: int,
        kernel: Sequence[int] = (3, 3),
        group: int = 1,
        bias: bool = True,
        **attributes: Any,
    ) -> str:
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [size // 2 for size in kernel] * 2)
        weights = self.weight(filters, channels // group, *kernel)
        return self.op("Conv", x, weights, *[self.weight(filters)] * bias, group=group, **attributes)

    def halve(self, x: str) -> str:
        return self.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], pads=[0, 0, 1, 1])

    def upsample(self, x: str, scale: float = 2.0) -> str:
        settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self.op("Resize", x, "", [1.0, 1.0, scale, scale], **settings)

    def image(self, batch: int, channels: int, height: int, width: int) -> str:
        """An input that the kernels read channels-last."""
        return self.op("Transpose", self.input(batch, height, width, channels), perm=[0, 3, 1, 2])

    def last(self, x: str) -> str:
        """An output that the kernels write channels-last."""
        return self.op("Transpose", x, perm=[0, 2, 3, 1])

    def model(self, *outputs: str) -> Model:
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "case", self.inputs, results, self.constants)
        model = model_proto(graph, self.opset)
        model.ir_version = 9
        return Model("case", onnx.shape_inference.infer_shapes(model, strict_mode=True).SerializeToString(), True)


def _activations(g: Graph) -> str:
    x = g.op("Mul", g.image(1, 11, 3, 5), 6.0)
    parts = [g.op(op, x) for op in ("Sigmoid", "Tanh", "Mish", "HardSwish", "HardSigmoid", "Elu", "Softplus", "Abs")]
    return g.last(g.op("Sum", *parts, g.op("Clip", x, "", 1.5), g.op("PRelu", x, g.weight(11, 1, 1))))


def _mish_and_residual(g: Graph) -> str:
    x = g.image(2, 12, 7, 9)
    y = g.conv(x, 12, 12)
    return g.last(g.op("Add", g.op("Mul", y, g.op("Tanh", g.op("Softplus", y))), x))


def _swish(g: Graph, x: str) -> str:
    return g.op("Mul", x, g.op("Sigmoid", x))


def _route(g: Graph) -> str:
    sliced = g.op("Slice", g.image(2, 20, 6, 10), [-13], [1 << 40], [1])
    return g.last(g.op("Concat", g.upsample(g.image(2, 9, 3, 5)), sliced, g.input(2, 3, 6, 10), axis=1))


def _pieces(g: Graph) -> str:
    """As in a detector's neck: an upsampled image and a slice are read where they lie."""
    sliced = g.op("Slice", g.image(2, 80, 6, 10), [8], [72], [1])
    joined = g.op("Concat", g.upsample(g.image(2, 32, 3, 5)), sliced, axis=1)
    return g.last(_swish(g, g.conv(joined, 96, 22, (1, 1))))


def _boxes(g: Graph) -> str:
    x = g.input(1, 30, 4)
    return g.op("Mul", g.op("Exp", g.op("Mul", g.op("Slice", x, [2], [4], [2]), 0.2)), g.weight(1, 30, 2))


def _gelu(g: Graph) -> str:
    x = g.op("MatMul", g.input(1, 9, 12), g.weight(12, 20))
    return g.op("Mul", g.op("Mul", x, g.op("Add", g.op("Erf", g.op("Div", x, 2**0.5)), 1.0)), 0.5)


def _attention(g: Graph) -> str:
    """As a vision transformer is exported, with a bias for each head and pair of tokens."""
    heads = g.op("Transpose", g.op("Reshape", g.input(2, 21, 108), [2, 21, 3, 3, 12]), perm=[2, 0, 3, 1, 4])
    query, key, value = (g.op("Squeeze", part, [0]) for part in g.node("Split", 3, heads, [1, 1, 1]))
    scores = g.op("MatMul", g.op("Mul", query, 0.7), g.op("Transpose", key, perm=[0, 1, 3, 2]))
    shares = g.op("Softmax", g.op("Add", g.op("Div", scores, 0.5), g.weight(3, 21, 21)))
    return g.op("Transpose", g.op("MatMul", shares, value), perm=[0, 2, 1, 3])


def _planar_attention(g: Graph) -> str:
    """As YOLO11 has it: the tokens are adjacent, and the values multiply from the left."""
    query, key, value = g.node("Split", 3, g.input(1, 2, 17, 35), [5, 5, 7], axis=2)
    shares = g.op("Softmax", g.op("MatMul", g.op("Transpose", query, perm=[0, 1, 3, 2]), key), axis=3)
    return g.op("MatMul", value, g.op("Transpose", shares, perm=[0, 1, 3, 2]))


def _masked_attention(g: Graph) -> str:
    """Cross-attention as PyTorch exports it, with so few keys that the mask hides all of them from some queries."""
    query, key, value = g.input(2, 3, 37, 16), g.input(2, 3, 16, 3), g.input(2, 3, 3, 24)
    scores = g.op("MatMul", g.op("Mul", query, 0.5), g.op("Mul", key, 0.5))
    shares = g.op("Softmax", g.op("Where", g.input(2, 1, 37, 3, dtype="bool"), scores, -np.inf))
    return g.op("MatMul", g.op("Where", g.op("IsNaN", shares), 0.0, shares), value)


def _resized(g: Graph) -> str:
    larger = g.op("Resize", g.image(2, 12, 3, 5), "", "", [2, 12, 7, 9], mode="linear")
    return g.last(g.op("Relu", g.op("Add", larger, g.image(2, 12, 7, 9))))


def deformable(g: Graph, batch: int = 2, channels: int = 12, **settings: Any) -> str:
    """As RT-DETR has it, with 3 heads, 7 queries, and 2 points on each of 2 levels."""
    images = g.node("Split", 2, g.input(batch, 26, 3, channels), [20, 6], axis=1)
    grids, samples = g.input(batch, 7, 3, 2, 2, 2), []
    for level, size in enumerate([(4, 5), (2, 3)]):
        planes = g.op("Transpose", g.op("Reshape", images[level], [batch, -1, 3 * channels]), perm=[0, 2, 1])
        grid = g.op("Transpose", g.op("Gather", grids, level, axis=3), perm=[0, 2, 1, 3, 4])
        operands = g.op("Reshape", planes, [-1, channels, *size]), g.op("Reshape", grid, [-1, 7, 2, 2])
        samples.append(g.op("Unsqueeze", g.op("GridSample", *operands, **settings), [3]))
    shares = g.op("Reshape", g.op("Transpose", g.input(batch, 7, 3, 4), perm=[0, 2, 1, 3]), [-1, 1, 7, 4])
    terms = g.op("Mul", g.op("Reshape", g.op("Concat", *samples, axis=3), [-1, channels, 7, 4]), shares)
    sums = g.op("Reshape", g.op("ReduceSum", terms, [-1], keepdims=0), [batch, -1, 7])
    return g.op("Transpose", sums, perm=[0, 2, 1])


def _plain_attention(g: Graph, queries: int, keys: int, size: int) -> str:
    """Two heads, whose values are adjacent in each token."""
    tokens = (g.input(1, count, 2, size) for count in (queries, keys, keys))
    query, key, value = (g.op("Transpose", each, perm=[0, 2, 1, 3]) for each in tokens)
    scores = g.op("Mul", g.op("MatMul", query, g.op("Transpose", key, perm=[0, 1, 3, 2])), 0.75)
    return g.op("Transpose", g.op("MatMul", g.op("Softmax", scores), value), perm=[0, 2, 1, 3])


def _inverted_residual(g: Graph) -> str:
    x = g.image(2, 12, 7, 9)
    wide = g.op("Clip", g.conv(g.op("Relu", g.conv(x, 12, 40, (1, 1))), 40, 40, group=40), 0.0, 6.0)
    return g.last(g.op("Add", g.conv(wide, 40, 12, (1, 1)), x))


def _expanded(g: Graph) -> str:
    wide = _swish(g, g.conv(g.image(1, 8, 11, 14), 8, 24, (1, 1)))
    return g.last(_swish(g, g.conv(wide, 24, 24, (5, 5), group=24, strides=[2, 2], pads=[1, 1, 2, 2])))


def _separable(g: Graph) -> str:
    return g.conv(g.conv(g.image(1, 16, 10, 11), 16, 16, group=16, dilations=[2, 1], bias=False), 16, 19, (1, 1))


def _excited(g: Graph) -> str:
    return g.last(g.conv(g.op("Mul", g.input(2, 24, 1, 1), g.image(2, 24, 5, 9)), 24, 20, (1, 1)))


def _side_by_side(g: Graph) -> tuple[str, ...]:
    x = g.image(1, 8, 7, 9)
    pooled = g.last(g.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4))
    return (
        g.last(g.conv(x, 8, 12)),
        pooled,
        g.conv(g.image(2, 20, 2, 3), 20, 7, (1, 1)),
        g.conv(g.input(1, 5, 6, 6), 5, 5, group=5),
    )


def _rotated_boxes(g: Graph) -> str:
    """A head with a softmax over each side's bins and an angle, whose output has a row for each of a box's values."""
    levels = [g.op("Reshape", g.image(2, 40, height, width), [2, 40, -1]) for height, width in ((5, 7), (3, 2))]
    bins, classes, angle = g.node("Split", 3, g.op("Concat", *levels, axis=2), [20, 19, 1], axis=1)
    shares = g.op("Softmax", g.op("Transpose", g.op("Reshape", bins, [2, 4, 5, 41]), perm=[0, 2, 1, 3]), axis=1)
    sides = g.op("Reshape", g.conv(shares, 5, 1, (1, 1), bias=False), [2, 4, 41])
    near, far = g.node("Split", 2, sides, [2, 2], axis=1)
    angle = g.op("Mul", g.op("Sigmoid", angle), 6.0)
    turned = g.op("Mul", g.op("Sub", far, near), g.op("Concat", g.op("Cos", angle), g.op("Sin", angle), axis=1))
    boxes = g.op("Concat", g.op("Add", turned, g.weight(1, 2, 41)), g.op("Add", near, far), axis=1)
    return g.op("Concat", g.op("Mul", boxes, g.weight(41)), g.op("Sigmoid", classes), axis=1)


def _anchored_boxes(g: Graph) -> str:
    """A head with three anchors for each pixel, whose output has a row for each box. One of its images is planar."""
    levels = []
    for image, size in ((g.image(1, 45, 6, 7), (6, 7)), (g.input(1, 45, 1, 3), (1, 3))):
        rows = g.op("Transpose", g.op("Reshape", image, [1, 3, 15, *size]), perm=[0, 1, 3, 4, 2])
        centre, extent, scores = g.node("Split", 3, g.op("Sigmoid", rows), [2, 2, 11], axis=4)
        centre = g.op("Add", g.op("Mul", centre, 2.0), g.weight(*size, 2))
        extent = g.op("Mul", g.op("Pow", g.op("Mul", extent, 2.0), 2.0), g.weight(3, 1, 1, 2))
        levels.append(g.op("Reshape", g.op("Concat", centre, extent, scores, axis=4), [1, -1, 15]))
    return g.op("Concat", *levels, axis=1)


LAYERS: dict[str, Callable[[Graph], str | tuple[str, ...]]] = {
    "first layer": lambda g: g.last(g.halve(g.op("LeakyRelu", g.conv(g.input(1, 3, 14, 18), 3, 16), alpha=0.1))),
    "pooled": lambda g: g.last(g.halve(g.op("Relu", g.conv(g.image(1, 8, 10, 14), 8, 22)))),
    "mish and residual": _mish_and_residual,
    "planar on both sides": lambda g: g.conv(g.input(1, 8, 6, 11), 8, 9, pads=[0, 2, 1, 0], bias=False),
    "head": lambda g: g.conv(g.image(1, 20, 13, 13), 20, 35, (1, 1)),
    "strided": lambda g: g.last(g.conv(g.image(2, 6, 12, 9), 6, 4, (2, 5), strides=[2, 3], auto_pad="SAME_LOWER")),
    "grouped and dilated": lambda g: g.last(g.conv(g.image(1, 12, 9, 8), 12, 15, group=3, dilations=[2, 3])),
    "dense": lambda g: g.op("Relu", g.op("Gemm", g.input(1, 37), g.weight(10, 37), g.weight(10), transB=1)),
    "matmul": lambda g: g.op("Add", g.op("MatMul", g.input(2, 7, 24), g.weight(24, 20)), g.weight(20)),
    "deep": lambda g: g.last(g.op("Relu", g.conv(g.image(2, 88, 5, 7), 88, 42))),
    "deep and pooled": lambda g: g.last(g.halve(g.conv(g.image(1, 32, 6, 10), 32, 24))),
    "deep groups": lambda g: g.conv(g.image(1, 80, 7, 5), 80, 38, (1, 3), group=2, strides=[2, 1]),
    "wide depthwise": lambda g: g.last(_swish(g, g.conv(g.image(1, 20, 9, 7), 20, 20, group=20, strides=[2, 2]))),
    "wide route": lambda g: g.last(g.op("Concat", g.upsample(g.image(1, 8, 3, 5)), g.image(1, 12, 6, 10), axis=1)),
    "depthwise": lambda g: g.last(g.op("Clip", g.conv(g.image(2, 18, 7, 11), 18, 18, group=18), 0.0, 0.5)),
    "planar depthwise": lambda g: g.conv(g.input(1, 5, 9, 14), 5, 5, (5, 5), group=5, strides=[2, 2]),
    "maxpool": lambda g: g.last(g.op("MaxPool", g.image(1, 12, 5, 7), kernel_shape=[2, 2], pads=[0, 0, 1, 1])),
    "wide maxpool": lambda g: g.last(g.op("MaxPool", g.image(1, 8, 7, 7), kernel_shape=[13, 13], pads=[6] * 4)),
    "avgpool": lambda g: g.op("AveragePool", g.image(1, 9, 7, 8), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "global pool": lambda g: g.op("ReduceMean", g.image(2, 17, 5, 12), [2, 3]),
    "large pool": lambda g: g.op("GlobalAveragePool", g.image(1, 5, 33, 40)),
    "route": _route,
    "scaled channels": lambda g: g.op("Mul", g.input(2, 5, 1, 1), g.input(2, 5, 3, 11)),
    "activations": _activations,
    "softmax": lambda g: g.op("Softmax", g.input(3, 40, 2)),
    "layer norm": lambda g: g.op("LayerNormalization", g.input(2, 5, 77), g.weight(77), g.weight(77)),
    "wide layer norm": lambda g: g.op("LayerNormalization", g.input(1, 7, 328), g.weight(328), g.weight(328)),
    "instance norm": lambda g: g.op("InstanceNormalization", g.input(2, 3, 9, 11), g.weight(3), g.weight(3)),
    "gelu": _gelu,
    "batched product": lambda g: g.op(
        "MatMul", g.input(2, 1, 11, 19), g.op("Slice", g.input(3, 19, 50), [3], [45], [2], [2])
    ),
    "attention": _attention,
    "planar attention": _planar_attention,
    "masked attention": _masked_attention,
    "long attention": lambda g: _plain_attention(g, 50, 147, 40),
    "large heads": lambda g: _plain_attention(g, 5, 9, 168),
    "boxes": _boxes,
    "gather": lambda g: g.op("Gather", g.input(5, 9), [[4, 0], [2, 2]], axis=1),
    "sum of all": lambda g: g.op("ReduceSum", g.input(7, 9), keepdims=0),
    "long lines": lambda g: g.op("LogSoftmax", g.input(2, 150)),
    "resized": _resized,
    "planar resized": lambda g: g.op("Resize", g.input(1, 3, 9, 5), "", [1.0, 1.0, 0.7, 3.9], mode="linear"),
    "deformable": deformable,
    "argmax": lambda g: g.op("ArgMax", g.input(2, 21, 5, 7), axis=1),
    "length": lambda g: g.op("Clip", g.op("ReduceL2", g.input(5, 77), [1]), 0.1),
    "top k": lambda g: tuple(g.node("TopK", 2, g.input(2, 301), [37])),
    "scatter": lambda g: g.op("ScatterND", g.input(5, 7, 3), g.input(19, 2, dtype="int64"), g.input(19, 3)),
    "transposed": lambda g: g.op("Relu", g.op("Transpose", g.input(2, 37, 19), perm=[0, 2, 1])),
    "depth to space": lambda g: g.last(g.op("DepthToSpace", g.image(1, 48, 3, 5), blocksize=2)),
    "inverted residual": _inverted_residual,
    "expanded": _expanded,
    "separable": _separable,
    "excited": _excited,
    "side by side": _side_by_side,
    "rotated boxes": _rotated_boxes,
    "anchored boxes": _anchored_boxes,
    "pieces": _pieces,
}


def layer(name: str) -> Model:
    graph = Graph()
    made = LAYERS[name](graph)
    return graph.model(made) if isinstance(made, str) else graph.model(*made)


def layer_task(name: str, precision: Precision = "float32") -> Task:
    """With its scalars compiled in. In float16, its inputs and outputs are in half too, as in the middle of a model."""
    network = Network(layer(name).onnx)
    if precision == FLOAT16.dtype:
        ports = *network.inputs, *network.outputs
        network.half_ports = frozenset(name for name in ports if network.types[name].dtype == "float32")
    (task,), _ = with_merges(*partition(network, precision, scalars=()), wanted=lambda _: True)
    return task


def small_detector() -> Model:
    """Two heads, with tensors that outlive their neighbours and so test the memory plan too."""
    g = Graph()
    fine = g.halve(g.op("LeakyRelu", g.conv(g.input(1, 3, 52, 52), 3, 16), alpha=0.1))
    coarse = g.halve(g.op("LeakyRelu", g.conv(fine, 16, 64), alpha=0.1))
    coarse = g.op("Add", g.conv(g.op("Relu", g.conv(coarse, 64, 64, group=64)), 64, 64), coarse)
    joined = g.op("Concat", g.upsample(coarse), fine, axis=1)
    return g.model(g.conv(coarse, 64, 21, (1, 1)), g.op("Softmax", g.conv(joined, 80, 21, (1, 1)), axis=1))
