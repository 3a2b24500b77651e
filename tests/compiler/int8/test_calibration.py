"""Calibrating a float model, and rewriting it as a quantised one."""

import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import pytest
import safetensors.numpy

from tests.compiler.graphs import mobile_blocks, nested_concats, shared_views
from tests.compiler.int8 import float_models as models
from tests.compiler.int8.float_models import error_of, made, outputs_of, samples_for, with_constants
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.partition import partition
from tunefarm.compiler.int8.calibration import Calibration
from tunefarm.compiler.int8.recipe import calibrate, quantised_blindly
from tunefarm.compiler.int8.rewrite import layer_of, quantised
from tunefarm.compiler.int8.structure import Structure
from tunefarm.core.ends import Ends, Preprocessing
from tunefarm.core.errors import InputError

BUILDS = [
    nested_concats,
    mobile_blocks,
    shared_views,
    models.residual_classifier,
    models.focus,
    models.shuffled,
    models.padded_means,
    models.tokens,
    models.byte_input,
    models.half_ports,
]


def kernels_of(model, precision="int8"):
    tasks, plan = partition(Network(model.onnx), precision)
    definitions = {task.workload: definition_of(task) for task in tasks}
    return [definitions[call.workload] for call in plan.calls]


@pytest.mark.parametrize("build", BUILDS)
def test_a_quantised_model_is_close_to_the_float_one_whichever_layer_is_kept(build):
    model = made(build)
    *samples, other = samples_for(model, 25)
    calibration = calibrate(model, samples)
    layers = set(Structure(model).layers)
    for kept in (set(), *({name} for name in layers)):
        result = quantised(model, calibration, kept)
        onnx.checker.check_model(result.onnx)
        integer = [node for node in Network(result.onnx).nodes if node.op.startswith("Integer")]
        assert {layer_of(node.outputs[0]) for node in integer} == layers - kept
        assert error_of(result, model, other) < 0.06
        assert kernels_of(result)
    assert error_of(quantised(model, calibration, layers), model, other) < 1e-5


@pytest.mark.parametrize("build", [nested_concats, mobile_blocks, models.residual_classifier])
def test_tensors_stay_codes_so_only_the_input_needs_a_kernel_more(build):
    model = made(build)
    first, *rest = kernels_of(quantised_blindly(model))
    assert [node.op for node in first.nodes] == ["Quantise"]
    assert len(rest) == len(kernels_of(model, "float32"))
    in_float = [each.outputs[0].shape for each in rest if each.outputs[0].stored_as != "int8"]
    gates = [(1, 32, 1, 1)] * (build is mobile_blocks)
    network = Network(model.onnx)
    assert sorted(in_float) == sorted([*gates, *map(network.shape, network.outputs)])


def test_a_focus_stem_is_one_convolution():
    _, stem, _ = kernels_of(quantised_blindly(made(models.focus)))
    assert (stem.operator.window.kernel, stem.operator.window.stride) == ((6, 6), (2, 2))


def test_a_norm_writes_its_own_codes():
    kernels = kernels_of(quantised_blindly(made(models.tokens)))
    assert ["LayerNormalization", "Quantise"] in [[node.op for node in each.nodes] for each in kernels]


@pytest.mark.parametrize("build", [models.byte_input, models.half_ports])
def test_inputs_and_outputs_keep_their_names_and_types(build):
    model = made(build)
    before, after = (Network(each.onnx) for each in (model, quantised_blindly(model)))
    assert (after.inputs, after.outputs, after.half_ports) == (before.inputs, before.outputs, before.half_ports)
    assert all(after.port(name) == before.port(name) for name in (*before.inputs, *before.outputs))


@pytest.mark.parametrize("build", [mobile_blocks, models.tokens])
def test_the_tasks_depend_on_no_weight_and_no_sample(build):
    retrained = made(build, seed=1)
    vanished = with_constants(retrained, lambda values: values * 0)
    results = [quantised_blindly(made(build)), quantised_blindly(vanished)]
    results.append(quantised(retrained, calibrate(retrained, samples_for(retrained))))
    assert len({tuple(each.workload for each in kernels_of(result)) for result in results}) == 1


def test_a_pictures_bytes_are_codes_exactly_however_dim_the_samples():
    picture = Preprocessing("input0", mean=(0.485, 0.5, 0.406), std=(0.229, 0.5, 0.225))
    model = replace(made(models.focus), ends=Ends(picture))
    dim = [{"input0": sample["input0"] / 10} for sample in samples_for(model)]
    step, zero = calibrate(model, dim).grids["input0"]
    values = (np.arange(256)[:, None] / 255 - picture.mean) / picture.std
    assert np.abs(values / step + zero - np.arange(-128, 128)[:, None]).max() < 1e-3


def test_channels_of_very_different_sizes_each_keep_their_precision():
    def build(g):
        sizes = np.logspace(-3, 3, 8).reshape(8, 1, 1)
        x = g.op("Mul", g.conv(g.input(1, 3, 8, 8), 3, 8), sizes)
        weights = g.random.normal(size=(8, 1, 3, 3)) / sizes[..., None]
        return g.conv(g.op("Conv", x, weights, group=8, pads=[1] * 4), 8, 4)

    model = made(build)
    *samples, other = samples_for(model)
    assert error_of(quantised(model, calibrate(model, samples)), model, other) < 0.04


def test_dead_and_constant_channels_and_empty_filters_do_no_harm():
    def build(g):
        weights = g.random.normal(size=(8, 3, 1, 1))
        weights[:3] = 0
        x = g.op("Relu", g.op("Conv", g.input(1, 3, 8, 8), weights, [0.0, -1, 5, 1, 1, 1, 1, 1]))
        mixing = g.random.normal(size=(4, 8, 1, 1))
        mixing[0] = 0
        mixing[1:, 1] = 1e6
        return g.op("Conv", x, mixing)

    model = made(build)
    *samples, other = samples_for(model)
    assert error_of(quantised(model, calibrate(model, samples)), model, other) < 0.01


def test_a_channel_that_was_silent_in_the_samples_still_passes_values_and_larger_ones_saturate():
    model = made(lambda g: g.op("Conv", g.input(1, 4, 8, 8), np.ones((1, 4, 1, 1))))
    samples = samples_for(model)
    for sample in samples:
        sample["input0"][:, 0] = 0
    result = quantised(model, calibrate(model, samples))
    assert error_of(result, model, samples_for(model, seed=1)[0]) < 0.02
    (beyond,) = outputs_of(result, {"input0": np.full((1, 4, 8, 8), 1e6, np.float32)})
    assert 3.8 < beyond.min() <= beyond.max() < 6


def test_weights_are_rounded_so_that_their_errors_cancel_on_inputs_that_are_alike():
    model = made(lambda g: g.conv(g.input(1, 16, 12, 12), 16, 32, pads=[0] * 4))
    rng = np.random.default_rng(0)
    samples = [{"input0": np.float32(rng.normal() + 0.05 * rng.normal(size=(1, 16, 12, 12)))} for _ in range(16)]
    calibration = calibrate(model, samples)
    ((codes, scale, _),) = calibration.weights.values()
    exact = Network(model.onnx).constants["constant0"] * calibration.grids["input0"].step[:, None, None]
    exact /= scale[:, None, None, None]
    ours, nearest = (np.abs((each - exact).sum((1, 2, 3))).mean() for each in (codes, np.rint(exact)))
    assert ours < nearest / 3


def test_a_calibration_survives_its_file_and_refuses_what_it_does_not_fit():
    model = made(mobile_blocks)
    calibration = calibrate(model, samples_for(model))
    data = calibration.to_bytes()
    assert quantised(model, Calibration.from_bytes(data)).onnx == quantised(model, calibration).onnx
    for other in (made(mobile_blocks, seed=1), made(nested_concats)):
        with pytest.raises(InputError, match="made for other weights"):
            quantised(other, calibration)
    with pytest.raises(InputError, match="damaged"):
        Calibration.from_bytes(data[:-9])
    with pytest.raises(InputError, match="format 2"):
        Calibration.from_bytes(safetensors.numpy.save({"format": np.array([2])}))


def test_a_model_that_overflows_in_float32_is_refused():
    model = made(lambda g: g.conv(g.op("Exp", g.op("Mul", g.input(1, 3, 4, 4), 1e3)), 3, 4))
    with pytest.raises(InputError, match="infinite or NaN even in float32"):
        calibrate(model, samples_for(model))


class Stream:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __iter__(self):
        rng = np.random.default_rng(0)
        return ({"input0": rng.random((1, 3, 64, 64), np.float32)} for _ in range(self.count))


def test_more_samples_take_no_more_memory():
    model = made(lambda g: g.conv(g.conv(g.input(1, 3, 64, 64), 3, 8), 8, 4))
    peaks = []
    for count in (5, 100):
        tracemalloc.start()
        calibrate(model, Stream(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
