"""A tile of a product of float matrices, held in a CPU's vector registers."""

from collections.abc import Callable, Iterator

from tvm import tirx

from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import KernelBody
from tunefarm.compiler.loops.nest import Expr, Nest, spread
from tunefarm.compiler.variants.cpu.atoms import Atom
from tunefarm.compiler.variants.variant import Knobs

Element = Callable[[Expr, Expr], Expr]
"""The value in a row and a column of a matrix."""


def sharing(knobs: Knobs) -> str:
    """How a loop over jobs runs."""
    return "parallel" if knobs["parallel"] else "serial"


def kernel_of_jobs(body: KernelBody, jobs: tuple[int, Callable[[Expr], None]], how: str) -> Kernel:
    """A kernel that is one loop. `jobs` are how many there are, and what writes one."""
    count, do_job = jobs
    with body.nest.loop(count, how) as job:
        do_job(job)
    return body.kernel()


def shifted(start: Expr, offset: Expr) -> Expr:
    """Their sum. A ramp stays one, since TVM would misjudge which of a buffer's values any other vector reaches."""
    if isinstance(offset, tirx.Ramp):
        return tirx.Ramp(start + offset.base, offset.stride, offset.lanes)
    return start + offset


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
        return self._sums[shifted(row * self.columns, column)]

    def add(self, row: Expr, column: Expr, value: Expr) -> None:
        self.nest.store(self._sums, row * self.columns + column, self.at(row, column) + value)

    def add_product(
        self,
        left: Element,
        right: Element,
        depth: int,
        unroll: int = 1,
        each_turn: Callable[[Expr], None] | None = None,
    ) -> None:
        """Adds the product of two matrices, the left of `depth` columns, in turns of `unroll` steps.

        `each_turn` writes whatever else a turn does, given its number.
        """
        nest = self.nest
        turns, rest = divmod(depth, unroll)
        assert not rest, "A product's depth must be a whole number of turns."
        with nest.loop(turns) as turn:
            if each_turn:
                each_turn(turn)
            with nest.unrolled(unroll) as step:
                term = turn * unroll + step
                for row, column in self.cells():
                    self.add(row, column, left(row, term) * right(term, column))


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
