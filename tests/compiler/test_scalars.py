"""Trained constants with one element are arguments of their kernels, and those of known formulas are compiled in."""

import math

import numpy as np
import pytest

from tests.compiler.simulated import errors_of_defaults
from tests.device.runtime.bundles import HOST, bundle_of_model, run_py
from tunefarm.compiler.build import check_generic
from tunefarm.compiler.graph.counterparts import former_workloads
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.partition import find_tasks, partition
from tunefarm.farm.jobs.shared_history import SharedHistory, SharedTrial


def conv(g, filters=8):
    return g.conv(g.input(1, 3, 6, 7), 3, filters)


def attention(g, scale, temperature):
    scores = g.op("MatMul", g.op("Mul", g.input(2, 9, 6), scale), g.input(2, 6, 9))
    return g.op("MatMul", g.op("Softmax", g.op("Div", scores, temperature)), g.input(2, 9, 5))


def gem_pool(g, power, gain):
    raised = g.op("Pow", g.op("Clip", g.input(4, 30), 1e-6), power)
    return g.op("Mul", g.op("ReduceMean", raised, [1]), gain)


LEARNED = {
    "scale and shift": lambda g, a, b: g.op("Add", g.op("Mul", g.op("Relu", conv(g)), a), b),
    "slope and limit": lambda g, a, b: g.op("Min", g.op("PRelu", conv(g), a), b),
    "one filter": lambda g, a, b: g.op("Sub", g.op("MatMul", g.op("Mul", g.input(3, 9), a), g.weight(9, 1)), b),
    "fused sums": lambda g, a, b: g.op("Add", g.op("Mul", a, g.input(1, 4, 3, 5)), g.op("Mul", b, g.input(1, 4, 3, 5))),
    "attention": attention,
    "generic": lambda g, a, b: g.op("Div", g.op("Sub", g.op("Transpose", g.input(4, 30)), a), b),
    "power": gem_pool,
}


def model_of(names, first, second):
    """As an exporter does, it stores equal values once."""
    g = Graph()
    constants = {value: g.constant(value) for value in (first, second)}
    return g.model(*(LEARNED[name](g, constants[first], constants[second]) for name in names))


@pytest.mark.parametrize("name", LEARNED)
def test_retrained_scalars_need_no_other_task(name):
    tasks = find_tasks(model_of([name], 0.37, 1.21))
    for values in ((0.9, 0.9), (1.0, 1.0), (0.0, 1.0), (1.0, 4.0)):
        assert find_tasks(model_of([name], *values)) == tasks, values


def test_they_are_right_on_a_cpu_and_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFARM_CUDA_PATH", "")
    model = model_of(LEARNED, 0.37, 1.21)
    run_py(bundle_of_model(tmp_path / "bundle", model, HOST), "--selftest")
    tasks = find_tasks(model)
    assert any(task.name.startswith("attention") for task in tasks)
    assert max(errors_of_defaults(tasks, tmp_path)) < 2e-5
    for task in (task for task in tasks if definition_of(task).origin):
        check_generic(task)


def test_a_new_calibration_needs_no_other_task():
    def quantised(step, zero):
        g = Graph()
        levels = g.op("QuantizeLinear", g.input(1, 2, 5, 5), step, np.uint8(zero))
        weights = (np.full((3, 2, 1, 1), zero // 2, "int8"), step, np.int8(0))
        levels = g.op("QLinearConv", levels, step, np.uint8(zero), *weights, step, np.uint8(9), np.int32([1, 2, zero]))
        return find_tasks(g.model(g.op("DequantizeLinear", levels, step, np.uint8(zero))))

    assert quantised(0.02, 128) == quantised(0.031, 0)


def hard_swish(g, x):
    return g.op("Div", g.op("Mul", x, g.op("Clip", g.op("Add", x, 3.0), 0.0, 6.0)), 6.0)


def gelu(g, x):
    return g.op("Mul", g.op("Mul", x, g.op("Add", g.op("Erf", g.op("Div", x, math.sqrt(2))), 1.0)), 0.5)


@pytest.mark.parametrize(
    "formula",
    [
        lambda g: g.op("Clip", conv(g), 0.0, 6.0),
        lambda g: hard_swish(g, conv(g)),
        lambda g: gelu(g, conv(g)),
        lambda g: attention(g, 6**-0.25, 6**0.25),
        lambda g: g.op("Concat", g.op("Div", g.op("Add", x := g.input(2, 9), x), 2.0), x, axis=0),
    ],
    ids=["relu6", "hard swish", "gelu", "attention", "centres"],
)
def test_a_formula_keeps_the_hash_that_it_has_always_had(formula):
    g = Graph()
    network = Network(g.model(formula(g)).onnx)
    assert partition(network) == partition(network, scalars=())


def test_a_history_with_scalars_compiled_in_serves_todays_tasks():
    network = Network(model_of(LEARNED, 0.37, 1.21).onnx)
    former, today = (partition(network, scalars=scalars)[0] for scalars in ((), None))
    trials = {task.workload: [SharedTrial(variant=task.name, knobs={}, latency_ms=1)] for task in former}
    renamed = SharedHistory(trials=trials).renamed(former_workloads(network, "float32", ()))
    assert former != today
    assert {workload: one.variant for workload, (one,) in renamed.trials.items()} == {
        task.workload: task.name for task in today
    }
