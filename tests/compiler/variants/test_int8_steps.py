"""A CPU's steps from sums to codes, against float64."""

import numpy as np
import pytest
import scipy.special
import tvm
from tvm import tirx

from tests.compiler.devices import CPUS, HOST
from tests.compiler.variants.stand_ins import constant, task_of
from tunefarm.compiler.binary.codegen import target_for
from tunefarm.compiler.graph.check_inputs import task_inputs
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.int8_examples import Int8Graph
from tunefarm.compiler.graph.partition import find_tasks
from tunefarm.compiler.reference import checks_of
from tunefarm.compiler.variants.registry import kernel_for
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.arrays import make
from tunefarm.core.operands import TensorType
from tunefarm.core.runner import Check, Expected

ACTIVATIONS = {
    "silu": (lambda g, x: g.swish(x), lambda x: x * scipy.special.expit(x)),
    "sigmoid": (lambda g, x: g.op("Sigmoid", x), scipy.special.expit),
    "mish": (
        lambda g, x: g.op("Mul", g.op("Tanh", g.op("Softplus", x)), x),
        lambda x: x * np.tanh(np.logaddexp(0, x)),
    ),
    "gelu": (lambda g, x: g.op("Gelu", x), lambda x: x * scipy.special.ndtr(x)),
    "tanh gelu": (
        lambda g, x: g.op("Gelu", x, approximate="tanh"),
        lambda x: x * scipy.special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
    ),
    "relu6": (lambda g, x: g.op("Clip", x, 0.0, 6.0), lambda x: np.clip(x, 0, 6)),
}
SPANS = [(-12, 0), (-3, 0.01), (-1, 1), (-8, 8), (-100, 300), (2, 9), (-0.01, 0.01), (-6, -2)]
"""Of each channel's values. Its codes span what the activation makes of them, and zero."""
NARROWEST = {"gelu": 0.17}
"""Its error is not a relative one. This is the range of a channel whose values are all negative."""
EXTREMES = [-3e38, -1e20, -1e9, -1e4, -89, 89, 1e4, 1e9, 1e20, 3e38, np.inf]
on_each_vector_unit = pytest.mark.parametrize("board", ["sse", "avx2", "avx512", "neon"], indirect=True)


@pytest.mark.parametrize(("name", "device"), [*((name, HOST) for name in ACTIVATIONS), ("silu", CPUS["sse"])])
def test_an_activation_is_within_hundredths_of_a_code_and_saturates(name, device):
    nodes, function = ACTIVATIONS[name]
    inside = np.stack([np.linspace(*span, 20_000) for span in SPANS], axis=1)
    values = np.concatenate([inside, np.repeat(EXTREMES, len(SPANS)).reshape(-1, len(SPANS))]).astype(np.float32)
    lowest = function(inside).min(0, initial=0)
    width = function(inside).max(0, initial=0) - lowest
    factor = (255 / np.maximum(width, NARROWEST.get(name, 0.001))).astype(np.float32)
    zero = (-128 - lowest * factor).astype(np.float32)
    g = Int8Graph(opset=20)
    task = find_tasks(g.model(g.stored(nodes(g, g.image(1, len(SPANS), 1, len(values))), len(SPANS))), "int8")[0]
    kernel = tirx.build(kernel_for(task, space_for(task, device).default(), device).scheduled().mod, target_for(device))
    codes = tvm.runtime.tensor(np.zeros(values.size, np.int8))
    kernel(*(tvm.runtime.tensor(each.ravel()) for each in (values, factor, zero)), codes)
    wanted = np.clip(function(values.astype(np.float64)) * factor + zero, -128, 127)
    assert np.abs(codes.numpy().reshape(values.shape) - wanted).max() < 0.5 + 0.05


def _rescaled(g):
    x = g.values(g.codes(1, 37, 3, 7), 37)
    return g.quantised(g.op("Add", g.values(g.quantised(x, 37), 37), x), 37)


@on_each_vector_unit
@pytest.mark.parametrize(("inner", "outer"), [(0.5, 0.25), (1e30, 1e30)], ids=["ties", "huge"])
def test_codes_are_rounded_to_even_and_saturated(board, inner, outer):
    task = task_of(_rescaled)
    definition = definition_of(task)
    inputs = task_inputs(definition)
    for step, factor in zip((step for step in definition.steps if step.op != "Add"), (1, inner, 1, outer), strict=True):
        inputs |= {
            name: constant(inputs[name], value) for name, value in zip(step.inputs[1:], (factor, 0), strict=True)
        }
    x = make(inputs[definition.result]).astype(np.float64)
    codes = np.rint(np.clip((np.rint(np.clip(x * inner, -128, 127)) + x) * outer, -128, 127)).astype(np.int8)
    check = Check(inputs, (TensorType((codes.size,), "int8"),), (Expected(codes.tobytes()),), 0, "int8")
    assert board.error(task, space_for(task, board.device).default(), check) == 0


@on_each_vector_unit
def test_steps_that_fold_and_steps_that_do_not_are_right_together(board):
    def nodes(g):
        x = g.op("HardSwish", g.op("Clip", g.layer(g.codes(1, 8, 5, 7), 8, 43, (1, 1)), -2.0, 3.0))
        return g.quantised(g.op("Relu", g.op("Add", g.swish(x), g.values(g.codes(1, 43, 5, 7), 43))), 43)

    task = task_of(nodes)
    check = checks_of(task).varied
    assert board.error(task, space_for(task, board.device).default(), check) <= check.tolerance
