"""The short forms of benchmarks/cuda_compile.py and benchmarks/gpu_limits.py."""

import runpy
import sys

import pytest

from benchmarks import gpu_limits
from tests.conftest import ROOT, TOOLS, require
from tests.farm.conftest import network
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.partition import find_tasks
from tunefarm.core.tuning import Schedule


def test_cuda_10_2_takes_default_kernels_and_sampled_ones(with_cuda102, monkeypatch, capsys, tmp_path):
    (tmp_path / "net.cfg").write_text(network())
    monkeypatch.setattr(sys, "argv", ["cuda_compile.py", str(tmp_path / "net.cfg"), "--samples", "10"])
    status = runpy.run_path(str(ROOT / "benchmarks" / "cuda_compile.py"))["main"]()
    printed = capsys.readouterr().out
    assert status == 0 and "sampled candidates: 10 of 10 compiled" in printed, printed


@pytest.fixture
def _disassembler(with_cuda102, monkeypatch):
    program = TOOLS / "nvdisasm12" / "bin" / "nvdisasm"
    monkeypatch.setenv("NVDISASM", str(require(program.exists() and program, "CUDA 12's nvdisasm")))


@pytest.mark.parametrize(
    ("precision", "most_ms", "most_mb", "most_conflicts"), [("float32", 14.5, 140, 0.25), ("float16", 11, 40, 0.4)]
)
def test_yolov3_tinys_defaults_on_a_nano_stay_lean(_disassembler, precision, most_ms, most_mb, most_conflicts):
    """These are counts, not timings."""
    layers = list(gpu_limits.default_layers("yolov3-tiny", "jetson-nano", precision))
    assert sum(layer.task.calls * one.limit_ms for layer in layers for one in layer.kernels) <= most_ms
    assert sum(layer.task.calls * layer.weight_bytes for layer in layers) <= most_mb * 1e6
    assert not any(one.usage.stack_bytes for layer in layers for one in layer.kernels)
    for layer in (layer for layer in layers if layer.task.name.startswith("conv")):
        loop = max((one.hottest for one in layer.kernels), key=lambda counts: counts.multiply_adds)
        assert loop.multiply_adds > 0.7 * loop.slots and loop.conflicts < most_conflicts * loop.multiply_adds


@pytest.mark.parametrize(
    ("board", "variant", "per_ms"),
    [("jetson-xavier-nx", "gpu_mma_m8n8k4", 3.4e9), ("jetson-orin-nano", "gpu_mma_m16n8k16", 8.35e9)],
)
def test_what_is_counted_on_tensor_cores_is_the_layers_own_arithmetic(_disassembler, board, variant, per_ms):
    """`per_ms` is the board's published peak, in multiply-adds."""
    g = Graph()
    hidden = g.conv(g.conv(g.input(1, 3, 64, 64), 3, 128), 128, 128)
    task = find_tasks(g.model(g.conv(hidden, 128, 8)), "float16")[1]
    tile = {"rows": 8, "columns": 8, "threads_down": 16, "threads_across": 8, "step": 32}
    (only,) = gpu_limits.count(task, Schedule(variant, {**tile, "prefetch": 1, "stages": 2, "split": 1}), board)
    outputs = 64 * 64 * 128
    assert only.tensor_products == pytest.approx(outputs * 128 * 9, rel=0.05)
    assert only.products - only.tensor_products == outputs, "the range check takes one multiply-add for each output"
    assert only.issue_ms == pytest.approx(1.1 * only.products / per_ms, rel=0.15) and not only.usage.stack_bytes
    assert only.moved_bytes == 2 * (2 * 64 * 64 * 128 + 128 * 128 * 9) + 4 * 128
