"""The whole model's time with tuned and with default schedules: the only source of a speed-up."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_CONFIDENCE = 0.95


@dataclass(frozen=True)
class ModelTiming:
    model_ms: float
    model_range_ms: tuple[float, float] | None = None
    """The fastest and the slowest turn. Format 1 has none."""
    default_model_ms: float | None = None
    speedup: float | None = None
    speedup_range: tuple[float, float] | None = None
    """Its 95% interval. Both ends are exactly 1 when the two are the same code."""


def timed_alone(turns_ms: Sequence[float], same_as_default: bool) -> ModelTiming:
    model_ms, spread = statistics.geometric_mean(turns_ms), (min(turns_ms), max(turns_ms))
    if same_as_default:
        return ModelTiming(model_ms, spread, model_ms, 1.0, (1.0, 1.0))
    return ModelTiming(model_ms, spread)


def timed_in_turn(tuned_ms: Sequence[float], default_ms: Sequence[float]) -> ModelTiming:
    """Student's interval on the logarithm of each pair's ratio. Pairing cancels a board's slow changes of speed."""
    # Imported here because `status` reads these records, and must start quickly.
    from scipy.special import stdtrit

    logs = [math.log(default / tuned) for tuned, default in zip(tuned_ms, default_ms, strict=True)]
    reach = stdtrit(len(logs) - 1, (1 + _CONFIDENCE) / 2) * statistics.stdev(logs) / math.sqrt(len(logs))
    model_ms, default_model_ms = statistics.geometric_mean(tuned_ms), statistics.geometric_mean(default_ms)
    speedup = default_model_ms / model_ms
    interval = speedup / math.exp(reach), speedup * math.exp(reach)
    return ModelTiming(model_ms, (min(tuned_ms), max(tuned_ms)), default_model_ms, speedup, interval)
