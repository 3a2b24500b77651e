import numpy as np
import pytest

from tests.compiler.graphs import mobile_blocks
from tunefarm.compiler.bundle.seeded import seeded_model
from tunefarm.compiler.graph.check_inputs import model_inputs
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.merges import with_merges
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.partition import partition
from tunefarm.compiler.reference import model_outputs
from tunefarm.core.arrays import make


def seeded(build, seed=0, merged=False):
    g = Graph(seed)
    model = g.model(*build(g))
    network = Network(model.onnx)
    tasks, plan = with_merges(*partition(network), wanted=lambda _: merged)
    plan = plan.taking({task.workload for task in tasks})
    stand_in, stand_ins_network = seeded_model(model, network, plan, tasks)
    assert model.has_weights and not stand_in.has_weights
    assert partition(stand_ins_network)[1] == partition(network)[1]
    return stand_in, stand_ins_network


def respelt_and_quantised(g):
    x = g.op("ConvTranspose", g.input(1, 4, 6, 6), g.weight(4, 1, 2, 2), g.weight(1), strides=[2, 2])
    x = g.op("Clip", g.op("Pad", x, np.array([0, 0, 1, 1, 0, 0, 1, 1]), np.float32(0)), g.random.uniform(-2, -1), 6.5)
    whole = g.constant(g.random.integers(-99, 99, (14, 14), np.int8))
    return (g.op("MatMul", x, g.op("DequantizeLinear", whole, np.float32(0.5))),)


@pytest.mark.parametrize("build", [mobile_blocks, respelt_and_quantised])
def test_it_is_the_same_whatever_the_weights_and_the_merges(build):
    assert seeded(build, seed=1)[0] == seeded(build, seed=2, merged=True)[0]


def test_sums_of_products_of_results_stay_far_inside_float16():
    def linear_attention(g):
        x = g.input(1, 4096, 32)
        query, key, value = (g.op("Relu", g.op("MatMul", x, g.weight(32, 32))) for _ in range(3))
        return (g.op("MatMul", query, g.op("MatMul", g.op("Transpose", key, perm=[0, 2, 1]), value)),)

    model, network = seeded(linear_attention)
    (output,) = model_outputs(model, {name: make(operand) for name, operand in model_inputs(network).items()}).values()
    assert 0 < output.max() < 4096


def test_a_deep_residual_network_neither_overflows_nor_forgets_its_input():
    def deep(g):
        x = g.input(1, 8, 6, 6)
        for _ in range(60):
            x = g.op("Add", x, g.op("Conv", g.op("Relu", x), g.weight(8, 8, 3, 3), g.weight(8), pads=[1] * 4))
        return (x,)

    model, network = seeded(deep)
    inputs = {name: make(operand) for name, operand in model_inputs(network).items()}
    (output,) = model_outputs(model, inputs).values()
    (other,) = model_outputs(model, {name: 1 - values for name, values in inputs.items()}).values()
    assert np.abs(output).max() < 100 and np.abs(output - other).max() > 0.01 * np.abs(output).max()
