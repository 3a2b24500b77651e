"""Depthwise convolution of codes on a CPU. A job goes down a strip, and keeps the rows that its window reads."""

from collections.abc import Callable, Iterator, Sequence

from tvm import tirx

from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import Image, KernelBody, moved_back, unravel
from tunefarm.compiler.loops.nest import Buffer, Expr, both, either, smaller
from tunefarm.compiler.loops.vectors import converted, filled, picked, ramp, reinterpreted
from tunefarm.compiler.variants.cpu.finish import Patch, write_sums
from tunefarm.compiler.variants.cpu.integer_depthwise.space import IntegerDepthwise
from tunefarm.compiler.variants.cpu.integer_tile import IntegerTile, Run
from tunefarm.compiler.variants.cpu.register_tile import kernel_of_jobs
from tunefarm.compiler.variants.variant import Knobs
from tunefarm.target.limits import ceil_div

_MOST_UNROLLED_ROWS = 3


class DepthwiseRows:
    """Works on a panel of `columns` channels. The rows lie as [row][cell][channel][depth], and so do the weights."""

    def __init__(self, body: KernelBody, choices: IntegerDepthwise, knobs: Knobs, columns: int) -> None:
        self.body, self.nest, self.choices, self.conv = body, body.nest, choices, choices.operator
        self.window, self.atom = self.conv.window, choices.machine.atom
        self.run, self.lanes, self.by_channel = knobs["run"], knobs["lanes"], knobs["by_channel"]
        self.columns = columns
        self.source = body.image(self.conv.source)
        packed = body.pack(self.conv, ("tap", self.window.taps, 1), ("group", self.conv.channels, 1))
        self._packed = Image(packed, 0, self.conv.channels, 1)
        self._slots = self.window.reach(0, 1)
        self._filled = min(self.lanes, self.conv.channels)

    def go_down(self, batch: Expr, top: Expr, rows: int, first: Expr, fetch: Callable[[Expr], Image]) -> Iterator[Expr]:
        """Opens a loop over so many rows of outputs, in the panel from the channel `first` on. Gives each row's number.

        The caller then calls `write_row`. `fetch` takes the number of an input row, and gives an image that holds it.
        """
        nest, window, atom = self.nest, self.window, self.atom
        self._first = first
        cell = self.columns * atom.depth
        self._ring = nest.scratch("ring", self._slots * self.choices.cells * cell, dtype=atom.input, scope="global")
        self._arrange_weights()
        height, stride = window.output[0], window.stride[0]
        with nest.loop(smaller(rows, height - top) if height % rows else rows) as step:
            y = top + step
            with nest.loop(self._slots) as below, nest.when(either(step == 0, below >= self._slots - stride)):
                self._copy_row(batch, y * stride + below, fetch)
            yield y

    def _each_group(self) -> Iterator[Expr]:
        """Opens a loop over the panel's channels, `lanes` at a time."""
        with self.nest.loop(ceil_div(self.columns, self.lanes)) as group:
            yield moved_back(group, self.lanes, self.columns)

    def _place(self, cell: Expr, column: Expr) -> Expr:
        """The indices of one register."""
        return ramp((cell * self.columns + column) * self.atom.depth, self.atom.lanes * self.atom.depth)

    def _codes(self, image: Image, batch: Expr, pixel: Expr, column: Expr) -> Expr:
        """Of a group of channels. If there are too few to fill it, they are repeated."""
        return filled(Patch((batch, pixel, self._first + column), 1, self._filled).load(image), self.lanes)

    def _put_cell(self, buffer: Buffer, cell: Expr, column: Expr, codes: Sequence[Expr]) -> None:
        """From a vector of channels for each of its columns."""
        atom, element = self.atom, str(buffer.dtype)
        for first in range(0, self.lanes, atom.lanes):
            lanes = range(first, first + atom.lanes)
            woven = picked(codes, [at * self.lanes + lane for lane in lanes for at in range(atom.depth)])
            if element == "uint8":
                woven = reinterpreted(woven, element) ^ tirx.const(atom.bias, element)
            self.nest.put(buffer, self._place(cell, column + first), converted(woven, element))

    def _arrange_weights(self) -> None:
        nest, atom, shifts, (down, across) = self.nest, self.atom, self.choices.shifts, self.window.kernel
        size = down * len(shifts) * self.columns * atom.depth
        self._weights = nest.scratch("weights", size, dtype=atom.weights, scope="global")
        self._initial = nest.scratch("initial", self.columns, dtype="int32", scope="global") if atom.bias else None
        zeros = tirx.Broadcast(tirx.const(0, "int8"), self.lanes)
        for column in self._each_group():
            with nest.loop(down) as ky:
                row = [self._codes(self._packed, 0, ky * across + kx, column) for kx in range(across)]
                taps = {kx * self.window.dilation[1]: codes for kx, codes in enumerate(row)}
                for number, shift in enumerate(shifts):
                    codes = [taps.get(shift + at, zeros) for at in range(atom.depth)]
                    self._put_cell(self._weights, ky * len(shifts) + number, column, codes)
            if self._initial is not None:
                self._take_off_bias(self._initial, column)

    def _take_off_bias(self, initial: Buffer, column: Expr) -> None:
        """Works out the value that sums must start from, if the atom takes each code with a bias."""
        atom = self.atom
        biases = tirx.Broadcast(tirx.const(atom.bias, atom.input), atom.lanes * atom.depth)
        tile = IntegerTile(self.nest, atom, 1, self.lanes)
        with self.nest.loop(self.window.kernel[0]) as ky:
            for _, shift in self.choices.reads(0):
                for at in range(0, self.lanes, atom.lanes):
                    tile.add(0, at, biases, self._weights_at(ky, shift, column + at))
        self.nest.put(initial, ramp(column, self.lanes), -tile.at(0, ramp(0, self.lanes)))

    def _weights_at(self, ky: Expr, shift: int, column: Expr) -> Expr:
        shifts = self.choices.shifts
        return self._weights[self._place(ky * len(shifts) + shifts.index(shift), column)]

    def _padding(self, column: Expr) -> Expr:
        if not self.conv.padding:
            return tirx.Broadcast(tirx.const(0, "int8"), self.lanes)
        return self._codes(self.body.image(self.conv.padding), 0, 0, column)

    def _copy_row(self, batch: Expr, padded_row: Expr, fetch: Callable[[Expr], Image]) -> None:
        """It takes the place of the oldest."""
        nest, window, cells = self.nest, self.window, self.choices.cells
        row, start = padded_row - window.pad[0], padded_row % self._slots * cells
        with nest.when(both(row >= 0, row < window.image[0])):
            self._copy_cells(fetch(row), batch, row, start)
        with nest.when(either(row < 0, row >= window.image[0])), nest.loop(cells) as cell:
            for column in self._each_group():
                self._put_cell(self._ring, start + cell, column, [self._padding(column)] * self.atom.depth)

    def _copy_cells(self, image: Image, batch: Expr, row: Expr, start: Expr) -> None:
        depth, cells, left, width = self.atom.depth, self.choices.cells, self.window.pad[1], self.window.image[1]

        def codes(x: Expr, column: Expr) -> Expr:
            if isinstance(x, int) and x not in range(width):
                return self._padding(column)
            return self._codes(image, batch, row * width + x, column)

        def copy(cell: Expr, column: Expr) -> None:
            first = cell * depth - left
            self._put_cell(self._ring, start + cell, column, [codes(first + at, column) for at in range(depth)])

        inside = range(ceil_div(left, depth), min(cells, (left + width) // depth))
        if inside:
            with self.nest.loop(len(inside)) as cell:
                for column in self._each_group():
                    copy(inside.start + cell, column)
        for column in self._each_group():
            for cell in (cell for cell in range(cells) if cell not in inside):
                copy(cell, column)

    def write_row(self, batch: Expr, y: Expr) -> None:
        if self.by_channel:
            for column in self._each_group():
                for run, outputs in self._each_run():
                    self._write_run(batch, y, run, outputs, column)
            return
        for run, outputs in self._each_run():
            for column in self._each_group():
                self._write_run(batch, y, run, outputs, column)

    def _each_run(self) -> Iterator[tuple[Expr, int]]:
        """Opens a loop over a row's runs. Gives a run and its outputs, of which the last may have fewer."""
        whole, rest = divmod(self.window.output[1], self.run)
        with self.nest.loop(whole) as run:
            yield run, self.run
        if rest:
            yield whole, rest

    def _write_run(self, batch: Expr, y: Expr, run: Expr, outputs: int, column: Expr) -> None:
        nest, window, atom = self.nest, self.window, self.atom
        initial = None if self._initial is None else Run(self._initial, column)
        tile = IntegerTile(nest, atom, outputs, self.lanes, initial)
        first_cell = run * (self.run * window.stride[1] // atom.depth)
        reads = sorted((cell, output, shift) for output in range(outputs) for cell, shift in self.choices.reads(output))
        with nest.loop(window.kernel[0], "unroll" if window.kernel[0] <= _MOST_UNROLLED_ROWS else "serial") as ky:
            start = (y * window.stride[0] + ky * window.dilation[0]) % self._slots * self.choices.cells
            for at in range(0, self.lanes, atom.lanes):
                for cell, output, shift in reads:
                    codes = self._ring[self._place(start + first_cell + cell, column + at)]
                    tile.add(output, at, codes, self._weights_at(ky, shift, column + at))
        corner = batch, y * window.output[1] + run * self.run, self._first + column
        write_sums(self.body, tile.at, (outputs, self._filled), corner)


def strip_jobs(body: KernelBody, choices: IntegerDepthwise, knobs: Knobs) -> tuple[int, Callable[[Expr], None]]:
    """How many there are, and what writes one."""
    conv, columns = choices.operator, knobs["columns"]
    loops = DepthwiseRows(body, choices, knobs, columns)
    rows = ceil_div(conv.window.output[0], knobs["strips"])
    strips, panels = ceil_div(conv.window.output[0], rows), ceil_div(choices.channels, columns)
    shares = panels if knobs["by_panel"] else 1

    def do_job(job: Expr) -> None:
        batch, strip, share = unravel(job, conv.batch, strips, shares)
        with body.nest.loop(panels // shares) as panel:
            first = moved_back(share + panel, columns, choices.channels)
            for y in loops.go_down(batch, strip * rows, rows, first, lambda _: loops.source):
                loops.write_row(batch, y)

    return conv.batch * strips * shares, do_job


def kernel(choices: IntegerDepthwise, knobs: Knobs) -> Kernel:
    body = KernelBody(choices.definition, choices.device)
    return kernel_of_jobs(body, strip_jobs(body, choices, knobs), "parallel")
