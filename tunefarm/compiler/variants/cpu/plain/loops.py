"""Copies and generic tasks on a CPU, with their outer loops shared among threads."""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunefarm.compiler.graph.sizes import SHORTEST_VECTOR_LOOP
from tunefarm.compiler.loops import transcendental
from tunefarm.compiler.loops.generic import extent, generic_function, inlined_blocks
from tunefarm.compiler.loops.join import copy_element, placed
from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import KernelBody, unravel
from tunefarm.compiler.loops.nest import Expr, spread
from tunefarm.compiler.variants.cpu.plain.space import Copy, Generic
from tunefarm.compiler.variants.cpu.register_tile import sharing
from tunefarm.compiler.variants.variant import Knobs

_FUNCTIONS: dict[str, Callable[[Expr, transcendental.Let], Expr]] = {
    "tirx.erf": transcendental.erf,
    "tirx.exp": transcendental.exp,
    "tirx.sigmoid": transcendental.sigmoid,
    "tirx.tanh": transcendental.tanh,
}


def copy_kernel(choices: Copy, knobs: Knobs) -> Kernel:
    body, join = KernelBody(choices.definition, choices.device), choices.operator
    nest, (batches, _, height, width) = body.nest, body.definition.outputs[0].shape
    lanes = choices.machine.unit.lanes
    with nest.loop(batches * height, sharing(knobs)) as job:
        batch, y = unravel(job, batches, height)
        if body.output.channel_step == 1:
            with nest.loop(width) as x:
                for piece, first in placed(join):
                    for channel, _ in spread(nest, piece.channels, lanes, "serial"):
                        copy_element(body, piece, first, (batch, y, x, channel))
        else:
            for piece, first in placed(join):
                with nest.loop(piece.channels) as channel:
                    for x, _ in spread(nest, width, lanes, "serial"):
                        copy_element(body, piece, first, (batch, y, x, channel))
    return body.kernel()


def generic_kernel(choices: Generic, knobs: Knobs) -> Kernel:
    def apply(schedule: s_tir.Schedule) -> None:
        for block, loops in inlined_blocks(schedule, most_repeats=1):
            if loops:
                _share(schedule, block, loops, knobs)

    return Kernel(_with_vector_functions(generic_function(choices.definition)), {}, apply)


def _with_vector_functions(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def replaced(call: tvm.ir.Call) -> Any:
        own = _FUNCTIONS.get(getattr(call.op, "name", ""))
        return transcendental.as_expression(own, call.args[0]) if own and str(call.ty.dtype) == "float32" else call

    return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, replaced)))


def _share(schedule: s_tir.Schedule, block: Any, loops: list[Any], knobs: Knobs) -> None:
    """LLVM vectorises an innermost loop that is left whole and sums nothing."""
    sums = schedule.get_loops(block)[len(loops) :]
    whole = extent(schedule, loops[-1:]) >= SHORTEST_VECTOR_LOOP and extent(schedule, loops[:-1]) > 1
    if whole and sums and knobs["sum_outside"]:
        schedule.reorder(*sums, loops[-1])
    if knobs["parallel"]:
        schedule.parallel(schedule.fuse(*(loops[:-1] if whole else loops)))
    if whole and sums and knobs["sum_outside"]:
        schedule.decompose_reduction(block, sums[0])
