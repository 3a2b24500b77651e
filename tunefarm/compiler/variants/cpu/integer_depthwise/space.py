"""The knobs of a depthwise convolution of codes on a CPU, and an estimate of what each choice costs."""

import math
from functools import cached_property
from itertools import product

from tunefarm.compiler.graph.forms.images import Conv
from tunefarm.compiler.variants.cpu.atoms import product_atom
from tunefarm.compiler.variants.cpu.machine import (
    LINE_BYTES,
    OUTER_BYTES_PER_CYCLE,
    Machine,
    OnCpu,
    power_of_two_within,
)
from tunefarm.compiler.variants.variant import Knobs, Traits, combinations
from tunefarm.target.limits import ceil_div

_MOST_PANELS = 32
_LONGEST_RUN = 8
_SHUFFLED_BYTES = 16
"""Fewer of a pixel's codes take as many instructions to interleave."""
_CONSTANT_CYCLES = 5
"""To fold the steps' constants for a register of channels."""


class IntegerDepthwise(OnCpu[Conv]):
    """The atom sums `depth` adjacent columns of a channel, so a row is copied with each such *cell* in one lane.

    A window may start anywhere in a cell. Its *shift* against a cell is the column of the window, perhaps before its
    first, on which the cell starts. Each shift has weights of its own, with zeros for the columns that are no taps.
    """

    @cached_property
    def machine(self) -> Machine:
        return Machine(self.device.cpu, product_atom(self.device.cpu))

    @cached_property
    def channels(self) -> int:
        """At least enough to fill a register."""
        return max(self.operator.channels, self.machine.atom.lanes)

    @cached_property
    def period(self) -> int:
        """After so many outputs, a window starts at the start of a cell again."""
        depth = self.machine.atom.depth
        return depth // math.gcd(depth, self.operator.window.stride[1])

    @cached_property
    def cells(self) -> int:
        """Of a padded row."""
        window = self.operator.window
        return ceil_div(window.reach(1, window.output[1]), self.machine.atom.depth)

    def reads(self, output: int) -> list[tuple[int, int]]:
        """The cells that an output of a row reads, each with its shift."""
        window, depth = self.operator.window, self.machine.atom.depth
        start = output * window.stride[1]
        cells = sorted({(start + tap * window.dilation[1]) // depth for tap in range(window.kernel[1])})
        return [(cell, cell * depth - start) for cell in cells]

    @cached_property
    def shifts(self) -> list[int]:
        return sorted({shift for output in range(self.period) for _, shift in self.reads(output)})

    def is_legal(self, knobs: Knobs) -> bool:
        run, lanes, columns = knobs["run"], knobs["lanes"], knobs["columns"]
        height, width = self.operator.window.output
        runs_fit = run == width or (run < width and run % self.period == 0)
        in_registers = lanes.bit_count() == 1 and self.machine.atom.lanes <= lanes <= columns <= self.channels
        return runs_fit and in_registers and knobs["strips"] <= height

    def runs(self) -> list[dict[str, int]]:
        """The tiles of sums that fit the registers."""
        atom, width, found = self.machine.atom, self.operator.window.output[1], []
        widest = power_of_two_within(self.channels)
        for lanes in sorted({min(widest, atom.lanes * vectors) for vectors in (1, 2, 4)}):
            most = min(_LONGEST_RUN, self.machine.unit.registers * 3 // 4 // (lanes // atom.lanes))
            runs = {min(run, width) for run in range(self.period, most + 1, self.period) if 2 * run > most}
            runs |= {width} if width <= most + 1 else set()
            for run in sorted(runs):
                orders = (0, 1) if run < width and lanes < self.channels else (0,)
                found += combinations({"lanes": lanes, "run": run}, by_channel=orders)
        return found

    def members(self) -> list[dict[str, int]]:
        conv, cores, found = self.operator, self.machine.cpu.cores, []
        height, even = conv.window.output[0], cores // math.gcd(cores, conv.batch)
        for run, wanted in product(self.runs(), sorted({1, even})):
            lanes, strips = run["lanes"], ceil_div(height, ceil_div(height, wanted))
            groups = ceil_div(self.channels, lanes)
            sizes = {min(ceil_div(groups, panels) * lanes, self.channels) for panels in range(1, _MOST_PANELS + 1)}
            for columns in sorted(size for size in sizes if size >= min(self.channels, LINE_BYTES // 2)):
                if -groups % ceil_div(columns, lanes) == 0 and (columns > lanes or not run["by_channel"]):
                    by_panel = (0, 1) if columns < self.channels and strips < even else (0,)
                    found += combinations({**run, "columns": columns, "strips": strips}, by_panel=by_panel)
        return list({tuple(each.values()): each for each in found}.values())

    def shared_knobs(self) -> dict[str, int]:
        """For a launch that it shares with other layers."""
        lanes = min(power_of_two_within(self.channels), 2 * self.machine.atom.lanes)
        height, width = self.operator.window.output
        tile = {"run": min(width, 4), "lanes": lanes, "by_channel": 1}
        return {**tile, "columns": self.channels, "strips": min(height, self.machine.cpu.cores), "by_panel": 0}

    def row_cycles(self, knobs: Knobs, columns: int) -> float:
        """For the outputs of one row in so many channels, with the copies of the rows that are new to it."""
        window, atom = self.operator.window, self.machine.atom
        run, vectors, width = knobs["run"], knobs["lanes"] // atom.lanes, window.output[1]
        reads = [read for output in range(run) for read in self.reads(output)]
        runs, weights = ceil_div(width, run), len({shift for _, shift in reads})
        loads = width / run * len({cell for cell, _ in reads}) + runs * weights
        multiplying = window.kernel[0] * (max(width / run * len(reads) * atom.cycles, loads / 2) + loads / 8)
        shuffles = atom.depth / 2 * max(1, _SHUFFLED_BYTES / knobs["lanes"])
        copying = min(window.stride[0], window.kernel[0]) * self.cells * shuffles
        # Inside a loop over the runs, the steps' constants are worked out once, but they and the weights are spilt.
        constants = _CONSTANT_CYCLES * runs
        if knobs["by_channel"]:
            constants = _CONSTANT_CYCLES + window.kernel[0] * weights + 4 * run
        register = multiplying + copying + constants + width * self.finishing_cycles * atom.lanes
        # Each pixel of a group takes a store, however few its codes are.
        return ceil_div(columns, knobs["lanes"]) * (vectors * register + width + 10) + 30

    def footprint(self, columns: int) -> int:
        """The bytes of the copied rows and of the weights."""
        window, atom = self.operator.window, self.machine.atom
        cells = window.reach(0, 1) * self.cells + window.kernel[0] * len(self.shifts)
        return cells * columns * atom.depth * atom.bytes

    def estimate(self, knobs: Knobs) -> Traits:
        conv, machine, (height, width) = self.operator, self.machine, self.operator.window.output
        columns, strips = knobs["columns"], knobs["strips"]
        panels, rows, footprint = ceil_div(self.channels, columns), ceil_div(height, strips), self.footprint(columns)
        passes = conv.batch * strips * panels
        preparing = footprint / machine.atom.lanes / 2
        waiting = machine.reread_cycles(passes * rows * footprint, footprint)
        if panels > 1:
            # Each panel fetches the lines of the cache that it shares with its neighbours.
            moved = conv.batch * (math.prod(conv.window.image) + height * width)
            lines = panels * (columns + LINE_BYTES - math.gcd(columns, self.channels, LINE_BYTES)) - self.channels
            waiting += machine.reread_cycles(moved * lines, moved * self.channels / strips)
        if knobs["by_panel"]:
            # Split by channel, the cores trade pixels with those that run the layers before and after.
            waiting += conv.batch * height * width * 2 * self.channels / OUTER_BYTES_PER_CYCLE
        cycles = passes * (rows * self.row_cycles(knobs, columns) + preparing) + waiting
        jobs = passes if knobs["by_panel"] else conv.batch * strips
        return machine.shared_out(cycles, jobs, int(jobs > 1))._replace(
            tile_rows=knobs["run"],
            tile_columns=knobs["lanes"],
            block_rows=rows * width,
            block_columns=columns,
            registers=knobs["run"] * knobs["lanes"] / machine.atom.lanes / machine.unit.registers,
            row_waste=strips * rows / height,
            column_waste=panels * ceil_div(columns, knobs["lanes"]) * knobs["lanes"] / self.channels,
            by_channel=knobs["by_channel"],
            inner_footprint=footprint / machine.cpu.l1_bytes,
            memory_share=waiting / cycles,
        )
