"""Every CPU variant on quantised layers, against the same graph in ONNX Runtime."""

import random

import numpy as np
import pytest

from tests.compiler import board
from tests.compiler.devices import HOST
from tests.compiler.graphs import random_codes
from tests.compiler.variants.draws import as_parts, legal_strangers, one_of_each_variant
from tunefarm.compiler.build import build_candidate
from tunefarm.compiler.graph.int8_examples import INT8_LAYERS, int8_layer_task
from tunefarm.compiler.reference import checks_of
from tunefarm.compiler.variants.space import space_for
from tunefarm.device.onboard.native import open_runtime
from tunefarm.target.runtime import runtime_library


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    path = tmp_path_factory.mktemp("runtime") / "runtime.so"
    path.write_bytes(runtime_library(HOST.cpu))
    return open_runtime(str(path))


def assert_right(runtime, task, rng):
    for schedule in one_of_each_variant(task, HOST, rng):
        built = build_candidate(task, schedule, HOST)
        for check in checks_of(task):
            assert board.error_of(runtime, built, check) <= check.tolerance, schedule


@pytest.mark.parametrize("name", INT8_LAYERS)
def test_each_cpu_variant_is_right(runtime, name):
    assert_right(runtime, int8_layer_task(name), random.Random(name))


@pytest.mark.parametrize("name", ["residual", "wide depthwise"])
def test_each_cpu_variant_keeps_to_its_part_of_a_wider_image(runtime, name):
    assert_right(runtime, as_parts(int8_layer_task(name)), random.Random(name))


@pytest.mark.parametrize("seed", range(5))
def test_whatever_is_legal_is_right_for_random_windows(runtime, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setitem(INT8_LAYERS, "case", lambda g: random_codes(g, rng))
    task = int8_layer_task("case")
    check = checks_of(task).varied
    for schedule in (space_for(task, HOST).sample(rng), *legal_strangers(task, HOST, rng)):
        assert board.error_of(runtime, build_candidate(task, schedule, HOST), check) <= check.tolerance, schedule


@pytest.mark.parametrize("name", INT8_LAYERS)
def test_a_check_has_varied_codes_of_which_few_are_saturated(name):
    check = checks_of(int8_layer_task(name))[0]
    values = np.frombuffer(check.expected[0].data, check.outputs[0].dtype)
    assert len(np.unique(values)) > min(values.size // 4, 25)
    assert np.isin(values, (-128, 127)).mean() < 0.15
    assert check.tolerance < 0.05
