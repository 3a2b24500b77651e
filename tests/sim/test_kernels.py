"""TVM's kernels, through each route, on the board's runtime over the simulated GPU."""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tvm import te, tirx, topi

from tests.compiler.cuda.cases import SHAPE, elementwise, jetson, softmax, softmax_of
from tunefarm.compiler.binary.codegen import compile_kernel
from tunefarm.compiler.binary.link import link_library
from tunefarm.sim import environment
from tunefarm.sim.kernels import THIS_CPU
from tunefarm.target.runtime import runtime_library

DATA = np.random.default_rng(0).uniform(-2, 2, SHAPE).astype(np.float32)


def simulate(functions, device, folder):
    for name, function in functions.items():
        (folder / f"{name}.so").write_bytes(link_library([compile_kernel(function, name, device)], device.cpu))
        np.save(folder / f"{name}.npy", DATA)
    (folder / "runtime").write_bytes(runtime_library(device.cpu))
    env = {**os.environ, **environment(device, folder)}
    subprocess.run([sys.executable, Path(__file__).with_name("run_kernels.py"), folder], env=env, check=True)
    return {name: np.load(folder / f"{name}.out.npy") for name in functions}


@pytest.mark.parametrize(
    ("route", "arch", "cuda"), [("source", "sm_53", "10.2"), ("ptx", "sm_53", "10.2"), ("cubin", "sm_87", "12.2")]
)
def test_each_route_gives_the_right_answer(with_cuda102, tmp_path, route, arch, cuda):
    got = simulate({"softmax": softmax(on_gpu=True)}, jetson(route, arch, cuda, THIS_CPU), tmp_path)
    np.testing.assert_allclose(got["softmax"], softmax_of(DATA), rtol=1e-5)


def mapped(rule):
    return lambda data: te.compute(SHAPE, lambda *index: rule(data[index]))


def functions_of(library, x):
    names = (
        "exp",
        "tanh",
        "sin",
        "cos",
        "tan",
        "sinh",
        "cosh",
        "atan",
        "asinh",
        "floor",
        "ceil",
        "trunc",
        "round",
        "abs",
    )
    positive = x * x + 1
    return sum(getattr(library, name)(x * 0.7) for name in names) + library.log(positive) + library.sqrt(positive)


def reversed_by_index(data):
    return te.compute(
        SHAPE, lambda row, column: data[row, tirx.max(255 - column.astype("int64"), tirx.const(0, "int64"))]
    )


OPERATORS = {
    "functions": (mapped(lambda x: functions_of(tirx, x)), functions_of(np, DATA)),
    "power": (
        mapped(lambda x: tirx.power(x * x + 1, x) + tirx.rsqrt(x * x + 1)),
        (DATA**2 + 1) ** DATA + (DATA**2 + 1) ** -0.5,
    ),
    "erf": (topi.erf, np.vectorize(math.erf)(DATA)),
    "sigmoid": (topi.sigmoid, 1 / (1 + np.exp(-DATA))),
    "leaky": (lambda data: topi.nn.leaky_relu(data, 0.1), np.where(DATA > 0, DATA, DATA * np.float32(0.1))),
    "clip": (lambda data: topi.clip(data, -0.5, 1.5), DATA.clip(-0.5, 1.5)),
    "infinite": (mapped(lambda x: tirx.Select(x > 0, x, -math.inf)), np.where(DATA > 0, DATA, -np.inf)),
    "nan": (mapped(lambda x: tirx.isnan(tirx.sqrt(x)).astype("float32")), DATA < 0),
    "casts": (
        mapped(lambda x: (x * 50).astype("int8").astype("int64").astype("float64").astype("float32")),
        np.trunc(DATA * 50),
    ),
    "modulo": (mapped(lambda x: tirx.floormod((x * 9).astype("int32"), 4).astype("float32")), np.trunc(DATA * 9) % 4),
    "indices": (reversed_by_index, DATA[:, ::-1]),
}


@pytest.mark.parametrize("lanes", [1, 4])
def test_operators_compile_with_cuda_10_2_and_compute_rightly(with_cuda102, tmp_path, lanes):
    functions = {name: elementwise(compute, lanes=lanes) for name, (compute, _) in OPERATORS.items()}
    got = simulate(functions, jetson("ptx", cpu=THIS_CPU), tmp_path)
    for name, (_, wanted) in OPERATORS.items():
        np.testing.assert_allclose(got[name], wanted, rtol=1e-5, atol=1e-5, err_msg=name)
