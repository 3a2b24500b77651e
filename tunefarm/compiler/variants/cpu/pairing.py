"""The corrections for Winograd's inner product of 1968, which takes two steps of a sum with one multiplication.

With factors a and b of a row, and v and w of a column, av + bw = (a + w)(b + v) − ab − vw. So a tile's sums start
from a term for their row and one for their column, which many tiles share. A step's partner lies half a run further on.
"""

from collections.abc import Iterable

from tvm import tirx

from tunefarm.compiler.loops.nest import Expr, Nest
from tunefarm.compiler.loops.vectors import in_powers_of_two, joined, ramp
from tunefarm.compiler.variants.cpu.atoms import Atom
from tunefarm.compiler.variants.cpu.integer_tile import IntegerTile, Run, Wrapping


def row_term(nest: Nest, atom: Atom, runs: Iterable[Run], pairs: int) -> Expr:
    """`runs` may open loops. Each has so many pairs of steps."""
    factors, half = atom.lanes * atom.depth, pairs * atom.depth
    tile = IntegerTile(nest, atom, 1, atom.lanes)
    for run in runs:
        for first, count, times in in_powers_of_two(half, factors):
            filling = [tirx.Broadcast(tirx.const(0, atom.input), count)] * (factors // count - 1)
            with nest.loop(times) as vector:
                early, late = (run.vector(start + first + vector * count, count, atom.input) for start in (0, half))
                tile.add(0, 0, joined([early, *filling]), joined([late, *filling]))
    negated = Wrapping(tile.at(0, ramp(0, atom.lanes))) * -1
    return tirx.call_llvm_pure_intrin(atom.accumulator, "llvm.vector.reduce.add", negated.vector)


def put_column_terms(nest: Nest, atom: Atom, runs: Iterable[Run], pairs: int, columns: int, terms: Run) -> None:
    """Each run lies as [step][column][depth]."""
    factors, step_size = atom.lanes * atom.depth, columns * atom.depth
    tile = IntegerTile(nest, atom, 1, columns)
    for run in runs:
        with nest.loop(pairs) as step:
            for _, column in tile.vectors():
                places = ((step + later) * step_size + column * atom.depth for later in (0, pairs))
                tile.add(0, column, *(run.vector(place, factors, atom.weights) for place in places))
    for _, column in tile.vectors():
        negated = Wrapping(tile.at(0, ramp(column, atom.lanes))) * -1
        nest.put(terms.buffer, ramp(terms.start + column, atom.lanes), negated.vector)
