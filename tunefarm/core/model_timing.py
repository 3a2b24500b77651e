"""The whole model's time with tuned and with default schedules: the only source of a speed-up."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tunefarm.core.pairs import gain_of


@dataclass(frozen=True)
class ModelTiming:
    model_ms: float
    model_range_ms: tuple[float, float] | None = None
    """The fastest and the slowest sample. Format 1 has none."""
    default_model_ms: float | None = None
    speedup: float | None = None
    speedup_range: tuple[float, float] | None = None
    """Its 95% interval. Both ends are exactly 1 when the two are the same code."""


def timed_alone(samples_ms: Sequence[float], same_as_default: bool = False) -> ModelTiming:
    model_ms, spread = statistics.median(samples_ms), (min(samples_ms), max(samples_ms))
    if same_as_default:
        return ModelTiming(model_ms, spread, model_ms, 1.0, (1.0, 1.0))
    return ModelTiming(model_ms, spread)


def timed_in_pairs(tuned_ms: Sequence[float], samples: Sequence[float]) -> ModelTiming:
    """The default model's time is derived from the ratio, which a board's changes of speed leave alone."""
    alone, gain = timed_alone(tuned_ms), gain_of(samples)
    return ModelTiming(
        alone.model_ms, alone.model_range_ms, alone.model_ms * gain.ratio, gain.ratio, (gain.low, gain.high)
    )
