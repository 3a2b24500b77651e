"""A self-test allows for choices that the last bit of a sum can flip, and still catches a wrong model."""

import numpy as np

from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.reference import selftest_of
from tunefarm.core.arrays import mean_error
from tunefarm.device.onboard import tensors
from tunefarm.farm.tuning.pairing import wrong_output


def test_a_flipped_step_passes_in_a_quantised_model_and_a_wrong_layer_does_not():
    g = Graph()
    plain = g.conv(g.input(1, 3, 40, 40), 3, 8)
    stepped = g.op("DequantizeLinear", g.op("QuantizeLinear", plain, 0.02, np.int8(0)), 0.02, np.int8(0))
    model = g.model(plain, stepped)
    test = selftest_of(model, Network(model.onnx))
    assert (list(test.rounding), test.caution) == ([stepped], None)
    flipped = test.outputs[stepped].copy()
    flipped.flat[7] += 0.02
    assert wrong_output(test, {**test.outputs, stepped: flipped}) is None
    assert stepped in wrong_output(test, {**test.outputs, stepped: flipped * 1.02})


def test_near_ties_may_swap_the_rows_of_a_ranking():
    g = Graph()
    rows = g.op("Reshape", g.conv(g.input(1, 3, 20, 20), 3, 5), [400, 5])
    best = g.op("Gather", rows, g.node("TopK", 2, g.op("Gather", rows, 0, axis=1), [30])[1])
    model = g.model(best)
    test = selftest_of(model, Network(model.onnx))
    right, typical = test.outputs[best], test.rounding[best].typical
    swapped, wrong = right[[1, 0, *range(2, 30)]], right + 0.1
    assert wrong_output(test, {best: swapped}) is None
    assert best in wrong_output(test, {best: wrong})
    on_board = [tensors.Tensor(each.shape, "float32", each.tobytes()) for each in (swapped, right)]
    assert tensors.mean_error(*on_board, typical, unordered=True) == 0 < mean_error(swapped, right, typical)


def test_a_choice_among_exact_values_is_held_to_the_tolerance():
    g = Graph()
    model = g.model(*g.node("TopK", 2, g.op("Relu", g.input(50)), [5]))
    assert not selftest_of(model, Network(model.onnx)).rounding


def test_an_output_that_magnifies_the_last_bit_gets_a_limit_of_its_own():
    g = Graph()
    plain = g.conv(g.input(1, 3, 40, 40), 3, 8)
    touchy = g.op("Sin", g.op("Mul", plain, 1000.0))
    model = g.model(plain, touchy)
    test = selftest_of(model, Network(model.onnx))
    assert list(test.rounding) == [touchy]
    assert wrong_output(test, {**test.outputs, touchy: np.sin(1000 * (test.outputs[plain] + 3e-6))}) is None
    assert touchy in wrong_output(test, {**test.outputs, touchy: np.roll(test.outputs[touchy], 1)})


def test_a_model_with_a_scalar_input_is_held_to_the_tolerance():
    g = Graph()
    model = g.model(g.op("Mul", g.input(50), g.input()))
    assert not selftest_of(model, Network(model.onnx)).rounding
