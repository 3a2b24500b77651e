"""A value that leaves float16's range fails the run, and nothing else does."""

import json
import math
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

from tests.conftest import require
from tests.device.runtime.bundles import ARM, HOST, bundle_of_model, call, graph_of, rewrite_graph, run_py
from tunefarm import Bundle, sim
from tunefarm.boards.catalog.cpus import llvm_names, processors
from tunefarm.boards.catalog.profiles import profile
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.reference import model_outputs
from tunefarm.core.ends import Ends, WholeHead

REMEDY = "`--samples FOLDER`"
TRY_CASES = """
import json, sys, numpy
sys.path.insert(0, "bundle")
from tunefarm_board import Bundle, BundleError
errors = {}
with Bundle("bundle") as bundle:
    Bundle("bundle").close()
    for case in sys.argv[1:]:
        try:
            numpy.savez(case + ".out.npz", **bundle.run_arrays(dict(numpy.load(case + ".npz"))))
        except BundleError as error:
            errors[case] = str(error)
print(json.dumps(errors))
"""


def conv(graph, x, weight, filters=8, channels=8, size=1, group=1):
    weights = np.full((filters, channels // group, size, size), weight)
    return graph.op("Conv", x, weights, group=group, pads=[size // 2] * 4)


def hidden(graph, x, channels=8):
    """A last layer, whose ReLU makes zero of any infinity."""
    return graph.op("Relu", conv(graph, x, -(2.0**-10), channels=channels))


class Branches:
    """A model with a branch for each case. A case gives one pixel of its branch's input a value; all others are 1."""

    def __init__(self):
        self.graph, self.outputs, self.cases, self.layers = Graph(), [], {}, {}

    def image(self, **cases):
        self.cases |= {case: (f"input{len(self.graph.inputs)}", value) for case, value in cases.items()}
        return self.graph.image(1, 8, 8, 8)

    def layer(self, case, tensor):
        self.layers[case] = tensor.removesuffix(".0")
        return tensor

    def check(self, folder, device, failing, env, **options):
        """The `failing` cases name their layer and the remedy. The others, also after those, are right."""
        model = self.graph.model(*self.outputs)
        bundle_of_model(folder / "bundle", model, device, precision="float16", **options)
        given = {}
        for case, (name, value) in self.cases.items():
            given[case] = {each.name: np.ones((1, 8, 8, 8), np.float32) for each in self.graph.inputs}
            given[case][name][0, -1, -1] = value
            np.savez(folder / f"{case}.npz", **given[case])
        errors = json.loads(call(sys.executable, "-c", TRY_CASES, *given, cwd=folder, env=env).stdout)
        assert errors.keys() == failing, errors
        assert all(self.layers[case] in error and REMEDY in error for case, error in errors.items()), errors
        for case in given.keys() - failing:
            with np.load(folder / f"{case}.out.npz") as got:
                for name, wanted in model_outputs(model, given[case]).items():
                    np.testing.assert_allclose(got[name], wanted, rtol=0.01, atol=1e-3, err_msg=case)


def stored_results():
    """The two halves of a concat, of which the first overflows float32 harmlessly; and a mask."""
    model = Branches()
    graph = model.graph
    stored = model.layer("stored", conv(graph, model.image(stored=3e4), 1.0))
    clamped = graph.op("Min", graph.op("Exp", conv(graph, model.image(float32_overflows=100), 1.0)), 2.0)
    model.outputs.append(hidden(graph, graph.op("Concat", clamped, stored, axis=1), channels=16))
    scaled = model.layer("elementwise", graph.op("Mul", model.image(elementwise=-1e3, mask=-math.inf), 100.0))
    pooled = graph.op("MaxPool", scaled, kernel_shape=[3, 3], pads=[1] * 4)
    model.outputs.append(conv(graph, pooled, 2.0**-10))
    return model


@pytest.mark.parametrize("f16c", [True, False])
def test_a_cpu_fails_where_a_stored_value_overflows(f16c, tmp_path):
    mcpu, mattr = llvm_names(HOST.cpu.triple, processors(Path("/proc/cpuinfo").read_text(), []))
    device = replace(HOST, cpu=replace(HOST.cpu, mcpu=mcpu, mattr=mattr)) if f16c else HOST
    stored_results().check(tmp_path, device, {"stored", "elementwise"}, {"TUNEFARM_THREADS": "3"})


def test_a_cpu_without_f16c_narrows_as_numpy_does(tmp_path):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        values = np.concatenate([halves, halves * np.float32(1 + 2**-11), np.float32([1e-30, 3e38, -3e38])])[None]
        wanted = values.astype(np.float16)
    graph = Graph()
    model = graph.model(graph.op("Cast", graph.input(*values.shape), to=TensorProto.FLOAT16))
    with Bundle(bundle_of_model(tmp_path / "bundle", model, HOST)) as bundle:
        (found,) = bundle.run({"input0": values}).values()
    np.testing.assert_array_equal(found, wanted)


def test_a_gpu_fails_where_a_stored_value_overflows(nano, on_nano, tmp_path):
    stored_results().check(tmp_path, nano, {"stored", "elementwise"}, on_nano)


@pytest.mark.parametrize("on_gpu", [False, True], ids=["cpu", "gpu"])
def test_what_a_merged_kernel_hands_on_cannot_overflow_and_its_result_is_checked(on_gpu, nano, on_nano, tmp_path):
    model = Branches()
    graph = model.graph
    expanded = conv(graph, model.image(inner=1e5, result=1e8), 1.0, filters=16)
    middle = conv(graph, expanded, 1.0, filters=16, channels=16, size=3, group=16)
    model.outputs.append(hidden(graph, model.layer("result", conv(graph, middle, 2.0**-12, channels=16))))
    model.check(tmp_path, nano if on_gpu else HOST, {"result"}, on_nano, merged=True)
    assert graph_of(tmp_path / "bundle")["kernels"][0]["variant"].endswith("chain")


def taking(*variants):
    """Gives each task the first of these variants that it has and that is still unused; else its default."""
    left = list(variants)

    def choose(space):
        starters = {one.variant: one for one in space.starters()}
        variant = next((name for name in left if name in starters), None)
        if variant is None:
            return space.default()
        left.remove(variant)
        return starters[variant]

    return choose, left


def test_half2_fails_where_a_relu_or_a_pool_would_hide_its_sums(nano, on_nano, tmp_path):
    model = Branches()
    graph = model.graph
    for filters, case in enumerate(["in_one_kernel", "in_three_kernels", "direct"], 1):
        source = graph.op("Relu", model.image(**{case: 3e4, f"{case}_fits": 10}))
        sums = model.layer(case, conv(graph, source, -4.0, filters=8 * filters, size=3))
        model.outputs.append(graph.halve(graph.op("Relu", sums)))
    choose, unused = taking("gpu_half2_fused_winograd", "gpu_half2_winograd", "gpu_half2")
    model.check(tmp_path, nano, set(model.layers), on_nano, choose=choose)
    assert not unused


def test_tensor_cores_fail_where_they_narrow_an_input(nano, tmp_path):
    orin = replace(nano, gpu=replace(profile("jetson-orin-nano").gpu, route="source"))
    model = Branches()
    sums = model.layer("narrowed", conv(model.graph, model.image(narrowed=1e5, float32_sums=6e4), -1.0))
    model.outputs.append(model.graph.op("Relu", sums))
    choose, unused = taking("gpu_mma_m16n8k16")
    model.check(tmp_path, orin, {"narrowed"}, sim.environment(orin, tmp_path / "sim"), choose=choose)
    assert not unused


def two_layers(weight=1.0):
    graph = Graph()
    model = graph.model(hidden(graph, conv(graph, graph.op("Abs", graph.input(1, 8, 1, 1)), weight)))
    return replace(model, ends=Ends(head=WholeHead("relu3.0", "classifier", 8)))


def statuses(bundle, compiler, *emulator, env=None):
    source, program = Path(__file__).with_name("overflowing.c"), bundle.parent / "overflowing"
    libraries = [bundle / "libtunefarm.so", "-lm", f"-Wl,-rpath,{bundle}"]
    call(require(shutil.which(compiler), compiler), source, f"-I{bundle}", *libraries, "-o", program)
    said = dict(line.split(": ", 1) for line in call(*emulator, program, bundle, env=env).stdout.splitlines())
    assert "conv1" in said["run"] and said["run"] == said["output"] == said["started output"] == said["wait"]
    assert all(REMEDY in text for text in said.values() if text[0] != "0")
    return {step: int(text[0]) for step, text in said.items() if text[0] != "0"}


ALWAYS_FAILING = dict.fromkeys(["run", "output", "classes", "started output", "wait"], 8)


def test_a_c_program_on_aarch64_is_told_and_can_go_on(qemu_aarch64, tmp_path):
    bundle = bundle_of_model(tmp_path / "bundle", two_layers(), ARM, precision="float16")
    assert statuses(bundle, "aarch64-linux-gnu-gcc", *qemu_aarch64) == {**ALWAYS_FAILING, "start": 8}


def test_a_c_program_that_does_not_wait_for_the_gpu_is_told_too(nano, on_nano, tmp_path):
    bundle = bundle_of_model(tmp_path / "bundle", two_layers(), nano, precision="float16")
    assert statuses(bundle, "gcc", env=on_nano) == {**ALWAYS_FAILING, "after a run that was read in place": 8}


def test_a_selftest_whose_input_overflows_blames_no_machine(tmp_path):
    bundle = bundle_of_model(tmp_path / "bundle", two_layers(6e4), HOST, precision="float16")
    assert "seeded input overflows. A value in layer" in run_py(bundle, "--selftest", status=1).stderr

    graph = graph_of(bundle)
    graph["selftest"] |= {"rounding": {"relu3.0": {"typical": 1, "limit": None}}, "caution": "It overflows."}
    rewrite_graph(bundle, graph)
    assert "inconclusive" in run_py(bundle, "--selftest").stdout
