"""The least time that a model's default CUDA kernels could take on a Jetson, counted from their machine code.

    python -m benchmarks.gpu_limits yolov3-tiny [--precision float16|int8] [--board jetson-nano ...]

A kernel's limit is the larger of the time to issue its instructions and the time to move each argument once. Waits and
launches are left out, so THIS IS A LOWER LIMIT AND NOT A LATENCY. No GPU is used.
In int8, the model is quantised on a seeded input, and no layer is kept in float for its accuracy's sake.
"""

import argparse
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from benchmarks.machine_code import Block, Counts, disassemble, read_kernels
from tunefarm.boards.catalog.profiles import profile
from tunefarm.compiler.binary.codegen import generate_kernel
from tunefarm.compiler.binary.range_checks import checked_source
from tunefarm.compiler.cuda.routes import assemble, make_ptx
from tunefarm.compiler.cuda.screen import Usage, read_report
from tunefarm.compiler.cuda.toolchains import find_tools, toolchain_for
from tunefarm.compiler.graph.definition import Chain, Definition, definition_of
from tunefarm.compiler.graph.forms.head import Head
from tunefarm.compiler.graph.forms.images import Conv
from tunefarm.compiler.graph.partition import find_tasks
from tunefarm.compiler.int8.recipe import quantised_blindly
from tunefarm.compiler.variants.cuda.attention.space import is_fused
from tunefarm.compiler.variants.cuda.launch import moved_bytes
from tunefarm.compiler.variants.registry import kernel_for, real_flops
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.errors import TunefarmError
from tunefarm.core.model import ModelSpec
from tunefarm.core.precision import Precision
from tunefarm.core.tuning import Schedule, Task
from tunefarm.models import load_model
from tunefarm.target.limits import SCHEDULERS, WARP, capability, ceil_div, multiprocessor


class Rates(NamedTuple):
    ghz: float
    gb_per_s: float
    tensor_products: float = math.inf
    """Of halves, in a cycle of one SM. Those of int8 codes are twice as many."""


BOARDS = {
    "jetson-nano": Rates(0.9216, 25.6),
    "jetson-xavier-nx": Rates(1.109, 51.2, 512),
    "jetson-orin-nano": Rates(1.02, 102, 1024),
    "jetson-agx-orin": Rates(1.3, 204.8, 1024),
}
"""NVIDIA's figures for the fastest power mode; for the Orin Nano, as the Super."""
USUAL_BOARDS = ["jetson-nano", "jetson-xavier-nx", "jetson-orin-nano"]
_DOT_PRODUCTS = 256
"""By `dp4a`, in a cycle of one SM."""
_LOOP = re.compile(
    r"^(?P<marked> *#pragma unroll\n)?(?P<indent> *)for \(int(?:64_t)? \w+ = 0; \w+ < (?:(?P<n>\d+);)?", re.MULTILINE
)
"""A loop whose extent is no constant has no `n`, and counts as one pass."""
_OVERFLOW_REPORT = re.compile(
    r"(@!?P\d EXIT.*\n)(?:(?!.*EXIT).*\n){0,8}.*LDG\S*\.(?:CV|STRONG\.SYS).*\n(?:.*\n)*?.*\*/\s+EXIT.*\n"
)
"""What follows a range check's branch, and runs only after an overflow. It is known by its volatile load."""


class UnmatchedLoops(TunefarmError):
    """A library function brought loops of its own, or a compiler removed one."""


class Launch(NamedTuple):
    blocks: int
    threads: int
    moved_bytes: int


@dataclass(frozen=True)
class Counted:
    """One GPU kernel. A task with Winograd's method has three."""

    usage: Usage
    hottest: Counts
    """Its innermost loop with the most multiply-adds, or all of it if it has no loop."""
    moved_bytes: int
    issue_ms: float
    """With bank conflicts."""
    memory_ms: float
    products: float
    tensor_products: float
    """Multiply-adds of all its threads, padding included."""
    has_loops: bool

    @property
    def limit_ms(self) -> float:
        return max(self.issue_ms, self.memory_ms)


def _within(root: object, kind: type) -> list:
    found: list = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def launches_of(function: tirx.PrimFunc, definition: Definition) -> list[Launch]:
    """In the order in which they are made."""

    def bound_loops(root: object) -> list[tuple[str, tirx.For]]:
        bound = (loop for loop in _within(root, tirx.For) if loop.kind == tirx.ForKind.THREAD_BINDING)
        return [(loop.thread_binding.thread_tag, loop) for loop in bound]

    found = []
    beside = {each.name: each.whole.size - each.size for each in (*definition.inputs, *definition.outputs)}
    for kernel in (loop for tag, loop in bound_loops(function.body) if tag == "blockIdx.x"):
        extents = {tag: int(loop.extent) for tag, loop in bound_loops(kernel)}
        blocks, threads = (math.prod(n for tag, n in extents.items() if kind in tag) for kind in ("block", "thread"))
        touched = [load.source for load in _within(kernel, ir.TensorLoad)]
        touched += [store.buffer for store in _within(kernel, tirx.BufferStore)]
        # What a kernel's own functions read is named only by its pointer.
        pointers = [call.args[0] for call in _within(kernel, ir.Call) if call.op == ir.Op.get("tirx.buffer_data")]
        touched += pointers
        in_memory = {buffer.name: buffer for buffer in touched if buffer.scope() == "global"}
        sizes = (
            (math.prod(map(int, one.shape)) - beside.get(name, 0)) * np.dtype(str(one.dtype)).itemsize
            for name, one in in_memory.items()
        )
        found.append(Launch(blocks, threads, sum(sizes)))
    return found


def rolled_extents(body: str) -> list[int]:
    """Of the nest of loops that are not marked for unrolling and run most often, outermost first."""
    open_loops: list[tuple[int, int]] = []
    nests: list[list[int]] = [[]]
    for found in _LOOP.finditer(body):
        open_loops = [loop for loop in open_loops if loop[0] < len(found["indent"])]
        if not found["marked"]:
            open_loops.append((len(found["indent"]), int(found["n"] or 1)))
            nests.append([extent for _, extent in open_loops])
    return max(nests, key=math.prod)


def executed(kernel: Block, extents: list[int], multiply_adds: float | None) -> Counts:
    """By one warp. Compilers unroll inner loops in part, so the known multiply-adds give the innermost one's passes."""
    total, nest = kernel.static, kernel.busiest_nest()
    passes = [math.prod(extents[: depth + 1]) for depth in range(len(nest))]
    if nest and multiply_adds and nest[-1].static.products:
        passes[-1] = multiply_adds / nest[-1].static.products
    for loop, count in zip(nest, passes, strict=True):
        total = total.plus(loop.own, count - 1)
    return total


def executed_by_attention(kernel: Block, multiply_adds: float) -> Counts:
    """By one warp. Its one loop, over the keys, makes the multiply-adds that the code before and after it does not."""
    if not kernel.loops:
        return kernel.own
    (loop,) = kernel.busiest_nest()
    counts = kernel.static, loop.own
    made, each_pass = (one.tensor_products if loop.own.tensor_products else one.products for one in counts)
    return kernel.static.plus(loop.own, (multiply_adds - made) / each_pass)


def kept_rolled(source: str) -> str:
    """Each loop that is not marked for unrolling is then one loop of the machine code."""
    return _LOOP.sub(lambda loop: loop[0] if loop["marked"] else f"#pragma unroll 1\n{loop[0]}", source)


def executed_loop_by_loop(kernel: Block, body: str) -> Counts:
    """By one warp, of source that was `kept_rolled`."""
    extents = [int(loop["n"] or 1) for loop in _LOOP.finditer(body) if not loop["marked"]]

    def passed(block: Block) -> Counts:
        total = block.own
        for loop in block.loops:
            if not extents:
                raise UnmatchedLoops("The machine code has more loops than its source.")
            extent = extents.pop(0)
            total = total.plus(passed(loop), extent)
        return total

    total = passed(kernel)
    if extents:
        raise UnmatchedLoops("The machine code has fewer loops than its source.")
    return total


def issue_cycles(counts: Counts, arch: str, rates: Rates) -> float:
    """Of one warp's scheduler. With fewer cores than lanes, an instruction holds them for more than a cycle."""
    tensor_rate = rates.tensor_products * (2 if counts.code_products else 1)
    busiest = max(
        counts.floats / multiprocessor(arch).cores,
        counts.tensor_products / tensor_rate,
        (counts.code_products - counts.tensor_products) / _DOT_PRODUCTS,
    )
    return max(counts.slots + counts.conflicts, busiest * WARP * SCHEDULERS)


def _count_code(task: Task, schedule: Schedule, board: str, range_checks: bool, rolled: bool = False) -> list[Counted]:
    device, rates = profile(board), BOARDS[board]
    gpu, chain = device.gpu, toolchain_for(device.gpu, "source", find_tools())
    if chain is None:
        raise TunefarmError(
            f"This needs a compiler and a ptxas for {gpu.arch}. Run `tunefarm toolchain install {board}`."
        )
    function = kernel_for(task, schedule, device).scheduled().mod["main"]
    launches = launches_of(function, definition_of(task))
    source = generate_kernel(function, "k", device).device.source
    if range_checks:
        source = checked_source(source, definition_of(task), gpu)
    if rolled:
        source = kept_rolled(source)
    cubin, report = assemble(chain.assembler, make_ptx(chain.compiler, source, gpu.arch), gpu.arch)
    listing = _OVERFLOW_REPORT.sub(r"\1", disassemble(cubin))
    kernels, usages = read_kernels(listing, capability(gpu.arch)), read_report(report)
    bodies = dict(re.findall(r"(k_kernel\w*)\([^)]*\) \{\n(.*?)^\}", source, re.DOTALL | re.MULTILINE))
    operator, found = definition_of(task).operator, []
    for index, launch in enumerate(launches):
        name = f"k_kernel_{index}" if index else "k_kernel"
        kernel, warps = kernels[name], launch.blocks * ceil_div(launch.threads, WARP)
        each = real_flops(task, schedule, device) / 2 / (launch.blocks * launch.threads)
        if rolled:
            counts = executed_loop_by_loop(kernel, bodies[name])
        elif is_fused(operator):
            counts = executed_by_attention(kernel, each)
        else:
            counts = executed(kernel, rolled_extents(bodies[name]), each if isinstance(operator, Conv) else None)
        cycles = issue_cycles(counts, gpu.arch, rates)
        issue_ms = cycles * warps / SCHEDULERS / gpu.sms / rates.ghz / 1e6
        hottest = [kernel, *kernel.busiest_nest()][-1].static
        memory_ms = launch.moved_bytes / rates.gb_per_s / 1e6
        products = (each * warps * WARP for each in (counts.products, counts.tensor_products))
        found.append(
            Counted(usages[name], hottest, launch.moved_bytes, issue_ms, memory_ms, *products, bool(kernel.loops))
        )
    return found


def count(task: Task, schedule: Schedule, board: str, range_checks: bool = True) -> list[Counted]:
    """A block of a head runs only its own level's branch, so each level's instructions are counted in a build of it.

    Compilers unroll loops in part, and only the multiply-adds of a convolution or an attention tell how far. Other
    kernels' passes are known in a build whose loops stay rolled. That has more instructions, so the lower count holds.
    """
    found, definition = _count_code(task, schedule, board, range_checks), definition_of(task)
    operator = definition.operator
    if isinstance(operator, Head):
        alone = (replace(definition, operator=Head((level,))).to_json() for level in operator.levels)
        levels = [_count_code(replace(task, definition=each), schedule, board, range_checks) for each in alone]
        return [replace(found[0], issue_ms=sum(level.issue_ms for (level,) in levels))]
    if isinstance(operator, Chain):
        (rolled,) = _count_code(task, schedule, board, range_checks, rolled=True)
        # Its layers name their buffers alike, so its launch cannot tell them apart.
        size = moved_bytes(definition)
        return [replace(rolled, usage=found[0].usage, moved_bytes=size, memory_ms=size / BOARDS[board].gb_per_s / 1e6)]
    if isinstance(operator, Conv) or is_fused(operator) or not any(one.has_loops for one in found):
        return found
    try:
        both = zip(found, _count_code(task, schedule, board, range_checks, rolled=True), strict=True)
    except UnmatchedLoops:
        return found
    return [replace(one, issue_ms=min(one.issue_ms, rolled.issue_ms)) for one, rolled in both]


@dataclass(frozen=True)
class Layer:
    task: Task
    schedule: Schedule
    kernels: list[Counted]
    weight_bytes: int

    @property
    def on_tensor_cores(self) -> float:
        """The share of its multiply-adds."""
        return sum(one.tensor_products for one in self.kernels) / (sum(one.products for one in self.kernels) or 1)


def default_layers(model: str, board: str, precision: Precision) -> Iterator[Layer]:
    loaded = load_model(ModelSpec(model))
    for task in find_tasks(quantised_blindly(loaded) if precision == "int8" else loaded, precision):
        schedule = space_for(task, profile(board)).default()
        packings = kernel_for(task, schedule, profile(board)).packings
        weight_bytes = sum(
            each.format.bytes * (packings[each.name].size if each.name in packings else each.size)
            for each in definition_of(task).inputs
            if each.weight
        )
        yield Layer(task, schedule, count(task, schedule, board), weight_bytes)


def show(model: str, board: str, precision: Precision) -> None:
    print(f"\n{model} in {precision} on {board}: lower limits, counted and not timed\n")
    headers = "Task", "Variant", "Multiply-adds", "Conflicts", "Registers", "Stack", "MB", "Issue, ms", "Memory, ms"
    print(f"| {' | '.join(headers)} | Limit, ms |\n|{'-|' * 10}")
    runs: list[Layer] = []
    for layer in default_layers(model, board, precision):
        runs += [layer] * layer.task.calls
        for one in layer.kernels:
            loop, name = one.hottest, layer.task.name + f" ×{layer.task.calls}" * (layer.task.calls > 1)
            print(
                f"| {name} | {layer.schedule.variant} | {loop.multiply_adds / loop.slots:.0%} "
                f"| {loop.conflicts / (loop.multiply_adds or 1):.0%} | {one.usage.registers} | {one.usage.stack_bytes} "
                f"| {one.moved_bytes / 1e6:.1f} | {one.issue_ms:.3f} | {one.memory_ms:.3f} | {one.limit_ms:.3f} |",
                flush=True,
            )
    kernels = [one for layer in runs for one in layer.kernels]
    convs = [layer for layer in runs if isinstance(definition_of(layer.task).operator, Conv)]
    share = sum(one.task.flops * one.on_tensor_cores for one in convs) / (sum(one.task.flops for one in convs) or 1)
    weight_bytes, moved_bytes = sum(one.weight_bytes for one in runs), sum(one.moved_bytes for one in kernels)
    spilling, limit_ms = sum(one.usage.stack_bytes > 0 for one in kernels), sum(one.limit_ms for one in kernels)
    print(f"\nTensor cores do {share:.1%} of the convolutions' arithmetic. {spilling} of {len(kernels)} kernels spill.")
    print(f"The weights take {weight_bytes / 1e6:.0f} MB, and a frame moves {moved_bytes / 1e6:.0f} MB.")
    print(f"It cannot take less than {limit_ms:.2f} ms.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a built-in name, or a .cfg or .onnx file")
    parser.add_argument("--board", nargs="+", choices=BOARDS, default=USUAL_BOARDS)
    parser.add_argument("--precision", choices=get_args(Precision), default="float32")
    options = parser.parse_args()
    for board in options.board:
        show(options.model, board, options.precision)


if __name__ == "__main__":
    try:
        main()
    except TunefarmError as error:
        sys.exit(f"error: {error}")
