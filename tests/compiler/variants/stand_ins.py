"""Running kernels of codes on every kind of CPU.

A CPU that this machine is not has a stand-in: qemu for ARM, a trap handler for AVX-VNNI, and for AVX-512 the same
loops with each instruction spelt out. Where the machine has the instructions, it runs them.
"""

import dataclasses
import json
import subprocess
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np
import pytest
from tvm import tirx

from tests.compiler.devices import INT8_CPUS
from tunefarm.compiler import build
from tunefarm.compiler.graph.int8_examples import INT8_LAYERS, int8_layer_task
from tunefarm.compiler.loops.vectors import converted, cut, joined, lanes_of, picked
from tunefarm.compiler.variants.registry import kernel_for
from tunefarm.core.runner import Timing
from tunefarm.target.runtime import RUNTIME, runtime_library, sources

FLAGS = set(Path("/proc/cpuinfo").read_text().split())
NATIVE_WITH = {"avx512": "avx512bw", "avx512 vnni": "avx512_vnni"}
on_every_cpu = pytest.mark.parametrize("board", INT8_CPUS, indirect=True)


def task_of(nodes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(INT8_LAYERS, "case", lambda g: g.last(nodes(g)))
        return int8_layer_task("case")


def constant(operand, value):
    if operand.dtype == "int8":
        return dataclasses.replace(operand, offset=value, spread=0)
    # The offset swamps the seeded part.
    return dataclasses.replace(operand, offset=2.0**30, scale=value / 2.0**30)


def spelt_out(call):
    """A stand-in for AVX-512's products, and for its packs, which are AVX2's on each half."""

    def intrinsic(dtype, name, *operands):
        if not name.startswith("llvm.x86.avx512"):
            return call(dtype, name, *operands)
        *sums, left, right = operands
        if ".pack" in name:
            half = name.replace("avx512", "avx2").removesuffix(".512")
            element, lanes = dtype.split("x")
            pairs = zip(*(cut(each, lanes_of(each) // 2) for each in operands), strict=True)
            return joined([call(f"{element}x{int(lanes) // 2}", half, *pair) for pair in pairs])
        products = converted(left, "int32") * converted(right, "int32")
        depth = lanes_of(left) // 16
        return reduce(add, [*sums, *(picked([products], range(at, 16 * depth, depth)) for at in range(depth))])

    return intrinsic


class Board:
    """One kind of CPU, or its stand-in."""

    def __init__(self, name, folder, launcher):
        self.device, self.folder, self.launcher = INT8_CPUS[name], folder, launcher
        self.is_spelt_out = name in NATIVE_WITH and NATIVE_WITH[name] not in FLAGS
        (folder / RUNTIME).write_bytes(runtime_library(self.device.cpu))
        source, headers = Path(__file__).parents[1] / "check_kernel.c", Path(sources()[0]).parent
        compiler = "aarch64-linux-gnu-gcc" if launcher else "gcc"
        command = [compiler, source, f"-I{headers}", RUNTIME, "-Wl,-rpath,$ORIGIN", "-o", "check_kernel"]
        subprocess.run(command, cwd=folder, check=True)

    def build(self, task, schedule):
        if not self.is_spelt_out:
            return build.build_candidate(task, schedule, self.device)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tirx, "call_llvm_pure_intrin", spelt_out(tirx.call_llvm_pure_intrin))
            patch.setattr(build, "kernel_for", lambda *_: kernel_for(task, schedule, self.device))
            return build.build_candidate(task, schedule, INT8_CPUS["avx2"])

    def error(self, task, schedule, check):
        built = self.build(task, schedule)
        request = check.request(built, Timing(), 0)
        (self.folder / "kernel.so").write_bytes(built.library)
        files = {f"expected{index}": each.data for index, each in enumerate(check.expected)}
        for name, data in files.items():
            (self.folder / name).write_bytes(data)
        recipes = [json.dumps(dataclasses.asdict(each)) for each in (*request.inputs, *request.outputs)]
        command = [*self.launcher, "./check_kernel", "kernel.so", built.code.name, str(len(files)), *recipes, *files]
        errors = subprocess.check_output(command, cwd=self.folder).split()
        return np.max(list(map(float, errors)))
