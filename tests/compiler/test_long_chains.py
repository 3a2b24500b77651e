"""A kernel's size, and so its build time, grows in proportion to the chain of steps that is fused into it."""

import pytest
import tvm_ffi
from tvm import tirx

from tests.compiler import board
from tests.compiler.devices import HOST, SIMULATED_NANO
from tests.compiler.simulated import errors_of_defaults
from tunefarm.compiler.build import build_candidate
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.merges import with_merges
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.partition import partition
from tunefarm.compiler.reference import checks_of
from tunefarm.compiler.variants.registry import kernel_for
from tunefarm.compiler.variants.space import space_for
from tunefarm.device.onboard.native import open_runtime
from tunefarm.target.runtime import runtime_library

ACTIVATIONS = {
    "silu": lambda g, x: g.op("Mul", x, g.op("Sigmoid", x)),
    "square": lambda g, x: g.op("Mul", x, x),
    "diamond": lambda g, x: g.op("Sub", x, g.op("Relu", x)),
    "hard swish": lambda g, x: g.op("HardSwish", x),
    "tanh": lambda g, x: g.op("Tanh", x),
    "mish": lambda g, x: g.op("Mish", x),
}
KERNELS = {
    "epilogue": lambda g, chain: chain(g.conv(g.input(1, 3, 6, 16), 3, 8)),
    "plain": lambda g, chain: g.last(chain(g.image(1, 8, 5, 7))),
    "prologue": lambda g, chain: g.conv(chain(g.image(1, 8, 5, 7)), 8, 8, (1, 1)),
    "generic": lambda g, chain: chain(g.input(5, 1, 19)),
}


def task_of(kernel, *activations):
    g = Graph()

    def chain(x):
        for name in activations:
            x = ACTIVATIONS[name](g, x)
        return x

    (task,), _ = with_merges(*partition(Network(g.model(KERNELS[kernel](g, chain)).onnx)), wanted=bool)
    return task


def written_out_size(task, device):
    """How many values the kernel's stores read, once each name is replaced by its expression, as TVM does."""
    sizes = {}

    def size_of(expression):
        parts = []

        def let(named):
            sizes[named.var] = size_of(named.value)
            parts.append(size_of(named.body))
            return tvm_ffi.WalkResult.SKIP

        callbacks = [(tirx.Let, let), (tirx.Var, lambda name: parts.append(sizes.get(name, 1)))]
        tvm_ffi.structural_walk(expression, callbacks, order="pre")
        return sum(parts)

    stored = []
    tvm_ffi.structural_walk(
        kernel_for(task, space_for(task, device).default(), device).scheduled().mod["main"].body,
        [
            (tirx.Bind, lambda bind: sizes.update({bind.var: size_of(bind.value)})),
            (tirx.BufferStore, lambda store: stored.append(size_of(store.value))),
        ],
    )
    return sum(stored)


@pytest.mark.parametrize("device", [HOST, SIMULATED_NANO], ids=["cpu", "gpu"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_code_does_not_multiply_with_each_step(kernel, device):
    for name in ACTIVATIONS:
        short, long = (written_out_size(task_of(kernel, *[name] * count), device) for count in (3, 7))
        assert long < 5 * short, name


def test_long_chains_are_right(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFARM_CUDA_PATH", "")
    tasks = [task_of(kernel, "silu", "mish", "silu", "hard swish", "silu", "square", "silu") for kernel in KERNELS]
    assert max(errors_of_defaults(tasks, tmp_path)) < 1e-4
    (tmp_path / "host.so").write_bytes(runtime_library(HOST.cpu))
    runtime = open_runtime(str(tmp_path / "host.so"))
    for task in tasks:
        built = build_candidate(task, space_for(task, HOST).default(), HOST)
        assert board.error_of(runtime, built, checks_of(task).varied) < 1e-4, task.name
