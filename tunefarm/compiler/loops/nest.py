"""Writing a serial loop nest, with a note on each loop of how the schedule should run it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import s_tir, tirx

from tunefarm.core.precision import FLOAT32, FORMATS, Format
from tunefarm.target.gpu_code import sized_name
from tunefarm.target.limits import MAX_SHARED_BYTES

Expr = Any
"""A TVM expression, or a Python number where the value is known."""
Buffer = Any

ZERO = tirx.const(0, "float32")
_KINDS = {"parallel": tirx.ForKind.PARALLEL, "vectorize": tirx.ForKind.VECTORIZED, "unroll": tirx.ForKind.UNROLLED}


def number(value: float) -> Expr:
    return tirx.const(value, "float32")


def smaller(left: Expr, right: Expr) -> Expr:
    return min(left, right) if isinstance(left, int) and isinstance(right, int) else tirx.min(left, right)


def larger(left: Expr, right: Expr) -> Expr:
    return max(left, right) if isinstance(left, int) and isinstance(right, int) else tirx.max(left, right)


def both(*conditions: Expr) -> Expr:
    open_ones = [condition for condition in conditions if not isinstance(condition, bool)]
    if any(condition is False for condition in conditions):
        return False
    return tirx.all(*open_ones) if open_ones else True


def either(one: Expr, other: Expr) -> Expr:
    if isinstance(one, bool):
        return one or other
    return other or one if isinstance(other, bool) else tirx.any(one, other)


def format_of(buffer: Buffer) -> Format:
    """A buffer of integers counts as float32, whose values are loaded and stored as they are."""
    return FORMATS.get(str(buffer.dtype), FLOAT32)


def load(buffer: Buffer, index: Expr) -> Expr:
    """A narrow format is for storage alone: it is widened here, and narrowed by `Nest.store`."""
    return format_of(buffer).widen(buffer[index])


def load_if(condition: Expr, buffer: Buffer, index: Expr, otherwise: Expr = ZERO) -> Expr:
    if isinstance(condition, bool):
        return load(buffer, index) if condition else otherwise
    return tirx.if_then_else(condition, load(buffer, index), otherwise)


def declare(name: str, shape: Sequence[int], dtype: str = "float32", scope: str = "global") -> Buffer:
    return tirx.decl_buffer(tuple(shape), dtype, name, scope=scope, layout=None)


class Nest:
    """The function is a correct program as it stands; the schedule only says how its loops run."""

    def __init__(self) -> None:
        self._bodies: list[list[Any]] = [[]]
        self._marks: list[tuple[str, str]] = []
        self._branches = 0
        self._vector: tuple[Expr, int, list[Any]] | None = None
        """The index and the extent of the vector loop that is open, and the statements before it."""

    @property
    def in_vector(self) -> bool:
        return self._vector is not None

    @contextmanager
    def loop(self, extent: Expr, how: str = "serial") -> Iterator[Expr]:
        """`how` is `serial`, `parallel`, `vectorize`, `unroll`, or a CUDA index such as `threadIdx.x`."""
        if isinstance(extent, int) and extent == 1 and "Idx" not in how:
            yield 0
            return
        index = tirx.Var(f"i{len(self._bodies)}", "int32")
        self._bodies.append([])
        outside = self._vector
        if how == "vectorize":
            self._vector = (index, extent, self._bodies[-2])
        yield index
        self._vector = outside
        body = self._close()
        # A schedule changes a loop under an `if` in place, which spoils the workload in MetaSchedule's database as
        # that is loaded. Such a loop is therefore written in its final form.
        final = self._branches and how in _KINDS
        if how != "serial" and not final:
            # A trace can reach a loop only through a block inside it.
            self._marks.append((f"loop{len(self._marks)}", how))
            body = _block(self._marks[-1][0], body)
        self._bodies[-1].append(tirx.For(index, 0, extent, _KINDS[how] if final else tirx.ForKind.SERIAL, body))

    def unrolled(self, extent: int) -> Any:
        return self.loop(extent, "unroll")

    def vector(self, extent: int) -> Any:
        return self.loop(extent, "vectorize")

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._bodies.append([])
        self._branches += condition is not True
        marked = len(self._marks)
        yield
        self._branches -= condition is not True
        body = self._close()
        if condition is False:
            del self._marks[marked:]
        else:
            self._bodies[-1].append(body if condition is True else tirx.IfThenElse(condition, body, None))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows a `when` whose condition is not known beforehand."""
        branch = self._bodies[-1].pop()
        self._bodies.append([])
        self._branches += 1
        yield
        self._branches -= 1
        body = self._close()
        self._bodies[-1].append(tirx.IfThenElse(branch.condition, branch.then_case, body))

    def let(self, value: Expr) -> Expr:
        name = tirx.Var("v", value.ty)
        self._bodies[-1].append(tirx.Bind(name, value))
        return name

    def held(self, value: Expr) -> Expr:
        """A name for a value that passes through a register. TVM replaces the name from `let` by its expression."""
        lane, lanes, statements = self._vector or (0, 1, self._bodies[-1])
        register = declare("held", [lanes], scope="local")
        # Inside a vector loop, TVM would shrink it to one element, which all lanes would then share.
        statements.append(tirx.AllocBuffer(register))
        self.store(register, lane, value)
        return self.let(register[lane])

    def opaque(self, index: Expr) -> Expr:
        """Worked out once, and hidden from TVM, whose analysis of a buffer's range fails on terms that cancel."""
        kept = self.scratch("kept", 1, dtype="int32")
        self.store(kept, 0, index)
        return kept[0]

    def scratch(self, name: str, *shape: int, dtype: str = "float32", scope: str = "local") -> Buffer:
        """Lives until the enclosing loop's iteration ends. `global` is for what is too large for a stack."""
        buffer = declare(name, shape, dtype, scope)
        self._bodies[-1].append(tirx.AllocBuffer(buffer))
        return buffer

    def shared(self, name: str, size: int, dtype: str = "uint32") -> Buffer:
        """A block's shared memory, up to `shared_bytes_of` its GPU. Beyond 48 KB, a kernel can have no other."""
        size_bytes = size * tvm.DataType(dtype).bits // 8
        if size_bytes <= MAX_SHARED_BYTES:
            return self.scratch(name, size, dtype=dtype, scope="shared")
        return self.scratch(sized_name(name, size_bytes), size, dtype=dtype, scope="shared.dyn")

    def store(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        self.put(buffer, index, format_of(buffer).narrow(value))

    def put(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        """Stores what already has the buffer's type."""
        self._bodies[-1].append(tirx.BufferStore(buffer, value, list(index) if isinstance(index, tuple) else [index]))

    def do(self, call: Expr) -> None:
        self._bodies[-1].append(tirx.Evaluate(call))

    def prefetch(self, buffer: Buffer, index: Expr) -> None:
        read, second_level, data = 0, 2, 1
        self.do(tirx.call_intrin("void", "tirx.prefetch", tirx.address_of(buffer[index]), read, second_level, data))

    def function(self, parameters: Sequence[Buffer]) -> tirx.PrimFunc:
        attributes = tvm.ir.make_node("ir.DictAttrs", **{"global_symbol": "main", "s_tir": True, "tirx.noalias": True})
        return tirx.PrimFunc(parameters, _block("root", tirx.stmt_seq(*self._bodies[0])), attrs=attributes)

    def apply(self, schedule: s_tir.Schedule) -> None:
        for name, how in self._marks:
            loop = schedule.get_loops(schedule.get_sblock(name))[-1]
            if "Idx" not in how:
                getattr(schedule, how)(loop)
                continue
            schedule.bind(loop, how)
            if how == "blockIdx.x":
                # NVRTC unrolls a `#pragma unroll` in a fraction of the time that TVM takes to write the copies out.
                schedule.annotate(loop, "pragma_unroll_explicit", 0)

    def _close(self) -> Any:
        return tirx.stmt_seq(*(self._bodies.pop() or [tirx.Evaluate(0)]))


def spread(nest: Nest, count: int, lanes: int, how: str) -> Iterator[tuple[Expr, Expr]]:
    """Opens loops over `range(count)` in whole vectors and then one narrower one. Gives the position and its lane."""
    whole, rest = divmod(count, lanes)
    if whole:
        with nest.loop(whole, how) as vector, nest.vector(lanes) as lane:
            yield vector * lanes + lane, lane
    if rest:
        with nest.vector(rest) as lane:
            yield whole * lanes + lane, lane


def _block(name: str, body: Any) -> Any:
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], name, body))
