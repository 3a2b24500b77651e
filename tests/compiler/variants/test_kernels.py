"""Every variant against ONNX Runtime, on the board's runtime."""

import json
import random
from dataclasses import replace

import pytest
import tvm_ffi
from tvm import s_tir

from tests.compiler import board
from tests.compiler.devices import CPUS, HOST, SIMULATED_NANO
from tests.compiler.graphs import random_layer
from tests.compiler.variants.draws import as_parts, chain_task, legal_strangers, one_of_each_variant
from tunefarm.compiler import build
from tunefarm.compiler.build import build_candidate
from tunefarm.compiler.graph.examples import LAYERS, Graph, layer_task
from tunefarm.compiler.graph.partition import find_tasks
from tunefarm.compiler.reference import checks_of
from tunefarm.compiler.variants.registry import kernel_for
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.tuning import Schedule
from tunefarm.device.onboard.native import open_runtime
from tunefarm.target.runtime import runtime_library

CLOSE = 2e-5


@pytest.fixture(scope="module")
def runtime_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("runtime") / "runtime.so"
    path.write_bytes(runtime_library(HOST.cpu))
    return str(path)


@pytest.fixture(scope="module")
def runtime(runtime_path):
    return open_runtime(runtime_path)


@pytest.fixture
def no_toolkit(monkeypatch):
    monkeypatch.setenv("TUNEFARM_CUDA_PATH", "")


@pytest.mark.parametrize("name", LAYERS)
def test_each_cpu_variant_is_right(runtime, name):
    task = layer_task(name)
    for schedule in one_of_each_variant(task, HOST, random.Random(name)):
        built = build_candidate(task, schedule, HOST)
        assert max(board.error_of(runtime, built, check) for check in checks_of(task)) < CLOSE, schedule


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("name", ["deep", "deep and pooled", "deep groups", "matmul"])
def test_prefetching_changes_the_code_and_no_result(runtime, name, precision):
    task, rng = layer_task(name, precision), random.Random(name)
    plain = rng.choice([one for one in space_for(task, HOST).everything() if one.variant == "direct"])
    builds = [
        build_candidate(task, replace(plain, knobs={**plain.knobs, "prefetch": prefetch}), HOST) for prefetch in (0, 1)
    ]
    errors = [board.error_of(runtime, built, checks_of(task).varied) for built in builds]
    assert builds[0].code.host_object != builds[1].code.host_object
    assert errors[0] == errors[1] < checks_of(task).varied.tolerance


@pytest.mark.parametrize(("rows", "depth", "wanted"), [(200, 512, 1), (1, 512, 0), (200, 8, 0)])
def test_weights_are_prefetched_where_they_are_large_and_many_tiles_share_them(monkeypatch, rows, depth, wanted):
    monkeypatch.setitem(LAYERS, "case", lambda g: g.op("MatMul", g.input(rows, depth), g.weight(depth, 256)))
    assert space_for(layer_task("case"), CPUS["avx2"]).default().knobs.get("prefetch", 0) == wanted


def worst_error(runtime, task, rng):
    builds = [build_candidate(task, schedule, HOST) for schedule in one_of_each_variant(task, HOST, rng)]
    return max(board.error_of(runtime, built, check) for built in builds for check in checks_of(task))


@pytest.mark.parametrize("name", ["deep and pooled", "head", "depthwise", "maxpool", "wide route"])
def test_each_cpu_variant_keeps_to_its_part_of_a_wider_image(runtime, name):
    assert worst_error(runtime, as_parts(layer_task(name)), random.Random(name)) < CLOSE


@pytest.mark.parametrize(
    "nodes",
    [
        lambda g: g.op("GroupNormalization", g.input(2, 6, 170, 150), g.weight(6), g.weight(6), num_groups=2),
        lambda g: g.op("Softmax", g.input(1, 900_000)),
        lambda g: g.op("Softmax", g.op("Mul", g.input(2, 70, 19), 200.0), axis=1),
        lambda g: g.op("Gelu", g.op("Gelu", g.op("Mul", g.input(1, 3, 5, 19), 6.0)), approximate="tanh"),
    ],
    ids=["long group", "long softmax", "steep softmax", "gelu"],
)
def test_newer_operators_and_long_lines_are_right(runtime, nodes):
    g = Graph(opset=21)
    assert worst_error(runtime, find_tasks(g.model(nodes(g)))[-1], random.Random(0)) < 1e-4


@pytest.mark.parametrize(("precision", "bands", "lanes"), [("float32", 3, 16), ("float32", 6, 5), ("float16", 2, 32)])
def test_a_mean_is_right_in_bands_that_do_not_divide_its_image(runtime, monkeypatch, precision, bands, lanes):
    monkeypatch.setitem(LAYERS, "squeeze", lambda g: _swish(g, g.op("GlobalAveragePool", g.image(2, 40, 7, 9))))
    task = as_parts(layer_task("squeeze", precision))
    built = build_candidate(task, Schedule("mean", {"bands": bands, "lanes": lanes}), HOST)
    assert all(board.error_of(runtime, built, check) < max(CLOSE, check.tolerance / 5) for check in checks_of(task))


@pytest.mark.parametrize(("source", "variant"), [(Graph.image, "mean"), (Graph.input, "pool")])
def test_a_mean_is_taken_in_bands_only_where_its_channels_are_adjacent(monkeypatch, source, variant):
    monkeypatch.setitem(LAYERS, "squeeze", lambda g: g.op("GlobalAveragePool", source(g, 1, 64, 32, 32)))
    assert space_for(layer_task("squeeze"), CPUS["neon"]).default().variant == variant


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("seed", range(8))
def test_tiles_for_any_vector_unit_are_right_on_random_layers(runtime, monkeypatch, cpu, seed):
    """The loops are those for the named CPU; LLVM splits or widens their vectors to suit this one."""
    rng = random.Random(f"{cpu} {seed}")
    task = find_tasks(random_layer(rng))[0]
    schedule = space_for(task, CPUS[cpu]).sample(rng)
    monkeypatch.setattr(build, "kernel_for", lambda task, schedule, _: kernel_for(task, schedule, CPUS[cpu]))
    assert board.error_of(runtime, build_candidate(task, schedule, HOST), checks_of(task).varied) < CLOSE, schedule


@pytest.mark.parametrize("seed", range(12))
def test_whatever_is_legal_on_a_cpu_is_right(runtime, seed):
    rng = random.Random(seed)
    task = find_tasks(random_layer(rng))[0]
    schedules = list(legal_strangers(task, HOST, rng))
    errors = [board.error_of(runtime, build_candidate(task, one, HOST), checks_of(task).varied) for one in schedules]
    assert max(errors) < CLOSE, schedules


@pytest.mark.parametrize("seed", range(8))
def test_a_random_chain_is_right_with_whatever_is_legal(runtime, seed):
    rng = random.Random(seed)
    task = chain_task(rng)
    schedules = [space_for(task, HOST).sample(rng), *legal_strangers(task, HOST, rng)]
    errors = [board.error_of(runtime, build_candidate(task, one, HOST), checks_of(task).varied) for one in schedules]
    assert max(errors) < CLOSE, schedules


@pytest.mark.parametrize(
    "name",
    ["pooled", "strided", "dense", "depthwise", "route", "softmax", "sum of all", "attention", "inverted residual"],
)
def test_each_cpu_variant_is_right_in_float16(runtime, name):
    task = layer_task(name, "float16")
    for schedule in one_of_each_variant(task, HOST, random.Random(name)):
        built = build_candidate(task, schedule, HOST)
        assert max(board.error_of(runtime, built, check) for check in checks_of(task)) < 2e-3, schedule


@pytest.mark.parametrize("device", [HOST, SIMULATED_NANO], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", ["pooled", "head", "depthwise", "route", "softmax", "boxes"])
def test_the_stored_trace_leads_from_the_function_to_the_compiled_one(no_toolkit, device, name):
    task = layer_task(name)
    schedule = space_for(task, device).default()
    kernel, built = kernel_for(task, schedule, device), build_candidate(task, schedule, device)
    function = kernel.function
    replayed = s_tir.Schedule(function)
    s_tir.Trace.apply_json_to_schedule(json.loads(built.trace), replayed)
    assert tvm_ffi.structural_equal(replayed.mod, kernel.scheduled().mod)
    assert tvm_ffi.structural_equal(function, kernel.function), "MetaSchedule's database would lose this workload"
    assert built.variant_hash == kernel.hash


@pytest.mark.parametrize("device", [HOST, SIMULATED_NANO], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", ["pooled", "head", "depthwise"])
def test_every_knob_changes_the_program(device, name):
    task = layer_task(name)
    space = space_for(task, device)
    schedules = [space.default(), *space.neighbours(space.default())]
    programs = {tvm_ffi.structural_hash(kernel_for(task, each, device).scheduled().mod) for each in schedules}
    assert len(programs) == len(schedules) > 2


def _joined_rows(g):
    return g.op("Concat", g.input(2, 5, 70), g.input(2, 5, 1), g.input(2, 5, 19), axis=-1)


@pytest.mark.parametrize(
    "nodes",
    [
        _joined_rows,
        lambda g: g.op("Concat", g.input(2, 3, 90), g.op("Sigmoid", _joined_rows(g)), axis=1),
        lambda g: g.op("Transpose", _joined_rows(g), perm=[0, 2, 1]),
        lambda g: g.op("Mul", g.op("Sqrt", _joined_rows(g)), g.input(3, 1, 2, 5, 90)),
    ],
    ids=["alone", "scores", "turned", "broadcast"],
)
def test_a_concat_along_the_rows_is_right_a_piece_at_a_time(runtime, nodes):
    g = Graph()
    (task,) = find_tasks(g.model(nodes(g)))
    schedule = space_for(task, HOST).default()
    assert schedule.knobs["by_piece"] == 1
    assert board.error_of(runtime, build_candidate(task, schedule, HOST), checks_of(task).varied) < CLOSE


def _swish(g, x):
    return g.op("Mul", x, g.op("Sigmoid", x))


def _gated_block(g):
    wide = _swish(g, g.conv(g.image(1, 8, 7, 9), 8, 24, (1, 1)))
    return g.last(g.conv(_swish(g, g.conv(wide, 24, 24, group=24)), 24, 12, (1, 1)))


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize(
    "nodes",
    [
        LAYERS["mish and residual"],
        LAYERS["wide depthwise"],
        lambda g: _swish(g, g.op("Add", g.op("MatMul", g.input(2, 7, 24), g.weight(24, 29)), g.weight(29))),
        _gated_block,
    ],
    ids=["steps after", "depthwise", "steps before", "chain"],
)
def test_an_activation_over_several_registers_gives_the_same(runtime, monkeypatch, nodes, precision):
    monkeypatch.setitem(LAYERS, "case", nodes)
    task = layer_task("case", precision)
    space = space_for(task, HOST)
    assert "finish_vectors" not in space.default().knobs
    wide = random.Random(0).choice([one for one in space.everything() if "finish_vectors" in one.knobs])
    built = build_candidate(task, wide, HOST)
    assert all(board.error_of(runtime, built, check) < max(CLOSE, check.tolerance / 5) for check in checks_of(task))
