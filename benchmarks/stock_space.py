"""MetaSchedule's own space for a channels-last convolution, as a tunefarm Space. It lets the searches be compared."""

import hashlib
import math
import random
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from benchmarks.layers import Layer
from tunefarm.core.arrays import make
from tunefarm.core.device import Device
from tunefarm.core.operands import Operand, TensorType
from tunefarm.core.runner import Expected
from tunefarm.core.tuning import Build, Schedule
from tunefarm.target.limits import vector_unit

KERNEL = "layer"
_SKETCHES = 3
_UNROLLS = (0, 16, 64, 512)
_PAD_PLACES = (-2, -1, *range(1, 12))
"""Inlined, at the root, or under one of the convolution's outer loops."""
_INNERMOST = 64


def _axes(layer: Layer) -> dict[str, tuple[int, int]]:
    """Each loop's extent and levels of tiling, in the order in which MetaSchedule samples them."""
    spatial = {"n": 1, "h": layer.side, "w": layer.side, "k": layer.filters}
    summed = {"r": layer.kernel, "s": layer.kernel, "c": layer.channels}
    return {name: (size, 4 if name in spatial else 2) for name, size in (spatial | summed).items()}


@cache
def _splits(size: int, levels: int) -> tuple[tuple[int, ...], ...]:
    if levels == 1:
        return ((size,),) if size <= _INNERMOST else ()
    divisors = (part for part in range(1, size + 1) if size % part == 0)
    return tuple((part, *rest) for part in divisors for rest in _splits(size // part, levels - 1))


class StockSpace:
    def __init__(self, layer: Layer, device: Device) -> None:
        self._layer, self._cpu, self._unit = layer, device.cpu, vector_unit(device.cpu)
        self._axes = _axes(layer)
        self._choices = {"sketch": range(_SKETCHES), "unroll": range(len(_UNROLLS)), "pad": _PAD_PLACES}

    def default(self) -> Schedule:
        return self.starters()[0]

    @cache  # noqa: B019
    def starters(self) -> Sequence[Schedule]:
        rng = random.Random(0)
        found = {}
        for _ in range(24):
            best = min((self.sample(rng) for _ in range(32)), key=self._estimate)
            while self._estimate(nearer := min(self.neighbours(best), key=self._estimate)) < self._estimate(best):
                best = nearer
            found[best.hash] = best
        return sorted(found.values(), key=self._estimate)

    def sample(self, rng: random.Random) -> Schedule:
        knobs = {name: rng.choice(values) for name, values in self._choices.items()}
        for name, tiling in self._axes.items():
            knobs |= {f"{name}{level}": part for level, part in enumerate(rng.choice(_splits(*tiling)))}
        return Schedule("stock", knobs)

    def neighbours(self, schedule: Schedule) -> Sequence[Schedule]:
        knobs = schedule.knobs
        changes = [{name: one} for name, values in self._choices.items() for one in values if one != knobs[name]]
        for name, (_, levels) in self._axes.items():
            parts = [f"{name}{level}" for level in range(levels)]
            for source, sink in ((a, b) for a in parts for b in parts if a != b):
                for prime in {_least_factor(knobs[source]), _greatest_factor(knobs[source])} - {1}:
                    if sink != parts[-1] or knobs[sink] * prime <= _INNERMOST:
                        changes.append({source: knobs[source] // prime, sink: knobs[sink] * prime})
        return [Schedule("stock", {**knobs, **change}) for change in changes]

    def adapt(self, schedule: Schedule) -> Schedule | None:
        return schedule

    def _shape(self, schedule: Schedule) -> dict[str, float]:
        knobs, layer = schedule.knobs, self._layer
        rows, vectors = knobs["h3"] * knobs["w3"], math.ceil(knobs["k3"] / self._unit.lanes)
        depth = knobs["r1"] * knobs["s1"] * knobs["c1"]
        jobs = math.prod(
            knobs[f"{name}{level}"] for name in "hwk" for level in ((0,) if knobs["sketch"] == 2 else (0, 1))
        )
        return {
            "rows": rows,
            "vectors": vectors,
            "fill": knobs["k3"] / (vectors * self._unit.lanes),
            "registers": (rows * vectors + vectors + 1) / self._unit.registers,
            "depth": depth,
            "unrolled": rows <= max(1, _UNROLLS[knobs["unroll"]]),
            "body": min(rows * depth, _UNROLLS[knobs["unroll"]]) * vectors,
            "jobs": jobs,
            "weights_in_l1": depth * max(16, knobs["k3"] * knobs["k2"]) * 4 / self._cpu.l1_bytes,
            "weights_in_l2": layer.kernel**2 * layer.channels * knobs["k3"] * knobs["k2"] * 4 / self._cpu.l2_bytes,
            "weight_reuse": rows * knobs["h2"] * knobs["w2"],
        }

    def _estimate(self, schedule: Schedule) -> float:
        """Cycles for each vector product, from the registers, the cores and the first-level cache alone."""
        shape = self._shape(schedule)
        products = shape["rows"] * shape["vectors"]
        step = max(products / 2, (shape["rows"] + shape["vectors"]) / 2, 4) + products / shape["depth"] + 0.5
        spills = 3 if shape["registers"] > 1 or not shape["unrolled"] else 1
        misses = 1 + (1 if shape["weights_in_l1"] > 0.5 else shape["rows"] / shape["weight_reuse"]) / shape["rows"]
        balance = shape["jobs"] / (math.ceil(shape["jobs"] / self._cpu.cores) * self._cpu.cores)
        repeats = 1 if schedule.knobs["pad"] == -1 else 1.2
        return step / products * spills * misses * repeats * (1 + shape["body"] / 4096) / shape["fill"] / balance

    def features(self, schedule: Schedule) -> Sequence[float]:
        return [self._estimate(schedule), *self._shape(schedule).values(), *schedule.knobs.values()]


def _least_factor(number: int) -> int:
    return next((factor for factor in range(2, number + 1) if number % factor == 0), 1)


def _greatest_factor(number: int) -> int:
    while (factor := _least_factor(number)) != number:
        number //= factor
    return number


def operands(layer: Layer) -> tuple[Operand, ...]:
    weights = (layer.kernel, layer.kernel, layer.channels, layer.filters)
    return Operand((1, layer.side, layer.side, layer.channels), 1), Operand(weights, 2), Operand((layer.filters,), 3)


def expected(layer: Layer) -> tuple[Expected, ...]:
    image, weights, bias = map(make, operands(layer))
    padded = np.pad(image[0], [(layer.kernel // 2,) * 2] * 2 + [(0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weights.shape[:2], axis=(0, 1))
    sums = np.tensordot(windows, weights, ([2, 3, 4], [2, 0, 1])) + bias
    return (Expected(np.maximum(sums, sums * np.float32(0.1)).tobytes()),)


def function(layer: Layer) -> Any:
    from tvm import te, topi

    image, weights, bias = (te.placeholder(operand.shape) for operand in operands(layer))
    sums = topi.nn.conv2d_nhwc(image, weights, 1, layer.kernel // 2, 1)
    output = te.compute(
        sums.shape, lambda n, h, w, k: te.max(sums[n, h, w, k] + bias[k], (sums[n, h, w, k] + bias[k]) * 0.1)
    )
    return te.create_prim_func([image, weights, bias, output])


@cache
def _context(layer: Layer, device: Device) -> tuple[Any, list[Any]]:
    from benchmarks.stock import load_cpu_intrinsics, ms, target_for

    load_cpu_intrinsics()
    context = ms.TuneContext(function(layer), target=target_for(device), space_generator="post-order-apply")
    return context, [sketch.trace for sketch in context.generate_design_space()]


def build(layer: Layer, schedule: Schedule, device: Device) -> Build:
    """Replays MetaSchedule's sketch with these decisions, then its post-processors."""
    from tvm import s_tir

    context, sketches = _context(layer, device)
    knobs = schedule.knobs
    tiles = ([knobs[f"{name}{level}"] for level in range(levels)] for name, (_, levels) in _axes(layer).items())

    def decide(instruction: Any, inputs: Any, attributes: Any, decision: Any) -> Any:
        if instruction.kind.name == "SamplePerfectTile":
            return next(tiles)
        return {"SampleCategorical": knobs["unroll"], "SampleComputeLocation": knobs["pad"]}.get(instruction.kind.name)

    scheduled = s_tir.Schedule(context.mod, error_render_level="none")
    sketches[knobs["sketch"]].apply_to_schedule(scheduled, remove_postproc=True, decision_provider=decide)
    scheduled.enter_postproc()
    if not all(step.apply(scheduled) for step in context.space_generator.postprocs):
        raise ValueError("A post-processor refused it.")
    return build_scheduled(layer, scheduled.mod["main"], device)


def build_scheduled(layer: Layer, scheduled: Any, device: Device) -> Build:
    from tunefarm.compiler.binary.codegen import compile_kernel
    from tunefarm.compiler.binary.link import link_library

    code = compile_kernel(scheduled, KERNEL, device)
    output = TensorType((1, layer.side, layer.side, layer.filters))
    code_hash = hashlib.sha256(code.host_object).hexdigest()
    return Build(code, link_library([code], device.cpu), operands(layer), (output,), "", "", code_hash)
