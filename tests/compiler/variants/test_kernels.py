"""Every variant against ONNX Runtime, on the board's runtime."""

import json
import os
import pickle
import random
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

import pytest
import tvm_ffi
from tvm import s_tir

from tests.compiler import board
from tests.compiler.devices import CPUS, HOST, SIMULATED_NANO, SIMULATED_ORIN
from tests.compiler.graphs import LAYERS, Graph, layer, random_layer
from tunefarm.compiler import build
from tunefarm.compiler.build import build_candidate, check_tasks, variant_hash
from tunefarm.compiler.kernels.variants import kernel_for
from tunefarm.compiler.reference import expected_outputs
from tunefarm.compiler.spaces import space_for
from tunefarm.compiler.tasks import find_tasks
from tunefarm.core.errors import InputError
from tunefarm.device.agent.native import Runtime
from tunefarm.sim import environment
from tunefarm.target.runtime import runtime_library

CLOSE = 2e-5


@pytest.fixture(scope="module")
def runtime_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("runtime") / "runtime.so"
    path.write_bytes(runtime_library(HOST.cpu))
    return str(path)


@pytest.fixture(scope="module")
def runtime(runtime_path):
    return Runtime(runtime_path)


@pytest.fixture
def no_toolkit(monkeypatch):
    monkeypatch.setenv("TUNEFARM_CUDA_PATH", "")


def one_of_each_variant(task, device, rng):
    space = space_for(task, device)
    drawn = [*space.starters(), *(space.sample(rng) for _ in range(20))]
    return {schedule.variant: schedule for schedule in drawn}.values()


@pytest.mark.parametrize("name", LAYERS)
def test_each_cpu_variant_is_right(runtime, name):
    (task,) = find_tasks(layer(name))
    for schedule in one_of_each_variant(task, HOST, random.Random(name)):
        assert board.error_of(runtime, build_candidate(task, schedule, HOST), expected_outputs(task)) < CLOSE, schedule


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("seed", range(8))
def test_tiles_for_any_vector_unit_are_right_on_random_layers(runtime, monkeypatch, cpu, seed):
    """The loops are those for the named CPU; LLVM splits or widens their vectors to suit this one."""
    rng = random.Random(f"{cpu} {seed}")
    task = find_tasks(random_layer(rng))[0]
    schedule = space_for(task, CPUS[cpu]).sample(rng)
    monkeypatch.setattr(build, "kernel_for", lambda task, schedule, _: kernel_for(task, schedule, CPUS[cpu]))
    assert board.error_of(runtime, build_candidate(task, schedule, HOST), expected_outputs(task)) < CLOSE, schedule


def test_each_gpu_variant_is_right_on_the_simulated_nano(runtime_path, no_toolkit, tmp_path):
    rng, labels, cases = random.Random(0), [], []
    for name in LAYERS:
        (task,) = find_tasks(layer(name))
        for schedule in one_of_each_variant(task, rng.choice([SIMULATED_NANO, SIMULATED_ORIN]), rng):
            labels.append((name, schedule))
            cases.append((build_candidate(task, schedule, SIMULATED_NANO), expected_outputs(task)))
    (tmp_path / "cases").write_bytes(pickle.dumps(cases))
    env = {**os.environ, **environment(SIMULATED_NANO, tmp_path)}
    errors = json.loads(
        subprocess.check_output([sys.executable, board.__file__, runtime_path, tmp_path / "cases"], env=env)
    )
    assert [label for label, error in zip(labels, errors, strict=True) if not error < CLOSE] == []
    assert len({schedule.variant for _, schedule in labels}) == 8


def test_each_gpu_variant_compiles_with_cuda_10_2_and_keeps_its_sums_in_registers(cuda102, monkeypatch):
    monkeypatch.setenv("TUNEFARM_CUDA_PATH", os.pathsep.join([str(cuda102), sysconfig.get_path("purelib")]))
    nano, rng = replace(SIMULATED_NANO, gpu=replace(SIMULATED_NANO.gpu, route="ptx")), random.Random(0)
    for name in ("first layer", "mish and residual", "depthwise", "wide maxpool", "activations", "softmax"):
        (task,) = find_tasks(layer(name))
        for schedule in one_of_each_variant(task, nano, rng):
            assert build_candidate(task, schedule, nano).code.resources.stack_bytes <= 32, schedule


@pytest.mark.parametrize("device", [HOST, SIMULATED_NANO], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", ["pooled", "head", "depthwise", "route", "softmax", "boxes"])
def test_the_stored_trace_leads_from_the_function_to_the_compiled_one(no_toolkit, device, name):
    (task,) = find_tasks(layer(name))
    schedule = space_for(task, device).default()
    kernel, built = kernel_for(task, schedule, device), build_candidate(task, schedule, device)
    function = kernel.function
    replayed = s_tir.Schedule(function)
    s_tir.Trace.apply_json_to_schedule(json.loads(built.trace), replayed)
    assert tvm_ffi.structural_equal(replayed.mod, kernel.scheduled().mod)
    assert tvm_ffi.structural_equal(function, kernel.function), "MetaSchedule's database would lose this workload"
    assert built.variant_hash == variant_hash(task, schedule, device) == kernel.hash


@pytest.mark.parametrize("device", [HOST, SIMULATED_NANO], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", ["pooled", "head", "depthwise"])
def test_every_decision_changes_the_program(device, name):
    (task,) = find_tasks(layer(name))
    space = space_for(task, device)
    schedules = [space.default(), *space.neighbours(space.default())]
    programs = {tvm_ffi.structural_hash(kernel_for(task, each, device).scheduled().mod) for each in schedules}
    assert len(programs) == len(schedules) > 2


def test_the_variant_hash_is_the_same_in_another_process():
    program = (
        "from tests.compiler.variants.test_kernels import *\n"
        "for name in ('pooled', 'softmax'):\n"
        "    (task,) = find_tasks(layer(name))\n"
        "    print(variant_hash(task, space_for(task, HOST).default(), HOST))"
    )
    there = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[3], text=True)
    tasks = [find_tasks(layer(name))[0] for name in ("pooled", "softmax")]
    assert there.split() == [variant_hash(task, space_for(task, HOST).default(), HOST) for task in tasks]


@pytest.mark.parametrize("op", ["Celu", "CumSum"])
def test_a_node_that_tvm_cannot_compile_is_named_with_the_place_to_cut(op):
    g = Graph()
    y = g.conv(g.input(1, 3, 8, 8), 3, 4)
    tasks = find_tasks(g.model(g.op(op, y, *[1] * (op == "CumSum"))))
    with pytest.raises(InputError, match=rf"{op.lower()}1 \({op}\) cannot be compiled: .*--output-names conv0\.0 "):
        check_tasks(tasks)
