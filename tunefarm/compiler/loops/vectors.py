"""Vectors that are written out as such, for what a vector loop cannot say: joining, reordering and packing lanes.

A vector may be several registers long. LLVM then takes each step through all of them, so that their latencies overlap.
"""

from collections.abc import Iterable, Sequence

from tvm import tirx

from tunefarm.compiler.loops.nest import Buffer, Expr, Nest
from tunefarm.target.limits import ceil_div


def lanes_of(vector: Expr) -> int:
    return int(vector.ty.dtype.lanes)


def element_of(vector: Expr) -> str:
    return str(vector.ty.dtype).partition("x")[0]


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"{element}x{lanes}"


def ramp(first: Expr, count: int, step: int = 1) -> Expr:
    """The indices of so many elements."""
    return first if count == 1 else tirx.Ramp(first, step, count)


def converted(vector: Expr, element: str) -> Expr:
    return vector.astype(vector_type(element, lanes_of(vector)))


def reinterpreted(vector: Expr, element: str, lanes: int | None = None) -> Expr:
    return tirx.reinterpret(vector_type(element, lanes or lanes_of(vector)), vector)


def picked(vectors: Sequence[Expr], places: Iterable[int]) -> Expr:
    """Some lanes of these vectors, which are numbered in one run."""
    places = list(places)
    if len(vectors) == 1 and lanes_of(vectors[0]) == 1:
        return vectors[0] if len(places) == 1 else tirx.Broadcast(vectors[0], len(places))
    if len(vectors) == 1 and places == list(range(lanes_of(vectors[0]))):
        return vectors[0]
    # TVM refuses a result that has more lanes than its operands.
    return tirx.Shuffle(list(vectors) * ceil_div(len(places), sum(map(lanes_of, vectors))), places)


def filled(vector: Expr, lanes: int) -> Expr:
    """Repeated until it has so many lanes."""
    count = lanes_of(vector)
    return picked([vector], [lane % count for lane in range(lanes)])


def joined(vectors: Sequence[Expr]) -> Expr:
    return picked(vectors, range(sum(map(lanes_of, vectors))))


def cut(vector: Expr, lanes: int) -> list[Expr]:
    """Into pieces of so many lanes, and then one that has the rest."""
    total = lanes_of(vector)
    return [picked([vector], range(first, min(first + lanes, total))) for first in range(0, total, lanes)]


def intrinsic(name: str, element: str, *operands: Expr, lanes: int | None = None) -> Expr:
    """One of LLVM's. Unless `lanes` are given, it has those of its first operand."""
    return tirx.call_llvm_pure_intrin(vector_type(element, lanes or lanes_of(operands[0])), f"llvm.{name}", *operands)


def held(nest: Nest, vector: Expr) -> Expr:
    """A name that TVM neither writes out again at each reading, nor simplifies through."""
    return in_scratch(nest, vector)[ramp(0, lanes_of(vector))]


def in_scratch(nest: Nest, vector: Expr) -> Buffer:
    registers = nest.scratch("held", lanes_of(vector), dtype=element_of(vector))
    nest.put(registers, ramp(0, lanes_of(vector)), vector)
    return registers


def in_powers_of_two(count: int, most: int) -> list[tuple[int, int, int]]:
    """Cuts `range(count)` into pieces of at most `most`. Gives for each size its first place, itself and its number."""
    found = []
    done = 0
    size = 1 << most.bit_length() - 1
    while done < count:
        if number := (count - done) // size:
            found.append((done, size, number))
            done += number * size
        size //= 2
    return found
