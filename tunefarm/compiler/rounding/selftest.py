"""Self-tests whose limits come from how far emulated rounding moves a model's outputs."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tunefarm.compiler.graph.check_inputs import model_inputs
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.rounding.choices import LastBits, chosen_outputs, ranked_outputs
from tunefarm.compiler.rounding.emulation import Emulation, SumNoise
from tunefarm.compiler.rounding.ranges import LEAST_HEADROOM, Ranges
from tunefarm.core.arrays import Array, make, mean_error, relative_error, typical_magnitude
from tunefarm.core.operands import Operand
from tunefarm.core.precision import FLOAT16, FLOAT32
from tunefarm.core.program import RoundingLimit, SelfTest

_INPUT_RANGES = ((0, 1), (0, 255), (0.375, 0.625))
"""A model magnifies rounding least on values like those that it was trained on, and those are not known."""
_SMALLER_RANGES = ((0, 2**-4), (0, 2**-8), (0, 2**-12))
"""For a model that overflows on all of those. A run that overflows fails, and a job is timed on its self-test."""
_STRENGTH, _MARGIN = 2.0, 1.5
"""Most of the margin is in the noise itself, which then also flips the choices that real rounding could."""
_KERNELS_OVER_LAST_BIT = 20
"""Winograd's method loses about so many times more than the rounding of a plain sum."""
_LEAST_LIMIT = 2e-3
_RUNS, _RUNS_FOR_FEW_VALUES, _FEW_VALUES = 3, 12, 100
_WIDEST_TELLING_LIMIT = 0.15
"""Beyond this, many a wrong layer would pass."""
_REMEDY = "Check the bundle on your own pictures with `tunefarm accuracy`."

Reference = Callable[[Mapping[str, Array]], dict[str, Array]]


@dataclass
class _Candidate:
    operands: Mapping[str, Operand]
    outputs: Mapping[str, Array]
    in_range: bool
    errors: dict[str, float]
    """The largest so far, for each output."""


def _errors(network: Network, results: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, float]:
    ranked = ranked_outputs(network)
    return {
        name: mean_error(results[name], wanted, typical_magnitude(wanted), name in ranked)
        for name, wanted in outputs.items()
    }


def _runs(outputs: Mapping[str, Array]) -> int:
    return _RUNS_FOR_FEW_VALUES if min(output.size for output in outputs.values()) < _FEW_VALUES else _RUNS


def _made(operands: Mapping[str, Operand]) -> dict[str, Array]:
    return {name: make(operand) for name, operand in operands.items()}


def _try(
    emulation: Emulation, halves: Collection[str], operands: Mapping[str, Operand], reference: Reference
) -> _Candidate:
    inputs, ranges = _made(operands), Ranges(emulation, halves)
    outputs, results = reference(inputs), emulation.run(inputs, halves, SumNoise(0, _STRENGTH), observe=ranges.observe)
    return _Candidate(
        operands, outputs, not ranges.too_large(LEAST_HEADROOM), _errors(emulation.network, results, outputs)
    )


def _limit(error: float) -> float | None:
    limit = max(_MARGIN * error, _LEAST_LIMIT)
    if limit <= _WIDEST_TELLING_LIMIT:
        return limit
    # In such a model, errors no longer grow in proportion to the noise, so its strength gives no margin.
    return _STRENGTH * limit if math.isfinite(limit) else None


def _caution(limits: Mapping[str, RoundingLimit], dtype: str) -> str | None:
    loose = [name for name, each in limits.items() if each.limit is None or each.limit > _WIDEST_TELLING_LIMIT]
    if not loose:
        return None
    overflows = any(each.limit is None for each in limits.values())
    cause = f"its inputs overflow {dtype} in this model" if overflows else f"{dtype}'s rounding alone moves it too far"
    return f"The self-test cannot tell whether output {', '.join(loose)} is right: {cause}. {_REMEDY}"


def half_selftest(emulation: Emulation, halves: Collection[str], reference: Reference) -> SelfTest:
    recipes = (model_inputs(emulation.network, span) for span in _INPUT_RANGES)
    distinct = {tuple(operands.values()): operands for operands in recipes}.values()
    best = min(
        (_try(emulation, halves, operands, reference) for operands in distinct),
        key=lambda one: (not one.in_range, max(one.errors.values())),
    )
    if not best.in_range:
        smaller = (
            _try(emulation, halves, model_inputs(emulation.network, span), reference) for span in _SMALLER_RANGES
        )
        best = next((one for one in smaller if one.in_range), best)
    inputs, network = _made(best.operands), emulation.network
    for seed in range(1, _runs(best.outputs)):
        errors = _errors(network, emulation.run(inputs, halves, SumNoise(seed, _STRENGTH)), best.outputs)
        best.errors = {name: max(error, best.errors[name]) for name, error in errors.items()}
    limits = _limits(network, best.outputs, best.errors if best.in_range else dict.fromkeys(best.errors, math.inf))
    return SelfTest(best.operands, best.outputs, FLOAT16.tolerance, limits, _caution(limits, FLOAT16.dtype))


def _magnifying(test: SelfTest, reference: Reference) -> set[str]:
    """The outputs that the inputs' last bit moves so far that right kernels could miss the tolerance."""
    inputs = _made(test.inputs)
    floats = {name: each for name, each in inputs.items() if each.dtype == FLOAT32.dtype}
    nudged = {name: np.asarray(np.nextafter(each, each + 1)) for name, each in floats.items()}
    moved = reference({**inputs, **nudged}) if nudged else {}
    return {
        name
        for name, values in moved.items()
        if _KERNELS_OVER_LAST_BIT * relative_error(values, test.outputs[name]) > test.tolerance
    }


def allowing_for_last_bits(test: SelfTest, network: Network, reference: Reference) -> SelfTest:
    """A float32 model's test, with limits of their own for outputs that magnify rounding or follow a choice."""
    chosen = chosen_outputs(network) | _magnifying(test, reference)
    outputs = {name: values for name, values in test.outputs.items() if name in chosen}
    if not outputs:
        return test
    emulation, inputs = Emulation(network), _made(test.inputs)
    runs = [_errors(network, emulation.run(inputs, disturb=LastBits(seed)), outputs) for seed in range(_runs(outputs))]
    limits = _limits(network, outputs, {name: max(errors[name] for errors in runs) for name in outputs})
    return replace(test, rounding=limits, caution=_caution(limits, FLOAT32.dtype))


def _limits(network: Network, outputs: Mapping[str, Array], errors: Mapping[str, float]) -> dict[str, RoundingLimit]:
    ranked = ranked_outputs(network)
    return {
        name: RoundingLimit(typical_magnitude(outputs[name]), _limit(error), name in ranked)
        for name, error in errors.items()
    }
