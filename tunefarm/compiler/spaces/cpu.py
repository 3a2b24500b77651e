"""The variants for a CPU: their decisions, and an estimate of what each choice costs."""

import math
from dataclasses import dataclass
from itertools import product

from tunefarm.compiler.graph.definition import Conv, Definition, Join, Pool
from tunefarm.compiler.graph.describe import count_flops
from tunefarm.compiler.spaces.cpu_conv import Direct, Winograd
from tunefarm.compiler.spaces.cpu_machine import FMA_LATENCY, OUTER_BYTES_PER_CYCLE, Machine
from tunefarm.compiler.spaces.features import Knobs, Traits, Variant, combinations
from tunefarm.compiler.spaces.sizes import FLOAT_BYTES, SHORTEST_VECTOR_LOOP, WIDEST_UNROLLED_WINDOW, suits_winograd
from tunefarm.core.device import Cpu
from tunefarm.target.limits import ceil_div, vector_unit


def cpu_variants(definition: Definition, cpu: Cpu) -> list[Variant]:
    operator, machine = definition.operator, Machine(cpu, vector_unit(cpu))
    if isinstance(operator, Conv) and not operator.depthwise:
        sizes = (2, 4) if suits_winograd(operator) else ()
        return [
            Direct(definition, operator, machine),
            *(Winograd(definition, operator, machine, size) for size in sizes),
        ]
    if isinstance(operator, Conv | Pool):
        return [_Sliding(definition, operator, machine)]
    return [_Plain(definition, machine)]


@dataclass(frozen=True)
class _Sliding:
    definition: Definition
    operator: Conv | Pool
    machine: Machine

    @property
    def name(self) -> str:
        return "depthwise" if isinstance(self.operator, Conv) else "pool"

    def members(self) -> list[dict[str, int]]:
        unit, channels, (height, width) = self.machine.unit, self.operator.channels, self.operator.window.output
        widest = 1 << channels.bit_length() - 1
        found = []
        for lanes in sorted({min(widest, unit.lanes), min(widest, 2 * unit.lanes)}):
            most = (unit.registers - 3) // ceil_div(lanes, unit.lanes)
            if self.operator.window.kernel[1] > WIDEST_UNROLLED_WINDOW:
                most = min(most, 4)
            runs = {ceil_div(width, ceil_div(width, wanted)) for wanted in range(1, min(most, 13) + 1)}
            for run, parallel in product(sorted(runs), self.machine.sharings(self.operator.batch * height)):
                orders = (0, 1) if run < width and lanes < channels else (0,)
                found += [{"run": run, "lanes": lanes, "by_channel": order, "parallel": parallel} for order in orders]
        return found

    def traits(self, knobs: Knobs) -> Traits:
        machine, window, channels, run, lanes = (
            self.machine,
            self.operator.window,
            self.operator.channels,
            knobs["run"],
            knobs["lanes"],
        )
        jobs, runs, parts = (
            self.operator.batch * window.output[0],
            ceil_div(window.output[1], run),
            ceil_div(channels, lanes),
        )
        vectors, weights = ceil_div(lanes, machine.unit.lanes), window.kernel[1] * isinstance(self.operator, Conv)
        products, loads = run * window.kernel[1] * vectors, (window.reach(1, run) + weights) * vectors
        registers = (run + weights + 1) * vectors / machine.unit.registers
        row_cycles = max(products / 2, loads / 2, window.kernel[1] * FMA_LATENCY / 2) * max(1, registers) + 3
        cycles = jobs * runs * parts * (window.kernel[0] * row_cycles + 1.5 * run * vectors + 6)
        row_bytes = window.kernel[0] * window.image[1] * channels * FLOAT_BYTES
        waiting = knobs["by_channel"] * machine.reread_cycles(jobs * row_bytes, row_bytes)
        balance = machine.balance(jobs, knobs["parallel"])
        row_waste, column_waste = runs * run / window.output[1], parts * lanes / channels
        return Traits(
            machine.elapsed(cycles + waiting, balance, knobs["parallel"]),
            work=row_waste * column_waste,
            tile_rows=run,
            tile_columns=lanes,
            registers=registers,
            reuse=products / loads,
            row_waste=row_waste,
            column_waste=column_waste,
            jobs=jobs,
            balance=balance,
            parallel=knobs["parallel"],
            by_channel=knobs["by_channel"],
            inner_footprint=row_bytes / machine.cpu.l1_bytes,
            memory_share=waiting / (cycles + waiting),
        )


@dataclass(frozen=True)
class _Plain:
    """Copies and generic tasks. The main decision is whether more threads repay their launch."""

    definition: Definition
    machine: Machine

    @property
    def name(self) -> str:
        return "copy" if isinstance(self.definition.operator, Join) else "generic"

    @property
    def _jobs(self) -> int:
        output = self.definition.outputs[0]
        return output.shape[0] * output.shape[2] if self.definition.operator else output.size

    def members(self) -> list[dict[str, int]]:
        parallel = self.machine.sharings(self._jobs)
        if _sums_across_rows(self.definition):
            return combinations({}, parallel=parallel, sum_outside=(1, 0))
        return combinations({}, parallel=parallel)

    def traits(self, knobs: Knobs) -> Traits:
        moved = sum(argument.size for argument in (*self.definition.inputs, *self.definition.outputs))
        cycles = 50 + moved * FLOAT_BYTES / OUTER_BYTES_PER_CYCLE
        if self.definition.operator is None:
            cycles += count_flops(self.definition) / (2 if knobs.get("sum_outside") else 1)
        balance = self.machine.balance(self._jobs, knobs["parallel"])
        elapsed = self.machine.elapsed(cycles, balance, knobs["parallel"])
        by_channel = knobs.get("sum_outside", 0)
        return Traits(elapsed, jobs=self._jobs, balance=balance, parallel=knobs["parallel"], by_channel=by_channel)


def _sums_across_rows(definition: Definition) -> bool:
    """Whether a generic task sums along an axis other than the last, so that its loops could be swapped."""
    node, shape = definition.nodes[0], definition.outputs[0].shape
    if definition.operator or len(shape) < 2 or shape[-1] < SHORTEST_VECTOR_LOOP or math.prod(shape[:-1]) == 1:
        return False
    if node.op in ("Softmax", "LogSoftmax"):
        return bool(node.attributes.get("axis", -1) % len(shape) != len(shape) - 1)
    return node.op in ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose") or node.op.startswith("Reduce")
