"""A tile of a matrix product, held in a CPU's vector registers."""

from collections.abc import Callable, Iterator
from functools import reduce
from operator import add

from tvm import tirx

from tunefarm.compiler.loops.nest import Expr, Nest, spread
from tunefarm.compiler.variants.cpu.atoms import Atom
from tunefarm.compiler.variants.variant import Knobs

Element = Callable[[Expr, Expr], Expr]
"""The value in a row and a column of a matrix."""


def sharing(knobs: Knobs) -> str:
    """How a loop over jobs runs."""
    return "parallel" if knobs["parallel"] else "serial"


def each_cell(nest: Nest, rows: int, columns: int, lanes: int, how: str, down: bool) -> Iterator[tuple[Expr, Expr]]:
    """Opens loops over a tile, with vectors across it or `down` it: whichever way its results are adjacent."""
    if down and rows > 1:
        with nest.loop(columns) as column, nest.vector(rows) as row:
            yield row, column
        return
    with nest.loop(rows, how) as row:
        for column, _ in spread(nest, columns, lanes, how):
            yield row, column


class RegisterTile:
    def __init__(self, nest: Nest, atom: Atom, rows: int, columns: int) -> None:
        self.nest, self.atom, self.rows, self.columns = nest, atom, rows, columns
        self._sums = nest.scratch("sums", rows * columns, dtype=atom.accumulator)
        for row, column in self.cells():
            nest.store(self._sums, row * columns + column, tirx.const(0, atom.accumulator))

    def cells(self) -> Iterator[tuple[Expr, Expr]]:
        return each_cell(self.nest, self.rows, self.columns, self.atom.lanes, "unroll", down=False)

    def at(self, row: Expr, column: Expr) -> Expr:
        return self._sums[row * self.columns + column]

    def add_product(self, left: Element, right: Element, depth: int, unroll: int = 1) -> None:
        """Adds the product of two matrices, the left of `depth` columns, in turns of `unroll` steps of the atom."""
        nest, atom = self.nest, self.atom
        turns, rest = divmod(depth, unroll * atom.depth)
        assert not rest, "A product's depth must be a whole number of turns."
        with nest.loop(turns) as turn, nest.unrolled(unroll) as step:
            terms = [(turn * unroll + step) * atom.depth + term for term in range(atom.depth)]
            for row, column in self.cells():
                products = (
                    left(row, term).astype(atom.accumulator) * right(term, column).astype(atom.accumulator)
                    for term in terms
                )
                nest.store(self._sums, row * self.columns + column, self.at(row, column) + reduce(add, products))


def panel_widths(nest: Nest, panel: Expr, width: int, total: int) -> Iterator[int]:
    """How many of a panel's columns exist. A last, partial panel gets a branch of its own, so both keep vectors."""
    whole, rest = divmod(total, width)
    if not whole or not rest:
        yield rest or width
        return
    with nest.when(panel < whole):
        yield width
    with nest.otherwise():
        yield rest
