"""What the timings of a layer's schedules say."""

import math
from typing import List, Optional, Sequence

from tunefarm.device.shared.wire import Fields


def nearest_rated(rated: Sequence[Fields], gpu: Fields) -> int:
    """The index of the device whose defaults and estimates stand for this GPU's."""

    def distance(index: int) -> float:
        return float(abs(math.log2(rated[index]["sms"] / gpu["sms"])) + abs(rated[index]["arch"] - gpu["arch"]) / 10)

    return min(range(len(rated)), key=distance)


def _ranks(values: Sequence[float]) -> List[float]:
    """About their mean. Equal values share a rank."""
    return [sum((value > other) - (value < other) for other in values) / 2 for value in values]


def rank_correlation(one: Sequence[float], other: Sequence[float]) -> Optional[float]:
    """Spearman's. None for fewer than three pairs, or if either side is all alike."""
    first, second = _ranks(one), _ranks(other)
    scale = math.sqrt(sum(rank * rank for rank in first) * sum(rank * rank for rank in second))
    return sum(a * b for a, b in zip(first, second)) / scale if scale and len(one) > 2 else None


def layer_figures(trials: Sequence[Fields], gflops: Optional[float]) -> Fields:
    timed = [trial for trial in trials if trial["latency_ms"]]
    best = min(timed, key=lambda trial: trial["latency_ms"], default=None)
    estimated = [trial for trial in timed if trial["cycles"]]
    return {
        "default_ms": next((trial["latency_ms"] for trial in timed if trial["default"]), None),
        "best_ms": best and best["latency_ms"],
        "best_variant": best and best["variant"],
        "rank_correlation": rank_correlation(
            *([trial[key] for trial in estimated] for key in ("cycles", "latency_ms"))
        ),
        "share_of_peak": best["flops"] / best["latency_ms"] / 1e6 / gflops if best and gflops else None,
    }
