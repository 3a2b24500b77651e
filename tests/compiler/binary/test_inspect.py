import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import tvm

from tests.compiler.cuda.cases import HERE, SHAPE, jetson, softmax, softmax_of
from tests.conftest import require
from tunefarm.boards.catalog.profiles import profile
from tunefarm.compiler.binary.codegen import compile_kernel, target_for
from tunefarm.compiler.binary.inspection import described, inspect, obstacles
from tunefarm.compiler.binary.link import link_library
from tunefarm.compiler.bundle import write_bundle
from tunefarm.core.arrays import make
from tunefarm.core.errors import InputError
from tunefarm.core.operands import Operand
from tunefarm.core.program import Call, ChosenKernel, Program, SelfTest, View
from tunefarm.target.cross_compiler import link_shared


def export(folder, device):
    data, out, operand = View("data", SHAPE), View("out", SHAPE), Operand(SHAPE, seed=1)
    program = Program("soft\x1b[2Jmax", {"data": data}, {"out": out}, {}, (Call("k", (data,), (out,)),))
    code = compile_kernel(softmax(on_gpu=bool(device.gpu)), "k", device)
    selftest = {"selftest": SelfTest({"data": operand}, {"out": softmax_of(make(operand))}, 1e-3)}
    kernels = {"k": ChosenKernel(code, "softmax", "plain", None, None, None)}
    write_bundle(folder, program, kernels, device, job="job", random_weights=False, **selftest)
    return folder


def library_for(device, tmp_path):
    code = compile_kernel(softmax(on_gpu=bool(device.gpu)), "k", device)
    (tmp_path / "lib.so").write_bytes(link_library([code], device.cpu))
    return inspect(tmp_path / "lib.so")


def test_a_bundle_for_a_nano(cli, with_cuda102, tmp_path):
    bundle = export(tmp_path / "bundle", jetson("ptx"))
    facts = json.loads(cli("inspect", bundle, "--board", "jetson-nano", "--json").stdout)
    assert facts["board"] == {"name": "jetson-nano", "can_run": True, "reasons": []}
    assert (facts["machine"], facts["kernels"], facts["bundle"]["verified"]) == ("aarch64", ["k"], False)
    assert [module["type_key"] for module in facts["modules"]] == ["relax.VMExecutable", "_lib", "cuda"]
    assert all(module["bytes"] > 0 for module in facts["modules"])
    kernels = ["k_kernel", "k_kernel_1", "k_kernel_2"]
    assert facts["modules"][2]["device_code"] == {
        "format": "ptx",
        "arch": "sm_52",
        "version": "6.5",
        "kernels": kernels,
    }

    text = cli("inspect", bundle, "--board", "jetson-orin-nano").stdout
    for part in (
        "ptx 6.5 for sm_52",
        "data: float32 6×256",
        "not been verified",
        "cannot run on jetson-orin-nano",
        "sm_87",
    ):
        assert part in text
    assert "\x1b" not in text


def test_a_library_that_stock_tvm_exported(tmp_path):
    require(shutil.which("g++"), "g++")
    device = jetson(cpu=HERE.cpu)
    tvm.tirx.build(softmax(on_gpu=True), target_for(device)).export_library(tmp_path / "stock.so")
    found = inspect(tmp_path / "stock.so")
    facts = described(found)
    assert (facts["bundle"], facts["kernels"]) == (None, ["main"])
    assert [(module["type_key"], module["imports"]) for module in facts["modules"]] == [("_lib", [1]), ("cuda", [])]
    assert facts["modules"][1]["device_code"]["format"] == "source"
    assert "headers that CUDA 10.2 does not have" in obstacles(found, profile("jetson-nano"))[-1]


def test_each_obstacle_is_named(with_wheels, tmp_path):
    orin = profile("jetson-orin-nano")
    cubin = library_for(replace(orin, gpu=replace(orin.gpu, route="cubin")), tmp_path)
    assert obstacles(cubin, orin) == obstacles(cubin, profile("jetson-agx-orin@7")) == []
    assert "the driver is 11.4" in obstacles(cubin, profile("jetson-orin-nano@5"))[0]
    assert obstacles(cubin, profile("jetson-thor")) == ["the cubin is for sm_87, not sm_110"]
    assert obstacles(cubin, replace(orin, gpu=None)) == ["it needs an NVIDIA GPU, and the board has none"]

    plain = library_for(replace(orin, gpu=None), tmp_path)
    old = replace(orin, cpu=replace(orin.cpu, glibc="2.9"))
    assert obstacles(plain, old) == ["it needs glibc 2.27, and the board has 2.9"]
    x86 = replace(orin, cpu=replace(orin.cpu, triple="x86_64-linux-gnu"))
    assert obstacles(plain, x86) == ["its host code is for aarch64, and the board is x86_64"]


def test_a_cpu_bundle_for_a_newer_core_is_not_promised_to_an_older_one(tmp_path):
    found = inspect(export(tmp_path / "bundle", replace(profile("jetson-orin-nano"), gpu=None)))
    assert obstacles(found, profile("jetson-agx-orin")) == []
    assert "the board's cortex-a57 lacks" in obstacles(found, profile("jetson-nano"))[0]


def test_damage_to_a_bundle_is_named(tmp_path):
    bundle = export(tmp_path / "bundle", jetson())
    for name in ("lib.so", "params.safetensors", "run.py", "graph.json"):
        whole = (bundle / name).read_bytes()
        (bundle / name).write_bytes(whole[:-9])
        with pytest.raises(InputError, match=f"{name}.*(does not match its checksum|not valid JSON)"):
            inspect(bundle)
        (bundle / name).unlink()
        with pytest.raises(InputError, match=f"{name} (is missing|cannot be read)"):
            inspect(bundle)
        (bundle / name).write_bytes(whole)
    assert inspect(bundle).checked_files > 4


def test_other_files_get_a_message(cli, tmp_path):
    (tmp_path / "page.so").write_text("<html>Not found</html>")
    (tmp_path / "plain.c").write_text("int answer(void) { return 42; }")
    (tmp_path / "plain.so").write_bytes(link_shared(HERE.cpu, [tmp_path / "plain.c"]))
    tarfile.open(tmp_path / "bundle.tar.gz", "w:gz").close()
    said = {
        tmp_path / "page.so": "not a shared library",
        tmp_path / "plain.so": "not a library of a current TVM",
        tmp_path / "bundle.tar.gz": "Unpack it",
        tmp_path / "absent": "No such file",
        tmp_path: "graph.json cannot be read",
        Path("/dev/zero"): "neither a library nor",
    }
    for path, words in said.items():
        with pytest.raises(InputError, match=words):
            inspect(path)
    assert "page.so is not a shared library" in cli("inspect", tmp_path / "page.so", status=2).stderr
