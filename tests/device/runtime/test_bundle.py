"""Loading and running bundles from Python on the host."""

import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tvm
from safetensors.numpy import load_file
from tvm import relax

from tests.device.runtime.bundles import call, graph_of, passing_bundle, rewrite, rewrite_graph
from tests.rig.farm import Rig
from tunefarm import Bundle
from tunefarm.bundle import read_graph
from tunefarm.core.arrays import relative_error
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.device.onboard.tensors import STRUCT_CODES


def test_matches_the_reference_on_every_run(cpu_bundle, image, expected):
    with Bundle(cpu_bundle) as bundle:
        assert bundle.inputs == {"input": ((1, 3, 12, 16), "float32")}
        first = bundle.run(image)
        other = bundle.run({"input": 1 - image["input"]})
        assert relative_error(first["output0"], expected["output0"]) < 1e-5
        assert relative_error(other["output0"], expected["output0"]) > 1e-2
        assert np.array_equal(bundle.run({"input": np.asfortranarray(image["input"])})["output0"], first["output0"])
        before = bundle.boxes(0.01)
        assert [sample > 0 for sample in bundle.benchmark(3)] == [True] * 3
        assert bundle.boxes(0.01) == before != []


def test_equals_stock_tvm_with_both_loaded_in_one_process(cpu_bundle, image):
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(cpu_bundle / "lib.so")), tvm.cpu())
    weights = load_file(cpu_bundle / "params.safetensors")
    arguments = [image["input"], *(weights[view["tensor"]] for view in graph_of(cpu_bundle)["params"])]
    with Bundle(cpu_bundle) as bundle:
        (theirs,) = machine["main"](*map(tvm.runtime.tensor, arguments))
        assert np.array_equal(bundle.run(image)["output0"], theirs.numpy())
    (again,) = machine["main"](*map(tvm.runtime.tensor, arguments))
    assert np.array_equal(again.numpy(), theirs.numpy())


def test_a_kernels_error_reaches_the_runtime_that_called_it(own_bundle, image):
    graph = graph_of(own_bundle)
    graph["calls"][0]["inputs"][0]["dtype"] = "int32"
    rewrite_graph(own_bundle, graph)
    name = graph["calls"][0]["kernel"]
    with Bundle(own_bundle) as bundle, pytest.raises(TunefarmError, match=f"(?s){name} failed: TypeError.*float32"):
        bundle.run(image)
    with pytest.raises(TypeError, match=name):
        tvm.runtime.load_module(str(own_bundle / "lib.so")).get_function(name, query_imports=True)()


def test_bundles_run_side_by_side_in_threads(cpu_bundle, image, expected):
    def worst(_):
        with Bundle(cpu_bundle) as bundle:
            return max(relative_error(bundle.run(image)["output0"], expected["output0"]) for _ in range(50))

    with ThreadPoolExecutor(3) as threads:
        assert max(threads.map(worst, range(6))) < 1e-5


def test_closing_leaves_nothing_open(cpu_bundle, image):
    Bundle(cpu_bundle).close()
    process = psutil.Process()
    before = process.num_fds()
    for _ in range(5):
        with Bundle(cpu_bundle) as bundle:
            bundle.run(image)
    assert process.num_fds() <= before
    with pytest.raises(InputError, match="closed"):
        bundle.run(image)


def test_every_type_and_any_name_passes_through(tmp_path):
    arrays = {f'{dtype} "/é😀\n': np.arange(6).reshape(2, 3).astype(dtype) for dtype in STRUCT_CODES}
    arrays |= {"scalar": np.array(3.5, np.float32), "empty": np.zeros((0, 4), np.float32)}
    with Bundle(passing_bundle(tmp_path / "bundle", arrays)) as bundle:
        outputs = bundle.run(arrays)
        with pytest.raises(InputError, match="no detector's head"):
            bundle.boxes()
    assert list(outputs) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(outputs[name], array, strict=True)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"data": np.zeros((1, 3, 12, 16), np.float32)}, "no input 'data'. Its inputs: input (float32"),
        ({}, "'input' is missing"),
        ({"input": np.zeros((1, 12, 16, 3), np.float32)}, "(1, 12, 16, 3), but the model takes (1, 3, 12, 16)"),
        ({"input": np.zeros((1, 3, 12, 16))}, "float64, but the model takes float32"),
        ({"input": np.zeros((1, 3, 12, 16), ">f4")}, ">f4, but the model takes float32"),
        ({"input": [1.0]}, "is a list"),
    ],
)
def test_wrong_inputs_are_named(cpu_bundle, inputs, message):
    with Bundle(cpu_bundle) as bundle, pytest.raises(InputError, match=re.escape(message)):
        bundle.run(inputs)


def test_nothing_runs_or_is_read_before_the_inputs_are_set(cpu_bundle):
    with Bundle(cpu_bundle) as bundle:
        with pytest.raises(InputError, match="has not been set"):
            bundle.benchmark()
        with pytest.raises(InputError, match="until the model has run"):
            bundle.boxes()


@pytest.mark.parametrize("name", ["graph.json", "lib.so", "params.safetensors", "SHA256SUMS"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "changed"])
def test_a_damaged_file_is_named(own_bundle, sanitized, name, damage):
    path = own_bundle / name
    content = path.read_bytes()
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes({"empty": b"", "cut": content[:100], "changed": content.replace(b"e", b"f")}[damage])
    with pytest.raises(InputError, match=name):
        Bundle(own_bundle)
    (line,) = sanitized(own_bundle)
    assert line.startswith("2 ") and name in line


def test_the_format_is_checked_before_the_checksums(own_bundle, sanitized):
    path = own_bundle / "graph.json"
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(InputError, match="has format 2"):
        read_graph(own_bundle)
    assert "has format 2" in sanitized(own_bundle)[0]


def test_text_files_may_have_been_through_windows(own_bundle, image, expected):
    for path in (own_bundle / "graph.json", own_bundle / "SHA256SUMS"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    with Bundle(own_bundle) as bundle:
        assert relative_error(bundle.run(image)["output0"], expected["output0"]) < 1e-5


def test_a_library_that_is_cut_short_is_never_mapped(own_bundle):
    rewrite(own_bundle, "lib.so", (own_bundle / "lib.so").read_bytes()[:5000])
    with pytest.raises(InputError, match="cut short"):
        Bundle(own_bundle)


def test_a_new_export_in_the_same_place_is_what_loads(own_bundle, tmp_path, image, expected):
    with Bundle(own_bundle) as old:
        shutil.rmtree(own_bundle)
        with Bundle(passing_bundle(own_bundle, image)) as new:
            assert np.array_equal(new.run(image)["input"], image["input"])
        assert relative_error(old.run(image)["output0"], expected["output0"]) < 1e-5


def test_threads_that_share_a_bundle_get_their_own_outputs(cpu_bundle, image):
    with Bundle(cpu_bundle) as bundle, ThreadPoolExecutor(2) as threads:
        arrays = [image["input"], 1 - image["input"]]
        wanted = [bundle.run(array)["output0"] for array in arrays]

        def wrong(side):
            return sum(not np.array_equal(bundle.run(arrays[side])["output0"], wanted[side]) for _ in range(1000))

        assert list(threads.map(wrong, (0, 1))) == [0, 0]
        with pytest.raises(InputError, match="Another thread has run"):
            bundle.boxes()
        bundle.run(image)
        assert bundle.boxes(0.01)


def test_a_child_forked_while_a_thread_runs_the_model_can_run_it(cpu_bundle):
    script = """import os, signal, sys, threading, numpy, tunefarm
bundle, image = tunefarm.Bundle(sys.argv[1]), numpy.ones((1, 3, 12, 16), "float32")
wanted = bundle.run(image)["output0"]
threading.Thread(target=bundle.benchmark, args=(10**8,), daemon=True).start()
for _ in range(10):
    if not os.fork():
        signal.alarm(30)
        os._exit(any((one.run(image)["output0"] != wanted).any() for one in (bundle, tunefarm.Bundle(sys.argv[1]))))
    if os.wait()[1]:
        os._exit(1)
os._exit(0)"""
    call(sys.executable, "-c", script, cpu_bundle, env={"TUNEFARM_THREADS": "2"})


def test_a_forked_child_takes_a_board_of_its_own_and_leaves_its_parents_lease_alone(cpu_bundle, tmp_path):
    script = """import os, signal, sys, numpy, tunefarm
bundle, image = tunefarm.Bundle(sys.argv[1], key="k", tracker=sys.argv[2]), numpy.ones((1, 3, 12, 16), "float32")
wanted = bundle.run(image)["output0"]
for runs in (0, 1):
    if not os.fork():
        signal.alarm(60)
        wrong = any((bundle.run(image)["output0"] != wanted).any() for _ in range(runs))
        bundle.close()
        os._exit(wrong)
    assert not os.wait()[1] and (bundle.run(image)["output0"] == wanted).all()"""
    with Rig(tmp_path) as rig:
        tracker = rig.tracker()
        for _ in range(2):
            rig.agent("k", tracker, env={"TUNEFARM_CPU_ONLY": "1"})
        rig.wait_until_free(tracker, "k", 2)
        said = call(sys.executable, "-c", script, cpu_bundle, tracker.address).stderr
    assert said.count("this one needs another") == 1 and "Trying the frame again" not in said
