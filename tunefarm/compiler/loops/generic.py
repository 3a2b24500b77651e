"""Any other operator: TVM's definition of it, or one from `operators`."""

import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from tunefarm.compiler.graph.definition import Definition, read_definition
from tunefarm.compiler.graph.onnx_form import as_stored
from tunefarm.compiler.loops.operators.call import table
from tunefarm.compiler.loops.operators.importer import import_task
from tunefarm.compiler.loops.sums import LOWERINGS

_MOST_LOADS = 8
_MOST_COPIES = 256
"""With each `Let` written out, as TVM does for its analysis. An exponential's relatives hold dozens of copies."""


def generic_function(definition: Definition) -> tirx.PrimFunc:
    """One function that takes the task's inputs and then its outputs."""
    return _lowered(definition.to_json())


@lru_cache(maxsize=64)
def _lowered(stored: str) -> tirx.PrimFunc:
    definition = as_stored(read_definition(stored))
    with warnings.catch_warnings(action="ignore"):
        module = import_task(definition)
    passes = relax.transform
    module = tvm.transform.Sequential([passes.DecomposeOpsForInference(), passes.LegalizeOps(LOWERINGS)])(module)
    rewriter = _ConstantsAsCode(module)
    inner = relax.analysis.remove_all_unused(rewriter.visit_expr(module["main"]))
    builder = relax.BlockBuilder(rewriter.builder_.get())
    for binding in (binding for block in inner.body.blocks for binding in block.bindings):
        if isinstance(binding.value, relax.Call) and binding.value.op != tvm.ir.Op.get("relax.call_tir"):
            raise NotImplementedError(f"TVM has no kernel for {getattr(binding.value.op, 'name', 'it')}")
    fused = builder.add_func(inner.without_attr("global_symbol").with_attr("Primitive", 1), "fused")
    parameters = [relax.Var(parameter.name, parameter.ty) for parameter in inner.params]
    with builder.function("caller", parameters):
        with builder.dataflow():
            result = builder.emit_output(relax.Call(fused, parameters))
        builder.emit_func_output(result)
    module = builder.get()
    del module["main"]
    function = passes.FuseTIR()(module)["fused"]
    _check_signature(function, definition)
    return _without_hints(function).with_attr("global_symbol", "main")


def _without_hints(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM marks its scatters' loops with an attribute that its own code generator then warns about."""

    def unwrapped(statement: tirx.AttrStmt) -> Any:
        return statement.body if statement.attr_key == "pragma_scope" else statement

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.AttrStmt, unwrapped)))


def _check_signature(function: tirx.PrimFunc, definition: Definition) -> None:
    taken = [(tuple(map(int, buffer.shape)), str(buffer.dtype)) for buffer in function.params]
    given = [(argument.shape, argument.dtype) for argument in (*definition.inputs, *definition.outputs)]
    if taken != given:
        raise NotImplementedError(f"TVM's kernel takes {taken}, where ONNX has {given}")


@relax.expr_functor.mutator
class _ConstantsAsCode(relax.PyExprMutator):  # type: ignore[misc]
    """A kernel has no constant data, so each small table becomes an expression."""

    def visit_generic_const_(self, constant: tvm.ir.GenericConst) -> relax.Expr:
        return self._table(constant.value.numpy()) if isinstance(constant.value, tvm.runtime.Tensor) else constant

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        if call.op == tvm.ir.Op.get("relax.shape_to_tensor"):
            return self._table(np.array([int(size) for size in call.args[0].ty.values], dtype=np.int64))
        return self.visit_expr_post_order(call)

    def _table(self, values: Any) -> relax.Expr:
        return self.builder_.emit_te(lambda: table(values))


def inlined_blocks(schedule: s_tir.Schedule, most_repeats: float) -> Iterator[tuple[Any, list[Any]]]:
    """Inlines each block whose work that repeats at most so often. Gives the others, with their independent loops.

    Inlining copies a block's expression to each place that reads it, and along a chain those copies multiply. So a
    block that is read in many places stays, and if they all read one element, it moves into its reader's loops.
    """
    root = schedule.get_sblock("root")
    moved = set()
    for block in reversed(schedule.get_child_blocks(root)):
        writer = schedule.get(block)
        consumers = schedule.get_consumers(block)
        readers = [schedule.get(consumer) for consumer in consumers]
        nests = _distinct_nests(schedule, consumers)
        uses = sum(extent(schedule, loops) for loops in nests)
        if writer.reads and uses > most_repeats * extent(schedule, schedule.get_loops(block)):
            continue
        with suppress(s_tir.ScheduleError):
            if not writer.reads or _is_seldom_read(writer, readers):
                schedule.compute_inline(block)
            elif len(nests) == 1 and nests[0] and all(_is_elementwise(reader, writer) for reader in readers):
                schedule.compute_at(block, nests[0][-1])
                moved.add(writer.name_hint)
                schedule.set_scope(block, 0, "local")
    for block in schedule.get_child_blocks(root):
        if schedule.get(block).name_hint not in moved:
            yield block, _independent_loops(schedule, block)


def _distinct_nests(schedule: s_tir.Schedule, blocks: list[Any]) -> list[list[Any]]:
    """The loops around each block, given once for blocks that share them."""
    nests = {}
    for block in blocks:
        loops = schedule.get_loops(block)
        nests[schedule.get(loops[-1] if loops else block)] = loops
    return list(nests.values())


def _is_seldom_read(writer: s_tir.SBlock, readers: list[s_tir.SBlock]) -> bool:
    if sum(len(_loads(reader, writer)) for reader in readers) > _MOST_LOADS:
        return False
    return sum(_copies(reader.body, writer, {}) for reader in readers) <= _MOST_COPIES


def _reads(load: tvm.ir.TensorLoad, writer: s_tir.SBlock) -> bool:
    return any(load.source.same_as(region.source) for region in writer.writes)


def _loads(reader: s_tir.SBlock, writer: s_tir.SBlock) -> list[tvm.ir.TensorLoad]:
    """The places where one block's expression reads another's result."""
    found: list[tvm.ir.TensorLoad] = []
    tvm_ffi.structural_walk(reader.body, (tvm.ir.TensorLoad, found.append))
    return [load for load in found if _reads(load, writer)]


def _copies(code: Any, writer: s_tir.SBlock, by_name: dict[tirx.Var, int]) -> int:
    """How often the code would read the block's result if each name were replaced by its expression."""
    counts: list[int] = []

    def count_let(let: tirx.Let) -> tvm_ffi.WalkResult:
        by_name[let.var] = _copies(let.value, writer, by_name)
        counts.append(_copies(let.body, writer, by_name))
        return tvm_ffi.WalkResult.SKIP

    callbacks = [
        (tirx.Let, count_let),
        (tirx.Var, lambda name: counts.append(by_name.get(name, 0))),
        (tvm.ir.TensorLoad, lambda load: counts.append(_reads(load, writer))),
    ]
    tvm_ffi.structural_walk(code, callbacks, order="pre")
    return sum(counts)


def _is_elementwise(reader: s_tir.SBlock, writer: s_tir.SBlock) -> bool:
    """Whether neither sums, and each of the reader's results needs only the writer's at the same place."""
    if any(axis.iter_type != tirx.IterVar.DataPar for axis in (*reader.iter_vars, *writer.iter_vars)):
        return False
    sizes = [int(axis.dom.extent) for axis in reader.iter_vars]
    if sizes != [int(size) for size in writer.writes[0].source.shape]:
        return False
    return all(
        size == 1 or index.same_as(axis.var)
        for load in _loads(reader, writer)
        for size, index, axis in zip(sizes, load.indices, reader.iter_vars, strict=True)
    )


def extent(schedule: s_tir.Schedule, loops: list[Any]) -> int:
    return math.prod(int(schedule.get(loop).extent) for loop in loops)


def _independent_loops(schedule: s_tir.Schedule, block: Any) -> list[Any]:
    """The outermost loops, as far as the first that sums."""
    loops = []
    for loop, axis in zip(schedule.get_loops(block), schedule.get(block).iter_vars, strict=False):
        if axis.iter_type != tirx.IterVar.DataPar:
            break
        loops.append(loop)
    return loops
