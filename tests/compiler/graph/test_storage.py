"""Which tensors a float16 job stores in half."""

import numpy as np
import onnx
import pytest

from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.partition import partition
from tunefarm.compiler.graph.storage import narrow_formats
from tunefarm.core.precision import FLOAT16


def halves(g, *outputs, kept=()):
    return set(narrow_formats(*partition(Network(g.model(*outputs).onnx), "float16", kept)))


def weights(g, result):
    return next(node.input[1] for node in g.nodes if node.output[0] == result)


def test_all_is_half_up_to_the_last_layer_and_a_kept_tensor_keeps_its_readers_weights():
    g = Graph()
    first = g.conv(g.input(1, 3, 8, 8), 3, 8)
    last = g.conv(first, 8, 8)
    boxes = g.op("Exp", g.op("Reshape", last, [1, 8, 64]))
    assert halves(g, boxes) == {first, weights(g, first), weights(g, last)}
    assert halves(g, boxes, kept=[first]) == {weights(g, first)}


@pytest.mark.parametrize("mean", ["Conv", "MatMul"])
def test_the_mean_of_a_box_distribution_is_decoding(mean):
    g = Graph()
    logits = g.conv(g.input(1, 3, 4, 16), 3, 16)
    shares = g.op("Softmax", g.op("Mul", logits, 2.0), axis=1)
    box = g.conv(shares, 16, 1, (1, 1)) if mean == "Conv" else g.op("MatMul", shares, np.arange(16.0)[:, None])
    assert halves(g, box) == {weights(g, logits)}


def test_both_sides_of_an_inner_softmax_stay_float32():
    g = Graph()
    x = g.conv(g.input(1, 3, 8, 8), 3, 8)
    logits = g.conv(x, 8, 8)
    shares = g.op("Softmax", logits)
    weighted = g.op("Mul", shares, x)
    assert halves(g, g.conv(weighted, 8, 8)) & {x, logits, shares, weighted} == {x, weighted}


def test_the_sums_of_a_spelt_out_norm_stay_float32():
    g = Graph()
    x = g.conv(g.input(1, 3, 8, 8), 3, 8)
    squares = g.op("Mul", x, x)
    variance = g.op("Add", g.op("GlobalAveragePool", squares), 1e-5)
    normed = g.op("Div", x, g.op("Sqrt", variance))
    assert halves(g, g.conv(normed, 8, 8)) & {x, squares, variance, normed} == {x, normed}


def test_a_half_output_shares_no_bytes_with_a_float32_one():
    g = Graph()
    y = g.conv(g.input(1, 3, 8, 8), 3, 8)
    flat, half = g.op("Flatten", y), g.op("Cast", y, to=onnx.TensorProto.FLOAT16)
    assert narrow_formats(*partition(Network(g.model(flat, half).onnx))) == {half: FLOAT16}
