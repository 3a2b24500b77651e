"""A quantised model's self-test passes flipped codes, and fails planted faults."""

from itertools import islice

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.farm.int8_jobs import picture
from tunefarm.compiler.bundle.seeded import seeded_model
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.integers import INTEGER_CONV, QUANTISE
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.partition import partition
from tunefarm.compiler.int8.recipe import calibrate, quantised_blindly
from tunefarm.compiler.int8.rewrite import quantised
from tunefarm.compiler.reference import model_outputs, selftest_of
from tunefarm.core.arrays import make, mean_error
from tunefarm.core.model import Model, ModelSpec
from tunefarm.device.onboard import Port, tensors
from tunefarm.farm.tuning.pairing import wrong_output
from tunefarm.models import load_model
from tunefarm.models.pictures import PictureFiles, picture_paths
from tunefarm.models.scenes import as_input, scenes


def deep_model(seed=0, depth=12, kept=()):
    g = Graph(seed)
    x = g.conv(g.input(1, 3, 16, 16), 3, 16)
    for _ in range(depth):
        wide = g.conv(x, 16, 16)
        x = g.op("Add", x, g.conv(g.op("Mul", wide, g.op("Sigmoid", wide)), 16, 16, (1, 1)))
    return quantised_blindly(g.model(g.conv(g.op("Relu", x), 16, 8)), kept)


def fault_with(model, test, changes):
    """What the test says of the model, once each function has changed the constant of that name."""
    proto = onnx.load_from_string(model.onnx)
    for tensor in (tensor for tensor in proto.graph.initializer if tensor.name in changes):
        values = changes[tensor.name](numpy_helper.to_array(tensor)).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    inputs = {name: make(operand) for name, operand in test.inputs.items()}
    return wrong_output(test, model_outputs(Model("changed", proto.SerializeToString(), True), inputs))


def assert_conclusive(model, padded_layer=None):
    network = Network(model.onnx)
    test = selftest_of(model, network, "int8")
    assert test.caution is None
    random = np.random.default_rng(7)
    zeros = [node.inputs[2] for node in network.nodes if node.op == QUANTISE]
    shifted = dict.fromkeys(zeros, lambda zero: zero + random.uniform(-0.04, 0.04, zero.shape))
    assert fault_with(model, test, shifted) is None
    layers = [node for node in network.nodes if node.op == INTEGER_CONV]
    wide = [node for node in layers if network.shape(node.inputs[1])[0] > 4]
    for layer in (wide[0], wide[len(wide) // 2], wide[-1]):
        assert fault_with(model, test, {layer.inputs[1]: lambda weights: np.roll(weights, 1, 0)})
    if padded_layer is not None:
        padded = [node for node in layers if len(node.inputs) == 3]
        assert fault_with(model, test, {padded[int(padded_layer * (len(padded) - 1))].inputs[2]: np.zeros_like})


def seeded(model):
    network = Network(model.onnx)
    tasks, plan = partition(network, "int8")
    stand_in, its_network = seeded_model(model, network, plan, tasks)
    assert partition(its_network, "int8")[1] == plan
    return stand_in


def test_flips_pass_and_wrong_layers_and_padding_fail():
    assert_conclusive(deep_model(), padded_layer=1)


def test_a_seeded_model_has_nothing_of_the_weights_or_the_calibration_and_still_shows_faults():
    stand_in = seeded(deep_model())
    assert stand_in == seeded(deep_model(seed=1))
    assert_conclusive(stand_in, padded_layer=1)


def test_seeded_models_that_keep_other_layers_have_the_same_inputs():
    """A stock server is sent nothing but a bundle's own, so two that take turns there must agree."""
    models = [seeded(deep_model(depth=1, kept=kept)) for kept in ((), ["conv0.0"])]
    first, second = (selftest_of(model, Network(model.onnx), "int8").inputs for model in models)
    assert first == second and models[0] != models[1]


def test_a_model_that_hides_its_first_layer_is_called_inconclusive():
    g = Graph()
    x = g.op("Relu", g.conv(g.input(1, 3, 8, 8), 3, 8))
    model = quantised_blindly(g.model(g.op("Conv", x, g.weight(4, 8, 1, 1), [1e5] * 4)))
    assert "whether the first layers are right" in selftest_of(model, Network(model.onnx), "int8").caution


def test_the_input_covers_the_range_that_was_calibrated():
    g = Graph()
    model = g.model(g.conv(g.input(1, 3, 24, 24), 3, 8))
    samples = [{"input0": picture(seed).transpose(2, 0, 1)[None].astype(np.float32)} for seed in range(4)]
    model = quantised(model, calibrate(model, samples))
    values = make(selftest_of(model, Network(model.onnx), "int8").inputs["input0"])
    assert -20 < values.min() < 40 and 200 < values.max() < 280


def test_the_worst_part_counts_on_the_host_and_on_a_board():
    wanted = np.ones(1003, np.float32)
    got = np.where(np.arange(1003) >= 902, 0.5, wanted).astype(np.float32)
    on_board = [tensors.Tensor((1003,), "float32", each.tobytes()) for each in (got, wanted)]
    assert mean_error(got, wanted, 1, part_values=100) == tensors.mean_error(*on_board, 1, part_values=100) == 0.5
    assert (
        mean_error(got, wanted, 1) == pytest.approx(tensors.mean_error(*on_board, 1)) == pytest.approx(0.159, abs=1e-3)
    )


@pytest.mark.parametrize(("name", "head"), [("yolox-nano.onnx", "yolox"), ("yolo-fastest-1.1.cfg", None)])
def test_it_is_conclusive_for_trained_detectors(real_models, name, head):
    model = load_model(ModelSpec(str(real_models / name), head=head))
    how = model.ends.picture
    port = Port(Network(model.onnx).shape(how.input), "float32")
    pictures = PictureFiles(real_models, picture_paths(real_models), how, port)
    inputs = [each.tensor for each in islice(pictures, 1)]
    inputs += [as_input(pixels, how, port) for name, pixels in scenes(*port.shape[2:]).items() if "photo" in name]
    assert_conclusive(quantised(model, calibrate(model, [{how.input: each} for each in inputs])), padded_layer=0.5)
