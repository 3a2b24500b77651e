"""A batch of matrix products on a GPU: block tiles in shared memory, thread tiles in registers."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from tunefarm.compiler.loops.kernel_body import digits
from tunefarm.compiler.loops.nest import ZERO, Buffer, Expr, Nest, both, load_if, smaller
from tunefarm.compiler.spaces.sizes import FLOAT4
from tunefarm.target.limits import ceil_div


@dataclass(frozen=True)
class Product:
    batches: int
    rows: int
    columns: int
    depth: int
    left: Buffer
    left_width: int
    """How many values along the depth one load may take."""
    left_at: Callable[[Expr, Expr, Expr, Expr], tuple[Expr, Expr]]
    """From the batch, the row, the step and the depth within it: whether the value exists, and its index."""
    right: Buffer
    """As [batch][block of columns][depth][column]."""
    fold: int
    """How many adjacent rows make one result."""
    put: Callable[[Expr, Expr, Expr, Callable[[int, Expr], Expr]], None]
    """Takes the batch, the result's row, the first of four columns, and the sums by row of the fold and column."""


class _Tiled:
    """Each phase is a loop over the threads, and TVM puts the barriers between them.

    A thread's rows and columns come in runs of four, a block's width apart, so that its float4 reads of shared memory
    meet no bank conflict.
    """

    def __init__(self, nest: Nest, product: Product, knobs: Mapping[str, int]) -> None:
        self.nest, self.product = nest, product
        self.rows, self.columns, self.step = knobs["rows"], knobs["columns"], knobs["step"]
        self.grid, self.prefetch = (knobs["threads_down"], knobs["threads_across"]), knobs["prefetch"]
        self.threads = self.grid[0] * self.grid[1]
        self.height, self.width = self.rows * self.grid[0], self.columns * self.grid[1]
        self.pitch, self.run = self.height + FLOAT4, min(self.rows, FLOAT4)
        self.left_units = self.height * self.step // product.left_width
        self.right_units = self.width * self.step // FLOAT4

    def emit(self) -> None:
        nest, product = self.nest, self.product
        steps, self.panels = ceil_div(product.depth, self.step), ceil_div(product.columns, self.width)
        with (
            nest.loop(ceil_div(product.rows, self.height), "blockIdx.x") as self.block,
            nest.loop(self.panels, "blockIdx.y") as self.panel,
            nest.loop(product.batches, "blockIdx.z") as self.batch,
        ):
            self._allocate()
            with self._threads() as thread, nest.unrolled(self.rows * self.columns) as cell:
                nest.store(self.sums, (thread, cell), ZERO)
            if self.prefetch:
                self._fetch(0)
            with nest.loop(steps) as step:
                if not self.prefetch:
                    self._fetch(step)
                self._share()
                if self.prefetch:
                    with nest.when(step + 1 < steps):
                        self._fetch(step + 1)
                self._multiply()
            self._write()

    def _threads(self) -> Expr:
        return self.nest.loop(self.threads, "threadIdx.x")

    def _allocate(self) -> None:
        scratch, threads = self.nest.scratch, self.threads
        self.left_tile = scratch("left_tile", self.step * self.pitch, scope="shared")
        self.right_tile = scratch("right_tile", self.step * self.width, scope="shared")
        self.sums = scratch("sums", threads, self.rows * self.columns)
        self.left_next = scratch("left_next", threads, ceil_div(self.left_units, threads) * self.product.left_width)
        self.right_next = scratch("right_next", threads, ceil_div(self.right_units, threads) * FLOAT4)

    def _shares(self, thread: Expr, units: int) -> Iterator[tuple[Expr, Expr]]:
        """The loads of a tile that fall to this thread: its own count of each, and the tile's."""
        with self.nest.unrolled(ceil_div(units, self.threads)) as turn:
            unit = turn * self.threads + thread
            with self.nest.when(units % self.threads == 0 or unit < units):
                yield turn, unit

    def _left_place(self, unit: Expr) -> tuple[Expr, Expr]:
        width = self.product.left_width
        row, part = digits(unit, self.height, self.step // width)
        return row, part * width

    def _fetch(self, step: Expr) -> None:
        nest, product = self.nest, self.product
        whole, width = product.depth % self.step == 0, product.left_width
        with self._threads() as thread:
            for turn, unit in self._shares(thread, self.left_units):
                row, depth = self._left_place(unit)
                row = self.block * self.height + row
                row = smaller(row, product.rows - 1) if product.rows % self.height else row
                exists, index = product.left_at(self.batch, row, step, depth)
                exists = both(exists, whole or step * self.step + depth < product.depth)
                with nest.vector(width) as lane:
                    nest.store(
                        self.left_next, (thread, turn * width + lane), load_if(exists, product.left, index + lane)
                    )
            for turn, unit in self._shares(thread, self.right_units):
                offset = step * self.step * self.width + unit * FLOAT4
                index = (self.batch * self.panels + self.panel) * product.depth * self.width + offset
                with nest.vector(FLOAT4) as lane:
                    value = load_if(whole or offset < product.depth * self.width, product.right, index + lane)
                    nest.store(self.right_next, (thread, turn * FLOAT4 + lane), value)

    def _share(self) -> None:
        nest, width = self.nest, self.product.left_width
        with self._threads() as thread:
            for turn, unit in self._shares(thread, self.left_units):
                row, depth = self._left_place(unit)
                with nest.unrolled(width) as lane:
                    value = self.left_next[thread, turn * width + lane]
                    nest.store(self.left_tile, (depth + lane) * self.pitch + row, value)
            for turn, unit in self._shares(thread, self.right_units):
                with nest.vector(FLOAT4) as lane:
                    nest.store(self.right_tile, unit * FLOAT4 + lane, self.right_next[thread, turn * FLOAT4 + lane])

    def _multiply(self) -> None:
        nest = self.nest
        with self._threads() as thread, nest.unrolled(self.step) as depth:
            down, across = digits(thread, *self.grid)
            left, right = nest.scratch("left", self.rows), nest.scratch("right", self.columns)
            with nest.unrolled(self.rows // self.run) as part, nest.vector(self.run) as lane:
                place = depth * self.pitch + (part * self.grid[0] + down) * self.run + lane
                nest.store(left, part * self.run + lane, self.left_tile[place])
            with nest.unrolled(self.columns // FLOAT4) as part, nest.vector(FLOAT4) as lane:
                place = depth * self.width + (part * self.grid[1] + across) * FLOAT4 + lane
                nest.store(right, part * FLOAT4 + lane, self.right_tile[place])
            with nest.unrolled(self.rows) as row, nest.unrolled(self.columns) as column:
                cell = (thread, row * self.columns + column)
                nest.store(self.sums, cell, self.sums[cell] + left[row] * right[column])

    def _write(self) -> None:
        nest, product, fold = self.nest, self.product, self.product.fold
        with (
            self._threads() as thread,
            nest.unrolled(self.rows // self.run) as part,
            nest.unrolled(self.run // fold) as result,
            nest.unrolled(self.columns // FLOAT4) as quad,
        ):
            down, across = digits(thread, *self.grid)
            row = self.block * (self.height // fold) + (part * self.grid[0] + down) * (self.run // fold) + result
            column = self.panel * self.width + (quad * self.grid[1] + across) * FLOAT4
            first = (part * self.run + result * fold) * self.columns + quad * FLOAT4
            within = both(
                product.rows % self.height == 0 or row < product.rows // fold,
                product.columns % self.width == 0 or column < product.columns,
            )
            with nest.when(within):
                product.put(
                    self.batch,
                    row,
                    column,
                    lambda corner, lane: self.sums[thread, first + corner * self.columns + lane],
                )


def multiply(nest: Nest, product: Product, knobs: Mapping[str, int]) -> None:
    _Tiled(nest, product, knobs).emit()
