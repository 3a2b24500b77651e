"""The one rule by which a challenger replaces an incumbent, be it a kernel, a merge or a whole model.

The two run in turn, so both meet the same clocks, heat and neighbours. A *sample* is the median, over some turns, of
the logarithm of the incumbent's time over the challenger's. Samples must be independent of one another.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeVar

T = TypeVar("T")

FEWEST_SAMPLES = 3
_REPORTING = 0.95
_DECIDING = 0.99
"""Stricter, since a decision looks at the interval after each sample, and every look is a chance to be misled."""
_SHORTEST_MS = 1e-9


class Gain(NamedTuple):
    """The incumbent's time over the challenger's, with its interval."""

    ratio: float
    low: float
    high: float


class Verdict(Enum):
    WINS = auto()
    LOSES = auto()
    OPEN = auto()
    """If the budget ends so, the incumbent stays."""


def sample_of(incumbent_ms: Iterable[float], challenger_ms: Iterable[float]) -> float:
    """From turns that ran back to back."""
    pairs = zip(incumbent_ms, challenger_ms, strict=True)
    return statistics.median(math.log(max(old, _SHORTEST_MS) / max(new, _SHORTEST_MS)) for old, new in pairs)


def gain_of(samples: Sequence[float], confidence: float = _REPORTING) -> Gain:
    """Student's interval. It holds for a number of samples that does not depend on which side they favour."""
    # Imported here because `status` reads what this module defines, and must start quickly.
    from scipy.special import stdtrit

    mean = statistics.fmean(samples)
    if len(samples) < 2:
        return Gain(math.exp(mean), 0, math.inf)
    reach = stdtrit(len(samples) - 1, (1 + confidence) / 2) * statistics.stdev(samples) / math.sqrt(len(samples))
    return Gain(math.exp(mean), math.exp(mean - reach), math.exp(mean + reach))


def verdict(samples: Sequence[float]) -> Verdict:
    if len(samples) < FEWEST_SAMPLES:
        return Verdict.OPEN
    gain = gain_of(samples, _DECIDING)
    if gain.low > 1:
        return Verdict.WINS
    return Verdict.LOSES if gain.high < 1 else Verdict.OPEN


def sample_until(enough: Callable[[list[T]], bool], take: Callable[[], Iterable[T]]) -> list[T]:
    samples: list[T] = []
    while not enough(samples):
        samples += take()
    return samples
