"""Our own operators against ONNX Runtime, and a sample of the ONNX standard's cases from file to bundle."""

import pytest

from benchmarks import onnx_cases
from tests.compiler.operators.nodes import NODES, model_of
from tests.compiler.simulated import errors_of_defaults
from tunefarm.compiler.build import check_generic
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.partition import find_tasks, partition
from tunefarm.core.errors import InputError


@pytest.mark.parametrize("name", NODES)
def test_an_operator_passes_its_checks_in_silence(name, capfd):
    (task,) = find_tasks(model_of(name))
    check_generic(task)
    assert capfd.readouterr() == ("", "")


def in_half(name):
    network = Network(model_of(name).onnx)
    network.half_ports = frozenset((*network.inputs, *network.outputs))
    return partition(network, "float16")[0][0]


def test_on_a_simulated_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFARM_CUDA_PATH", "")
    tasks = [find_tasks(model_of(name))[0] for name in ("antialiased", "top k", "running sum", "scatter", "remainder")]
    tasks.append(in_half("linear, odd"))
    errors = errors_of_defaults(tasks, tmp_path)
    assert max(errors[:-1]) < 2e-5
    assert errors[-1] < 2e-3


def test_a_sample_of_the_standards_cases():
    names = "resize_upsample_sizes_nearest_not_larger|onehot_negative_indices|mod_float_edge_cases_fmod_0_float32"
    counted, _ = onnx_cases.cases(f"^test_({names}|celu|isinf_negative)$")
    assert [onnx_cases.outcome(case) for case in counted] == [("right", "")] * 5


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (lambda g, x: g.op("Det", x), "its matrices have more than 5 rows"),
        (lambda g, x: g.op("DFT", g.op("Reshape", x, [4, 64, 1])), "tunefarm has no kernel for this operator"),
        (
            lambda g, x: g.op("MaxPool", g.op("Reshape", x, [1, 1, 4, 4, 4, 4]), kernel_shape=[2] * 4),
            r"tunefarm has no kernel for it with these attributes and inputs \(float32 1x1x4x4x4x4\)",
        ),
    ],
)
def test_a_refusal_is_in_our_words_and_its_cut_keeps_what_later_nodes_need(node, cause, capfd):
    g = Graph()
    x = g.input(1, 3, 8, 8)
    features, gain, other = g.conv(x, 3, 4), g.op("ReduceMax", x, keepdims=0), g.op("Neg", x)
    refused = node(g, features)
    read = g.nodes[-1].input[0]
    tasks = find_tasks(g.model(g.op("Mul", g.op("ReduceMin", refused), gain), other))
    (task,) = (task for task in tasks if task.name.startswith(refused[:3]))
    with pytest.raises(InputError, match=f"{refused[:-2]} .* compiled: {cause}. .* {read},{gain},{other} and"):
        check_generic(task)
    assert capfd.readouterr() == ("", "")


def test_swish_is_fused_into_its_convolution():
    g = Graph(opset=24)
    (task,) = find_tasks(g.model(g.op("Swish", g.conv(g.input(1, 3, 8, 8), 3, 4))))
    assert task.name.startswith("conv")
