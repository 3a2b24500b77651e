"""The check of a task that rounds to codes several times allows for near ties, and for little else."""

import numpy as np
import pytest

from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.int8_examples import Int8Graph
from tunefarm.compiler.graph.integers import DEQUANTISE, QUANTISE
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.partition import partition
from tunefarm.compiler.reference import checks_of
from tunefarm.core.arrays import make, relative_error


@pytest.fixture(scope="module")
def task():
    """A SiLU and a residual, as ONNX Runtime quantises them."""
    g = Int8Graph()

    def pair(x):
        return g.values(g.quantised(x, 16), 16)

    x = g.codes(1, 16, 40, 40)
    y = pair(g.layer(x, 16, 16, (1, 1)))
    gated = pair(g.op("Mul", y, pair(g.op("Sigmoid", y))))
    network = Network(g.model(g.stored(g.op("Add", gated, g.values(x, 16)), 16)).onnx)
    network.code_inputs = frozenset(g.code_inputs)
    (found,), _ = partition(network, "int8")
    return found


def share_of_tolerance(task, **changes):
    """The error of the task in numpy, with some of its steps changed."""
    definition, check = definition_of(task), checks_of(task)[0]
    steps = {
        DEQUANTISE: lambda x, scale, offset: x * scale + offset,
        QUANTISE: lambda x, factor, zero: np.rint(np.clip(x * factor + zero, -128, 127)),
        "IntegerConv": lambda x, weights: x @ np.rint(weights).clip(-128, 127).reshape(16, 16).T,
        "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "Mul": np.multiply,
        "Add": np.add,
    }
    values = {name: make(operand).astype("float64").reshape(-1, 16) for name, operand in check.inputs.items()}
    for node in definition.nodes:
        step = steps[node.op] if node is definition.nodes[-1] else (steps | changes)[node.op]
        values[node.outputs[0]] = step(*(values[name] for name in node.inputs))
    expected = np.frombuffer(check.expected[0].data, "int8")
    return relative_error(values[definition.outputs[0].name], expected) / check.tolerance


@pytest.mark.parametrize("error", [0, 5e-4, -5e-4])
def test_a_kernel_whose_sigmoid_is_as_rough_as_a_gpus_passes(task, error):
    assert share_of_tolerance(task, Sigmoid=lambda x: (1 + np.tanh(x / 2) * (1 + error)) / 2) <= 1


@pytest.mark.parametrize("error", [-0.02, 0.02])
def test_a_kernel_that_breaks_near_ties_otherwise_passes(task, error):
    def quantise(x, factor, zero):
        return np.rint(np.clip(x * factor + zero + error, -128, 127))

    assert 0 < share_of_tolerance(task, Quantise=quantise) <= 1


@pytest.mark.parametrize(
    "mistake",
    [
        {QUANTISE: lambda x, factor, zero: np.rint(x * factor + zero)},
        {QUANTISE: lambda x, factor, zero: np.rint(np.clip(x * factor + zero[:, ::-1], -128, 127))},
        {DEQUANTISE: lambda x, scale, offset: x * scale[:, :1] + offset},
        {"Sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1)},
    ],
    ids=["no clamp", "another channel's zero", "one scale", "hard sigmoid"],
)
def test_a_wrong_kernel_fails(task, mistake):
    assert share_of_tolerance(task, **mistake) > 1
