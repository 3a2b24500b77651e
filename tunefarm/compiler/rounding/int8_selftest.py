"""The self-test of a quantised model, whose limits come from how far flipped codes move its outputs.

Sums of codes are exact, but the float steps between them are not. A value near the middle between two codes may go
either way, and one such flip spreads until the outputs differ by about as much as quantisation itself moves them.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from tunefarm.compiler.graph.check_inputs import model_inputs
from tunefarm.compiler.graph.definition import Node
from tunefarm.compiler.graph.integers import INTEGER_CONV, INTEGER_PRODUCTS, QUANTISE
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.rounding.choices import ranked_outputs
from tunefarm.compiler.rounding.emulation import Emulation
from tunefarm.compiler.rounding.selftest import LEAST_LIMIT, REMEDY, Reference
from tunefarm.core.arrays import Array, make, mean_error, typical_magnitude
from tunefarm.core.ends import Preprocessing
from tunefarm.core.operands import Operand, PackedAxis, Packing
from tunefarm.core.precision import FLOAT32
from tunefarm.core.program import RoundingLimit, SelfTest

_TILE = 4
"""Pixels a side. Trained models magnify flips more on plain noise, and more on the flat areas of larger tiles."""
_OTHER_SPAN = 4
_MOST_SHIFT = 0.1
"""Of a code, before it is rounded. That is a few times what the kernels' activations are off by."""
_PART_VALUES = 2048
"""Few enough that one head of several, or a picture's edge, fills a part. Enough that a part's noise is steady."""
_MANY_VALUES, _FEW_VALUES = 8 * _PART_VALUES, 100
_RUNS, _RUNS_FOR_FEW_VALUES = 4, 12
_MARGIN_FOR_MANY_VALUES, _MARGIN = 1.5, 3.0
_WIDEST_TELLING_LIMIT = 0.5
"""Unrelated values are about twice so far apart."""
_CLEARLY = 1.5


class _Flips:
    """Shifts what is about to be quantised. A channel has one shift, since a kernel errs alike on like values."""

    def __init__(self, network: Network, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        quantisers = (node for node in network.nodes if node.op == QUANTISE)
        self._factors = {node.inputs[0]: network.constants[node.inputs[1]] for node in quantisers}

    def __call__(self, node: Node, values: Array) -> Array:
        if (factor := self._factors.get(node.outputs[0])) is None:
            return values
        shift = self._random.uniform(-_MOST_SHIFT, _MOST_SHIFT, factor.shape) / factor
        return np.asarray(values + shift.astype(values.dtype))


def _stated_span(picture: Preprocessing | None) -> tuple[float, float]:
    if not picture:
        return 0, 1
    black, white = (np.mean(picture.values_of(byte)) for byte in (0, 255))
    return float(min(black, white)), float(max(black, white))


def _span(network: Network, picture: Preprocessing | None) -> tuple[float, float]:
    """The preprocessing's, so that a model has the same inputs whichever of its layers are kept.

    A file may have been quantised for quite other values, though. Then those would saturate its codes, or use few.
    """
    stated_low, stated_high = _stated_span(picture)
    for node in network.nodes:
        if node.op == QUANTISE and node.inputs[0] in network.inputs:
            factor, zero = (network.constants[name].astype(np.float64) for name in node.inputs[1:])
            low = float(((-128 - zero) / factor).max())
            high = float(((127 - zero) / factor).min())
            if low < high and not 1 / _OTHER_SPAN < (high - low) / (stated_high - stated_low) < _OTHER_SPAN:
                return low, high
    return stated_low, stated_high


def _tiled(operand: Operand) -> Operand:
    """An image becomes a mosaic, by a packing that repeats each value."""
    if len(operand.shape) != 4 or operand.dtype != FLOAT32.dtype:
        return operand
    sides = (1, 2) if operand.shape[3] < operand.shape[1] else (2, 3)
    repeats = [_TILE if axis in sides and size % _TILE == 0 else 1 for axis, size in enumerate(operand.shape)]
    source = tuple(size // times for size, times in zip(operand.shape, repeats, strict=True))
    axes = [(PackedAxis(source[axis], axis, 1), PackedAxis(times, axis, 0)) for axis, times in enumerate(repeats)]
    return replace(operand, packing=Packing(source, tuple(chain.from_iterable(axes))))


def int8_inputs(network: Network, span: tuple[float, float] = (0, 1)) -> dict[str, Operand]:
    return {name: _tiled(operand) for name, operand in model_inputs(network, span).items()}


def _errors(test: SelfTest, results: Mapping[str, Array]) -> dict[str, float]:
    return {
        name: mean_error(results[name], test.outputs[name], each.typical, each.unordered, each.part_values)
        for name, each in test.rounding.items()
    }


def _with_limits(test: SelfTest, emulation: Emulation, inputs: Mapping[str, Array]) -> SelfTest:
    has_few = min(output.size for output in test.outputs.values()) < _FEW_VALUES
    seeds = range(_RUNS_FOR_FEW_VALUES if has_few else _RUNS)
    runs = [_errors(test, emulation.run(inputs, disturb=_Flips(emulation.network, seed))) for seed in seeds]
    limits = {}
    for name, each in test.rounding.items():
        margin = _MARGIN_FOR_MANY_VALUES if test.outputs[name].size >= _MANY_VALUES else _MARGIN
        limit = max(margin * max(errors[name] for errors in runs), LEAST_LIMIT)
        limits[name] = replace(each, limit=limit if np.isfinite(limit) else None)
    return replace(test, rounding=limits)


def _sees_first_layer(test: SelfTest, emulation: Emulation, inputs: Mapping[str, Array]) -> bool:
    """Whether the test fails if the first integer product mixes up its filters."""
    first = next((node for node in emulation.network.nodes if node.op in INTEGER_PRODUCTS), None)

    def mixed_up(node: Node, sums: Array) -> Array:
        return -np.roll(sums, 1, 1 if node.op == INTEGER_CONV else -1) if node is first else sums

    errors = _errors(test, emulation.run(inputs, disturb=mixed_up))
    return any(each.limit and errors[name] > _CLEARLY * each.limit for name, each in test.rounding.items())


def int8_selftest(network: Network, reference: Reference, picture: Preprocessing | None) -> SelfTest:
    operands = int8_inputs(network, _span(network, picture))
    inputs = {name: make(operand) for name, operand in operands.items()}
    outputs = reference(inputs)
    ranked = ranked_outputs(network)
    measures = {
        name: RoundingLimit(typical_magnitude(values), None, name in ranked, _PART_VALUES)
        for name, values in outputs.items()
    }
    emulation = Emulation(network)
    test = _with_limits(SelfTest(operands, outputs, FLOAT32.tolerance, measures), emulation, inputs)
    if loose := [name for name, each in test.rounding.items() if not each.limit or each.limit > _WIDEST_TELLING_LIMIT]:
        doubt = f"whether output {', '.join(loose)} is right: int8's rounding alone moves it too far"
    elif not _sees_first_layer(test, emulation, inputs):
        doubt = "whether the first layers are right: they move the outputs too little, beside int8's rounding"
    else:
        return test
    return replace(test, caution=f"The self-test cannot tell {doubt}. {REMEDY}")
