"""Every CPU's integer instructions give exact sums, in every variant that multiplies codes.

A CPU that this machine is not has a stand-in: qemu for ARM, a trap handler for AVX-VNNI, and for AVX-512 the same
loops with each instruction spelt out. Where the machine has the instructions, it runs them.
"""

import dataclasses
import json
import platform
import random
import re
import shutil
import subprocess
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np
import pytest
from tvm import tirx

from tests.compiler.devices import INT8_CPUS
from tests.compiler.variants.draws import one_of_each_variant
from tests.conftest import require
from tunefarm.compiler import build
from tunefarm.compiler.graph.check_inputs import task_inputs
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.int8_examples import INT8_LAYERS, int8_layer_task
from tunefarm.compiler.loops.vectors import converted, lanes_of, picked
from tunefarm.compiler.reference import checks_of
from tunefarm.compiler.variants.cpu.integer_winograd.methods import FOUR, STRIDED, TAPS, TWO
from tunefarm.compiler.variants.registry import kernel_for
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.arrays import make
from tunefarm.core.operands import TensorType
from tunefarm.core.runner import Check, Expected, Timing
from tunefarm.core.tuning import Schedule
from tunefarm.target.runtime import RUNTIME, runtime_library, sources

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the stand-ins are for an x86 machine")

FLAGS = set(Path("/proc/cpuinfo").read_text().split())
NATIVE_WITH = {"avx512": "avx512bw", "avx512 vnni": "avx512_vnni"}
SUMS = {
    "few channels": lambda g: g.layer(g.codes(1, 3, 9, 14), 3, 20, (5, 7), strides=[2, 2]),
    "grouped": lambda g: g.layer(g.codes(1, 21, 6, 7), 21, 15, group=3, dilations=[1, 2]),
    "pointwise": lambda g: g.layer(g.codes(2, 44, 3, 5), 44, 21, (1, 1)),
    "pooled": lambda g: g.halve(g.layer(g.codes(2, 22, 6, 10), 22, 19)),
    "strided": lambda g: g.layer(g.codes(1, 16, 9, 8), 16, 9, strides=[2, 2]),
}
OTHER_SUMS = {
    "planar": lambda g: g.layer(g.plain_codes(1, 10, 7, 5), 10, 9),
    "unpadded": lambda g: g.layer(g.codes(1, 36, 8, 7), 36, 33, pads=[0] * 4),
    "unevenly padded": lambda g: g.layer(g.codes(1, 12, 8, 9), 12, 8, strides=[2, 2], pads=[0, 2, 1, 3]),
    "one channel": lambda g: g.layer(g.codes(3, 1, 5, 6), 1, 5, (2, 3)),
    "one pixel": lambda g: g.layer(g.codes(1, 37, 1, 1), 37, 50),
    "skipping": lambda g: g.layer(g.codes(1, 19, 7, 8), 19, 17, (1, 1), strides=[2, 3]),
}


def task_of(nodes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(INT8_LAYERS, "case", lambda g: g.last(nodes(g)))
        return int8_layer_task("case")


def true_sums(definition, values):
    conv, window = definition.operator, definition.operator.window
    image = values[conv.source].astype(np.int64)
    if not definition.argument(conv.source).channels_last:
        image = image.reshape(conv.batch, conv.channels, *window.image).transpose(0, 2, 3, 1)
    size = [window.pad[axis] + window.image[axis] + window.reach(axis, window.output[axis]) for axis in (0, 1)]
    padded = np.zeros((conv.batch, *size, conv.channels), np.int64)
    padded += values[conv.padding].ravel() if conv.padding else 0
    (top, left), (height, width) = window.pad, window.image
    padded[:, top : top + height, left : left + width] = image.reshape(conv.batch, height, width, -1)
    weights = (
        values[conv.weights].astype(np.int64).reshape(conv.groups, -1, conv.channels // conv.groups, *window.kernel)
    )
    sums = 0
    for ky, kx in np.ndindex(*window.kernel):
        read = padded[:, ky * window.dilation[0] :: window.stride[0], kx * window.dilation[1] :: window.stride[1]]
        read = read[:, : window.output[0], : window.output[1]].reshape(conv.batch, *window.output, conv.groups, -1)
        sums += np.einsum("byxgc,gfc->byxgf", read, weights[..., ky, kx])
    shrink = 2 if conv.pooled else 1
    return sums.reshape(conv.batch, conv.stored[0], shrink, conv.stored[1], shrink, -1).max(axis=(2, 4))


def constant(operand, value):
    if operand.dtype == "int8":
        return dataclasses.replace(operand, offset=value, spread=0)
    # The offset swamps the seeded part.
    return dataclasses.replace(operand, offset=2.0**30, scale=value / 2.0**30)


def exact_check(task, every_code=None):
    """Its scale is one and its offset zero, so the kernel stores the sums themselves."""
    definition = definition_of(task)
    inputs, conv = task_inputs(definition), definition.operator
    _, scale, offset = definition.steps[0].inputs
    fixed = {scale: 1, offset: 0}
    if every_code is not None:
        fixed |= dict.fromkeys((conv.source, conv.weights, conv.padding), every_code)
    inputs |= {name: constant(inputs[name], value) for name, value in fixed.items()}
    sums = true_sums(definition, {name: make(operand) for name, operand in inputs.items()}).astype(np.float32)
    return Check(inputs, (TensorType((sums.size,)),), (Expected(sums.tobytes()),), 0, "int8")


def spelt_out(call):
    """A stand-in for AVX-512's products."""

    def intrinsic(dtype, name, *operands):
        if not name.startswith("llvm.x86.avx512"):
            return call(dtype, name, *operands)
        *sums, left, right = operands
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
        (self.folder / "expected").write_bytes(check.expected[0].data)
        recipes = [json.dumps(dataclasses.asdict(each)) for each in (*request.inputs, *request.outputs)]
        command = [*self.launcher, "./check_kernel", "kernel.so", built.code.name, "expected", *recipes]
        return float(subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.PIPE).stdout)


@pytest.fixture(scope="module")
def board(request, tmp_path_factory):
    is_arm = INT8_CPUS[request.param].cpu.triple.startswith("aarch64")
    if not is_arm and "avx2" not in FLAGS:
        pytest.skip("needs AVX2")
    launcher = request.getfixturevalue("qemu_aarch64") if is_arm else []
    return Board(request.param, tmp_path_factory.mktemp("board"), launcher)


on_every_cpu = pytest.mark.parametrize("board", INT8_CPUS, indirect=True)


@on_every_cpu
@pytest.mark.parametrize("name", SUMS)
def test_sums_are_exact(board, name):
    task = task_of(SUMS[name])
    schedules = one_of_each_variant(task, board.device, random.Random(name))
    if name == "strided":
        schedules = [one for one in schedules if one.variant != "integer_direct"]
    assert {board.error(task, one, exact_check(task)) for one in schedules} == {0}, schedules


@on_every_cpu
def test_sums_of_the_lowest_codes_are_exact_beyond_what_one_pass_holds(board):
    task = task_of(lambda g: g.layer(g.codes(1, 448, 4, 4), 448, 8))
    space = space_for(task, board.device)
    schedules = [space.adapt(Schedule(name, {"depth": 448})) for name in ("integer_direct", "integer_winograd4")]
    assert schedules[1].knobs["depth"] == 224
    assert not space.applies(dataclasses.replace(schedules[1], knobs={**schedules[1].knobs, "depth": 448}))
    assert {board.error(task, one, exact_check(task, every_code=-128)) for one in schedules} == {0}


@pytest.mark.parametrize("board", ["avx2"], indirect=True)
@pytest.mark.parametrize("name", OTHER_SUMS)
def test_odd_layers_are_exact_with_jobs_and_turns_that_do_not_divide_them(board, name):
    task = task_of(OTHER_SUMS[name])
    space, rng = space_for(task, board.device), random.Random(name)
    schedules = [
        dataclasses.replace(one, knobs=one.knobs | {name: rng.randint(1, 5) for name in ("block", "shares", "unroll")})
        for one in one_of_each_variant(task, board.device, rng)
    ]
    assert all(map(space.applies, schedules))
    assert {board.error(task, one, exact_check(task)) for one in schedules} == {0}, schedules


@pytest.mark.parametrize("board", ["avx vnni", "neon", "sdot"], indirect=True)
@pytest.mark.parametrize("name", ["residual", "inverted residual"])
def test_whole_layers_are_right(board, name):
    task = int8_layer_task(name)
    check = checks_of(task).varied
    assert board.error(task, space_for(task, board.device).default(), check) <= check.tolerance


@pytest.mark.parametrize("method", [TWO, FOUR, STRIDED])
def test_transformed_codes_fit_sixteen_bits(method):
    def largest(transform, count):
        return 128 * max(np.abs(row).sum() for row in transform(np.eye(count, dtype=int))) ** 2

    assert max(largest(method.inputs, method.span), largest(method.weights, TAPS)) < 2**15


def product_loops(library, tool, instruction):
    """The instructions of each innermost loop that has this one."""
    listing = subprocess.run([tool, "-d", "--no-show-raw-insn", library], check=True, capture_output=True, text=True)
    lines = {int(at, 16): text for at, text in re.findall(r"^ *(\w+):\t(.*)$", listing.stdout, re.MULTILINE)}
    ended = 0
    for at, text in lines.items():
        if (jump := re.match(r"(?:j|b\.|cb)\w+\s+(?:\w+, )?(\w+) <", text)) and ended < int(jump[1], 16) < at:
            ended = at
            loop = [line for place, line in lines.items() if int(jump[1], 16) <= place <= at]
            if any(instruction in line for line in loop):
                yield loop


@pytest.mark.parametrize(
    ("cpu", "variant", "instruction", "least_share"),
    [
        ("avx2", "integer_direct", "vpmaddwd", 0.3),
        ("avx vnni", "integer_direct", "vpdpbusd", 0.5),
        ("avx512 vnni", "integer_direct", "vpdpbusd", 0.5),
        ("avx512 vnni", "integer_winograd4", "vpdpwssd", 0.5),
        ("neon", "integer_direct", "sadalp", 0.3),
        ("sdot", "integer_direct", "sdot", 0.75),
    ],
)
def test_a_default_tile_is_mostly_its_instruction_and_stays_in_registers(
    tmp_path, cpu, variant, instruction, least_share
):
    task, device = task_of(lambda g: g.layer(g.codes(1, 128, 24, 24), 128, 64)), INT8_CPUS[cpu]
    schedule = next(one for one in space_for(task, device).everything() if one.variant == variant)
    (tmp_path / "kernel.so").write_bytes(build.build_candidate(task, schedule, device).library)
    tool = require(shutil.which(f"{device.cpu.triple}-objdump"), "objdump")
    loop = max(product_loops(tmp_path / "kernel.so", tool, instruction), key=len)
    assert sum(instruction in line for line in loop) >= least_share * len(loop)
    assert not [line for line in loop if re.search(r"[xyz]mm.*%rsp|%rsp.*[xyz]mm|\bq\d.*\[sp", line)]
