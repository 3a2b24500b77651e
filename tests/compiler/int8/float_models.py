"""Small seeded float models, and samples for them."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper

from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.network import Network
from tunefarm.core.onnx_runtime import plain_session


def made(build, seed=0):
    g = Graph(seed)
    outputs = build(g)
    return g.model(outputs) if isinstance(outputs, str) else g.model(*outputs)


def samples_for(model, count=12, seed=0):
    network = Network(model.onnx, widen=False)
    rng = np.random.default_rng(seed)

    def values(kind):
        return (rng.random(kind.shape) * (256 if kind.dtype == "uint8" else 1)).astype(kind.dtype)

    return [{name: values(network.types[name]) for name in network.inputs} for _ in range(count)]


def outputs_of(model, sample):
    return plain_session(model.onnx).run(None, sample)


def error_of(result, model, sample):
    """The worst output's RMS error, as a share of its spread."""
    pairs = zip(outputs_of(result, sample), outputs_of(model, sample), strict=True)
    return max(np.sqrt(np.square(got - wanted, dtype=float).mean()) / wanted.std(dtype=float) for got, wanted in pairs)


def with_constants(model, change):
    proto = onnx.load_from_string(model.onnx)
    for tensor in proto.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor).copy()), tensor.name))
    return replace(model, onnx=proto.SerializeToString())


def swish(g, x):
    return g.op("Mul", x, g.op("Sigmoid", x))


def residual_classifier(g):
    x = g.halve(g.op("Relu", g.conv(g.input(2, 3, 16, 12), 3, 16)))
    x = g.op("Relu", g.op("Add", g.conv(g.op("Relu", g.conv(x, 16, 16)), 16, 16), x))
    down = g.conv(x, 16, 24, strides=[2, 2], auto_pad="SAME_UPPER")
    x = g.op("Relu", g.op("Add", down, g.conv(x, 16, 24, (1, 1), strides=[2, 2], bias=False)))
    return g.op("Gemm", g.op("Flatten", g.op("GlobalAveragePool", x)), g.weight(10, 24), g.weight(10), transB=1)


def focus(g):
    x = g.input(1, 3, 12, 16)
    rows = [g.op("Slice", x, [first], [1 << 40], [2], [2]) for first in (0, 1)]
    phases = [g.op("Slice", part, [first], [1 << 40], [3], [2]) for first in (0, 1) for part in rows]
    return g.conv(swish(g, g.conv(g.op("Concat", *phases, axis=1), 12, 8)), 8, 5)


def shuffled(g):
    x = g.op("Relu", g.conv(g.input(1, 3, 6, 6), 3, 12))
    x = g.op("Reshape", g.op("Transpose", g.op("Reshape", x, [1, 2, 6, 6, 6]), perm=[0, 2, 1, 3, 4]), [1, 12, 6, 6])
    x = g.op("AveragePool", g.conv(x, 12, 6, group=3, dilations=[2, 1]), kernel_shape=[2, 2])
    return g.op("MatMul", g.op("Flatten", x), g.weight(90, 7))


def padded_means(g):
    x = g.op("Relu", g.conv(g.input(1, 3, 6, 6), 3, 8))
    means = [g.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=counts) for counts in (0, 1)]
    return g.conv(g.op("Concat", *means, axis=1), 16, 4), x


def tokens(g):
    x = g.last(g.conv(g.input(1, 3, 8, 8), 3, 16, (2, 2), strides=[2, 2], pads=[0] * 4))
    normed = g.op("LayerNormalization", x, g.weight(16), g.weight(16))
    wide = g.op("Relu", g.op("Add", g.op("MatMul", normed, g.weight(16, 32)), g.weight(32)))
    return g.op("Add", g.op("MatMul", wide, g.weight(32, 16)), x)


def byte_input(g):
    x = g.op("Div", g.op("Cast", g.input(1, 8, 6, 3, dtype="uint8"), to=onnx.TensorProto.FLOAT), 255.0)
    return g.conv(g.op("Relu", g.conv(g.op("Transpose", x, perm=[0, 3, 1, 2]), 3, 8)), 8, 4)


def half_ports(g):
    x = g.op("Cast", g.input(1, 3, 8, 6, dtype="float16"), to=onnx.TensorProto.FLOAT)
    return g.op("Cast", g.conv(g.op("Relu", g.conv(x, 3, 8)), 8, 4), to=onnx.TensorProto.FLOAT16)
