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
_SAMPLES_A_TRIMMED = 5
"""One in so many is dropped at each end."""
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
    """From turns that ran back to back. Other work only ever slows a turn, so the quicker half of the pairs count."""
    pairs = [
        (max(old, _SHORTEST_MS), max(new, _SHORTEST_MS)) for old, new in zip(incumbent_ms, challenger_ms, strict=True)
    ]
    quicker = sorted(pairs, key=math.prod)[: math.ceil(len(pairs) / 2)]
    return statistics.median(math.log(old / new) for old, new in quicker)


def gain_of(samples: Sequence[float], confidence: float = _REPORTING) -> Gain:
    """The trimmed mean with Yuen's interval, which below five samples is Student's. One spoilt sample moves neither.

    It holds for a number of samples that does not depend on which side they favour.
    """
    # Imported here because `status` reads what this module defines, and must start quickly.
    from scipy.special import stdtrit

    cut = len(samples) // _SAMPLES_A_TRIMMED
    kept = sorted(samples)[cut : len(samples) - cut]
    mean = statistics.fmean(kept)
    if len(kept) < 2:
        return Gain(math.exp(mean), 0, math.inf)
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    error = math.sqrt(statistics.pvariance(winsorised) * len(samples) / (len(kept) * (len(kept) - 1)))
    reach = stdtrit(len(kept) - 1, (1 + confidence) / 2) * error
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
