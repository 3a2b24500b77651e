"""Self-tests whose limits come from how far emulated rounding moves a model's outputs."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from tunefarm.compiler.graph.check_inputs import model_inputs
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.storage import Formats
from tunefarm.compiler.rounding.choices import LastBits, chosen_outputs, ranked_outputs
from tunefarm.compiler.rounding.emulation import Emulation, SumNoise
from tunefarm.compiler.rounding.ranges import LEAST_HEADROOM, Ranges
from tunefarm.core.arrays import Array, make, mean_error, relative_error, tolerance_of, typical_magnitude
from tunefarm.core.operands import Operand
from tunefarm.core.precision import FLOAT32, Format
from tunefarm.core.program import RoundingLimit, SelfTest

_INPUT_RANGES = ((0, 1), (0, 255), (0.375, 0.625))
"""A model magnifies rounding least on values like those that it was trained on, and those are not known."""
_SMALLER_RANGES = ((0, 2**-4), (0, 2**-8), (0, 2**-12))
"""For a model that overflows on all of those. A run that overflows fails, and a job is timed on its self-test."""
_STRENGTH, _MARGIN = 2.0, 1.5
"""Most of the margin is in the noise itself, which then also flips the choices that real rounding could."""
_KERNELS_OVER_LAST_BIT = 20
"""Winograd's method loses about so many times more than the rounding of a plain sum."""
LEAST_LIMIT = 2e-3
_RUNS, _RUNS_FOR_FEW_VALUES, _FEW_VALUES = 3, 12, 100
_WIDEST_TELLING_LIMIT = 0.15
"""Beyond this, many a wrong layer would pass."""
REMEDY = "Check the bundle on your own pictures with `tunefarm accuracy`."

Reference = Callable[[Mapping[str, Array]], dict[str, Array]]


class _Candidate(NamedTuple):
    """A self-test on one choice of inputs, with the results of its first emulated run."""

    test: SelfTest
    results: Mapping[str, Array]
    in_range: bool


def exact_selftest(network: Network, reference: Reference) -> SelfTest:
    """For a model with nothing narrowed. An output that magnifies rounding or follows a choice gets its own limit."""
    operands = model_inputs(network)
    inputs = _made(operands)
    kinds = (*network.types.values(), *map(network.port, network.outputs))
    test = SelfTest(operands, reference(inputs), tolerance_of(kind.dtype for kind in kinds))
    chosen = chosen_outputs(network) | _magnifying(test, inputs, reference)
    outputs = {name: values for name, values in test.outputs.items() if name in chosen}
    if not outputs:
        return test
    emulation = Emulation(network)
    runs = (emulation.run(inputs, disturb=LastBits(seed)) for seed in range(_runs(outputs)))
    return _with_limits(test, network, _worst_errors(network, runs, outputs), FLOAT32)


def narrow_selftest(network: Network, reference: Reference, narrow: Format, formats: Formats) -> SelfTest:
    """For a model with `formats`, on the inputs where rounding moves its outputs least."""
    emulation = Emulation(network)

    def tried(operands: Mapping[str, Operand]) -> _Candidate:
        inputs = _made(operands)
        ranges = Ranges(emulation, formats)
        results = emulation.run(inputs, formats, SumNoise(0, _STRENGTH), observe=ranges.observe)
        test = SelfTest(operands, reference(inputs), narrow.tolerance)
        return _Candidate(test, results, not ranges.too_large(LEAST_HEADROOM))

    def rank(one: _Candidate) -> tuple[bool, float]:
        return not one.in_range, max(_worst_errors(network, [one.results], one.test.outputs).values())

    recipes = (model_inputs(network, span) for span in _INPUT_RANGES)
    distinct = {tuple(operands.values()): operands for operands in recipes}
    best = min(map(tried, distinct.values()), key=rank)
    if not best.in_range:
        smaller = (tried(model_inputs(network, span)) for span in _SMALLER_RANGES)
        best = next((one for one in smaller if one.in_range), best)
    test = best.test
    if not best.in_range:
        return _with_limits(test, network, dict.fromkeys(test.outputs, math.inf), narrow)
    inputs = _made(test.inputs)
    more = (emulation.run(inputs, formats, SumNoise(seed, _STRENGTH)) for seed in range(1, _runs(test.outputs)))
    return _with_limits(test, network, _worst_errors(network, chain([best.results], more), test.outputs), narrow)


def _made(operands: Mapping[str, Operand]) -> dict[str, Array]:
    return {name: make(operand) for name, operand in operands.items()}


def _runs(outputs: Mapping[str, Array]) -> int:
    return _RUNS_FOR_FEW_VALUES if min(output.size for output in outputs.values()) < _FEW_VALUES else _RUNS


def _magnifying(test: SelfTest, inputs: Mapping[str, Array], reference: Reference) -> set[str]:
    """The outputs that the inputs' last bit moves so far that right kernels could miss the tolerance."""
    floats = {name: each for name, each in inputs.items() if each.dtype == FLOAT32.dtype}
    nudged = {name: np.asarray(np.nextafter(each, each + 1)) for name, each in floats.items()}
    moved = reference({**inputs, **nudged}) if nudged else {}
    errors = {name: relative_error(values, test.outputs[name]) for name, values in moved.items()}
    return {name for name, error in errors.items() if _KERNELS_OVER_LAST_BIT * error > test.tolerance}


def _worst_errors(
    network: Network, runs: Iterable[Mapping[str, Array]], outputs: Mapping[str, Array]
) -> dict[str, float]:
    ranked = ranked_outputs(network)
    worst = dict.fromkeys(outputs, 0.0)
    for results in runs:
        for name, wanted in outputs.items():
            worst[name] = max(worst[name], mean_error(results[name], wanted, typical_magnitude(wanted), name in ranked))
    return worst


def _limit(error: float) -> float | None:
    limit = max(_MARGIN * error, LEAST_LIMIT)
    if limit <= _WIDEST_TELLING_LIMIT:
        return limit
    # In such a model, errors no longer grow in proportion to the noise, so its strength gives no margin.
    return _STRENGTH * limit if math.isfinite(limit) else None


def _with_limits(test: SelfTest, network: Network, errors: Mapping[str, float], stored: Format) -> SelfTest:
    """With a limit for each output in `errors`, and a caution where one is too wide to tell anything."""
    ranked = ranked_outputs(network)
    limits = {
        name: RoundingLimit(typical_magnitude(test.outputs[name]), _limit(error), name in ranked)
        for name, error in errors.items()
    }
    loose = [name for name, each in limits.items() if each.limit is None or each.limit > _WIDEST_TELLING_LIMIT]
    cause = f"{stored.dtype}'s rounding alone moves it too far"
    if any(each.limit is None for each in limits.values()):
        cause = f"its inputs overflow {stored.dtype} in this model"
    caution = f"The self-test cannot tell whether output {', '.join(loose)} is right: {cause}. {REMEDY}"
    return replace(test, rounding=limits, caution=caution if loose else None)
