"""What the agent relies on: operands, comparison, the thread pool and workspaces."""

import json
import math
import os
import shutil
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.device.runtime.bundles import HOST
from tests.device.runtime.native import Runtime
from tests.rig import eventually
from tunefarm.core.arrays import make, relative_error
from tunefarm.core.operands import Operand, PackedAxis, Packing
from tunefarm.device.onboard.tensors import STRUCT_CODES
from tunefarm.target import runtime as c_runtime
from tunefarm.target.cross_compiler import link_shared

THREADS = 3


@pytest.fixture(scope="module")
def runtime_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("runtime") / "runtime.so"
    path.write_bytes(c_runtime.runtime_library(HOST.cpu))
    return path


@pytest.fixture(scope="module")
def runtime(runtime_path):
    loaded = Runtime(runtime_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEFARM_THREADS", str(THREADS))
        loaded.make(Operand((1,), seed=0))
    return loaded


@pytest.fixture(scope="module")
def kernels():
    return link_shared(HOST.cpu, [Path(__file__).with_name("kernels.c")], ["-O1", f"-I{c_runtime.FOLDER}"])


@st.composite
def packed_operands(draw):
    source = tuple(draw(st.lists(st.integers(1, 6), min_size=1, max_size=4)))
    axis = st.builds(PackedAxis, st.integers(1, 5), st.integers(0, len(source) - 1), st.integers(1, 4))
    axes = tuple(draw(st.lists(axis, min_size=1, max_size=5)))
    row = st.tuples(*[st.sampled_from([0.0, 1.0, -0.5, 1 / 24])] * source[-1])
    packing = Packing(source, axes, tuple(draw(st.lists(row, max_size=7))))
    return Operand((math.prod(axis.size for axis in axes),), draw(st.integers(0, 99)), packing=packing)


@given(st.lists(st.integers(0, 9), max_size=4), st.integers(-(2**70), 2**70), st.floats(-2, 2), st.floats(0.01, 9))
def test_plain_operands_have_the_very_same_values(runtime, shape, seed, offset, scale):
    operand = Operand(tuple(shape), seed, offset, scale)
    assert np.array_equal(runtime.make(operand), make(operand))


@settings(max_examples=300)
@given(packed_operands())
def test_packed_operands_match(runtime, operand):
    np.testing.assert_allclose(runtime.make(operand), make(operand), rtol=0, atol=1e-6 if operand.packing.mix else 0)


@pytest.mark.parametrize("dtype", sorted(set(STRUCT_CODES) - {"float32"}))
@pytest.mark.parametrize("spread", [0, 2, 20.5])
def test_other_types_have_the_very_same_values(runtime, dtype, spread):
    for offset in (0, 1e-6, 0.3, 1, 100.7, -0.5 if dtype[0] == "u" else -3.5):
        operand = Operand((20, 3), seed=1, offset=offset, dtype=dtype, spread=spread)
        assert np.array_equal(runtime.make(operand), make(operand))


@settings(max_examples=40)
@given(st.lists(packed_operands(), min_size=5, max_size=5))
def test_operands_are_clean_under_the_sanitizers(sanitized, operands):
    assert sanitized(*(json.dumps(asdict(operand)) for operand in operands)) == ["0 "] * 5


def test_a_packing_that_does_not_fit_is_refused(runtime):
    for axes in [(PackedAxis(7, 0, 1),), (PackedAxis(3, 0, 1),), (PackedAxis(6, 1, 1),)]:
        with pytest.raises(RuntimeError, match="does not fit"):
            runtime.make(Operand((6,), seed=0, packing=Packing((6,), axes)))


@settings(max_examples=300)
@given(st.sampled_from(sorted(STRUCT_CODES)).flatmap(lambda dtype: arrays(dtype, (2, 3))))
def test_comparison_is_the_hosts(runtime, pair):
    with runtime.tensor(pair[0]) as tensor, np.errstate(all="ignore"):
        assert runtime.compare(tensor, pair[1]) == relative_error(*pair)
        assert runtime.compare(tensor, pair[0]) == 0


def test_poison_never_matches(runtime):
    values = np.zeros(5, np.float32)
    with runtime.tensor(values) as tensor:
        runtime.call("tf_tensor_poison", tensor)
        assert runtime.compare(tensor, values) == math.inf
        with pytest.raises(RuntimeError, match="has 20 bytes, and the buffer 16"):
            runtime.compare(tensor, values[:4])


@pytest.mark.parametrize("name", ["count", "nested", "relay"])
def test_every_task_runs_once_a_launch_also_after_a_sleep(runtime, kernels, name):
    counts = np.zeros(THREADS + 1, np.float32)
    with runtime.kernel(kernels, name) as run, runtime.tensor(counts) as tensor:
        for _ in range(4):
            run(tensor, runs=25)
            time.sleep(0.01)
        assert runtime.read(tensor, counts).tolist() == [100] * THREADS + [0]


def test_an_idle_pool_sleeps(runtime_path, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFARM_THREADS", str(THREADS))
    before = {thread.id for thread in psutil.Process().threads()}
    Runtime(shutil.copy(runtime_path, tmp_path)).make(Operand((1,), seed=0))
    workers = {thread.id for thread in psutil.Process().threads()} - before
    assert len(workers) == THREADS - 1
    eventually(lambda: all(psutil.Process(each).status() == psutil.STATUS_SLEEPING for each in workers), "sleep")


def test_an_error_in_a_worker_reaches_the_caller(runtime, kernels):
    with (
        runtime.kernel(kernels, "fail") as run,
        runtime.tensor(np.zeros(1, np.float32)) as tensor,
        pytest.raises(RuntimeError, match="ValueError: from the last task"),
    ):
        run(tensor)


def test_workspaces_are_reused_but_poisoned_before_a_checked_run(runtime, kernels):
    found = np.zeros(1, np.float32)
    with runtime.kernel(kernels, "scavenge") as run, runtime.tensor(found) as tensor:
        run(tensor, runs=2)
        assert runtime.read(tensor, found)[0] == 7
        runtime.call("tf_tensor_poison", tensor)
        run(tensor)
        assert np.isnan(runtime.read(tensor, found)[0])


def test_threads_follow_the_affinity_mask_unless_stated(runtime, monkeypatch):
    allowed = os.sched_getaffinity(0)
    monkeypatch.delenv("TUNEFARM_THREADS", raising=False)
    assert runtime.c.tf_thread_count() == len(allowed)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert runtime.c.tf_thread_count() == 1
        monkeypatch.setenv("TUNEFARM_THREADS", "5")
        assert runtime.c.tf_thread_count() == 5
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(("reuse_bytes", "places"), [(0, 1), (4000, 1), (5 * 4096, 5)])
def test_a_weight_comes_round_again_only_after_the_models_other_weights(runtime, kernels, reuse_bytes, places):
    found = np.zeros(2)
    with runtime.kernel(kernels, "locate") as run, runtime.tensor(np.zeros(1000, "float32")) as weight:
        for seed in (1, 2):
            operand, seen = Operand((1000,), seed), []
            runtime.call("tf_tensor_fill", weight, json.dumps({**asdict(operand), "reuse_bytes": reuse_bytes}).encode())
            with runtime.tensor(found) as output:
                for _ in range(10):
                    run(weight, output)
                    seen.append(tuple(runtime.read(output, found)))
            assert len(set(seen)) == places and seen[:places] == seen[places : 2 * places]
            assert {(address % 64, value) for address, value in seen} == {(0, make(operand)[999])}


def test_two_kernels_in_turn_each_go_round_a_ring_of_their_own_weights(runtime, kernels):
    found, operands, seen = np.zeros(2), [Operand((1000,), seed) for seed in (1, 2)], [set(), set()]
    with ExitStack() as held:
        run, output = held.enter_context(runtime.kernel(kernels, "locate")), held.enter_context(runtime.tensor(found))
        weights = [held.enter_context(runtime.tensor(np.zeros(1000, "float32"))) for _ in operands]
        for weight, operand in zip(weights, operands, strict=True):
            runtime.call("tf_tensor_fill", weight, json.dumps({**asdict(operand), "reuse_bytes": 5 * 4096}).encode())
        for side in [0, 1, 1, 0] * 5:
            run(weights[side], output)
            seen[side].add(tuple(runtime.read(output, found)))
    for places, operand in zip(seen, operands, strict=True):
        assert len(places) == 5 and {value for _, value in places} == {make(operand)[999]}
