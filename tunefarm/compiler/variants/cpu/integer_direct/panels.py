"""The weights of a direct convolution of codes: how they are packed, and what a job makes of them before its tiles."""

import math
from functools import reduce
from operator import add

from tvm import tirx

from tunefarm.compiler.loops.kernel_body import KernelBody
from tunefarm.compiler.loops.nest import Buffer, Expr
from tunefarm.compiler.loops.vectors import picked, ramp
from tunefarm.compiler.variants.cpu.integer_direct.space import IntegerDirect
from tunefarm.compiler.variants.cpu.integer_tile import IntegerTile, Run
from tunefarm.target.limits import ceil_div


class Panels:
    """A tile reads its panel as [run][step][column][depth]."""

    def __init__(self, body: KernelBody, choices: IntegerDirect, columns: int, widen: bool) -> None:
        conv, atom = choices.operator, choices.machine.atom
        self.nest, self.choices, self.atom, self.columns, self.widen = body.nest, choices, atom, columns, widen
        self.size = choices.depth * columns
        self._first: Expr = 0
        self._copies: Buffer | None = None
        self._initial: Buffer | None = None
        if choices.straddles:
            self._packed = body.pack_panels(conv, columns)
        else:
            self._packed = body.pack(
                conv,
                ("group", conv.groups, 1),
                ("filter", ceil_div(conv.filters // conv.groups, columns), columns),
                ("tap", conv.window.taps, 1),
                ("channel", ceil_div(conv.channels // conv.groups, atom.depth), atom.depth),
                ("filter", columns, 1),
                ("channel", atom.depth, 1),
            )

    def weights(self, panel: Expr) -> Run:
        if self._copies is None:
            return Run(self._packed, panel * self.size)
        return Run(self._copies, (panel - self._first) * self.size)

    def initial_sums(self, panel: Expr) -> Run | None:
        """They take off what the atom's bias adds."""
        return None if self._initial is None else Run(self._initial, (panel - self._first) * self.columns)

    def prepare(self, first: Expr, count: int) -> None:
        """Makes so many panels ready, for as long as the loop that is open lasts."""
        nest, atom = self.nest, self.atom
        self._first = first
        if self.choices.straddles or self.widen:
            self._copies = nest.scratch("panels", count * self.size, dtype=atom.weights, scope="global")
            with nest.loop(count) as step:
                (self._interleave if self.choices.straddles else self._widen)(first + step)
        if atom.bias:
            self._initial = nest.scratch("initial", count * self.columns, dtype=atom.accumulator, scope="global")
            with nest.loop(count) as step:
                self._add_up(first + step)

    def _widen(self, panel: Expr) -> None:
        packed, copy = Run(self._packed, panel * self.size), self.weights(panel)
        factors, step_size = self.atom.lanes * self.atom.depth, self.columns * self.atom.depth
        with self.nest.loop(self.size // step_size) as step:
            for offset in range(0, step_size, factors):
                at = step * step_size + offset
                values = packed.vector(at, factors, self.atom.weights)
                self.nest.put(copy.buffer, ramp(copy.start + at, factors), values)

    def _interleave(self, panel: Expr) -> None:
        """From [run][term][column], with zeros after each run's last term."""
        choices, atom, columns = self.choices, self.atom, self.columns
        terms, copy = choices.operator.depth // choices.runs, self.weights(panel)
        zeros = tirx.Broadcast(tirx.const(0, atom.weights), atom.lanes)
        order = [term * atom.lanes + lane for lane in range(atom.lanes) for term in range(atom.depth)]
        with self.nest.loop(choices.runs) as run, self.nest.loop(columns // atom.lanes) as vector:
            packed = Run(self._packed, (panel * choices.runs + run) * terms * columns + vector * atom.lanes)
            for step in range(choices.run_steps):
                own = range(step * atom.depth, (step + 1) * atom.depth)
                lines = [packed.vector(at * columns, atom.lanes, atom.weights) if at < terms else zeros for at in own]
                at = ((run * choices.run_steps + step) * columns + vector * atom.lanes) * atom.depth
                self.nest.put(copy.buffer, ramp(copy.start + at, len(order)), picked(lines, order))

    def _add_up(self, panel: Expr) -> None:
        """Steps take turns among several sums, since one alone would wait for the instruction's latency."""
        nest, atom, weights, initial = self.nest, self.atom, self.weights(panel), self.initial_sums(panel)
        assert initial is not None
        steps, factors = self.choices.depth // atom.depth, atom.lanes * atom.depth
        ways = math.gcd(steps, atom.latency)
        width = ways * self.columns
        biases = tirx.Broadcast(tirx.const(atom.bias, atom.input), factors)
        tile = IntegerTile(nest, atom, 1, width)
        with nest.loop(steps // ways) as turn:
            for _, column in tile.vectors():
                tile.add(0, column, biases, weights.vector((turn * width + column) * atom.depth, factors, atom.weights))
        for column in range(0, self.columns, atom.lanes):
            parts = [tile.at(0, ramp(at, atom.lanes)) for at in range(column, width, self.columns)]
            nest.put(initial.buffer, ramp(initial.start + column, atom.lanes), -reduce(add, parts))
