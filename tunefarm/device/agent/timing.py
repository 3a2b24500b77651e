"""How often to run a kernel, alone or in turn with another. A `Run` gives the milliseconds of so many runs."""

import math
import statistics
import time
from typing import Callable, Iterator, List, Tuple, TypeVar

T = TypeVar("T")
Run = Callable[[int], float]

KERNEL_TURN_MS = 0.5
CLEAR_LOSS = 1.25
"""A candidate that takes so many times its incumbent's time, in both of its first two turns, gets no more."""
LIKELY_LOSS = 1.05
"""Nor does one whose first sample says this."""
HOPELESS, WAKING_MS = 3.0, 20.0
"""One turn is enough to drop one that takes so many times as long, beyond what a cold start may cost."""
LONG_SAMPLE_MS = 500.0
"""A sample this long is a request's last. The host asks again if it needs more."""
FEWEST_PAIRS = 3
QUICKEST_RUN_MS = 1e-5


def mean_run_ms(run: Run, guess_ms: float, fill_ms: float) -> float:
    """The mean of as many runs as fill `fill_ms`, and of one at the least."""
    runs, elapsed_ms = 0, 0.0
    while not runs or elapsed_ms < fill_ms:
        count = max(1, math.ceil((fill_ms - elapsed_ms) / max(guess_ms, QUICKEST_RUN_MS)))
        elapsed_ms += run(count)
        runs += count
        guess_ms = elapsed_ms / runs
    return guess_ms


def samples_alone(run: Run, guess_ms: float, samples: int, min_sample_ms: float) -> List[float]:
    samples_ms = []
    for _ in range(samples):
        guess_ms = mean_run_ms(run, guess_ms, min_sample_ms)
        samples_ms.append(guess_ms)
        if guess_ms > LONG_SAMPLE_MS:
            break
    return samples_ms


def alternating(first: Callable[[], T], second: Callable[[], T]) -> Iterator[Tuple[T, T]]:
    """Endless pairs of turns, run in the order A B B A, so that a steady change of speed favours neither."""
    while True:
        yield first(), second()
        earlier = second()
        yield first(), earlier


def pairs_for(span_ms: float, pairs: Iterator[Tuple[T, T]]) -> List[Tuple[T, T]]:
    """As many as would fill the span if all were as quick as the quickest, so that a stall cannot be most of them."""
    taken: List[Tuple[T, T]] = []
    quickest_ms = math.inf
    while True:
        started_s = time.monotonic()
        taken.append(next(pairs))
        quickest_ms = min(quickest_ms, 1000 * (time.monotonic() - started_s))
        if len(taken) * quickest_ms >= (span_ms if len(taken) >= FEWEST_PAIRS else LONG_SAMPLE_MS):
            return taken


def median_ratio(pairs: List[Tuple[float, float]]) -> float:
    return statistics.median(ours / theirs for ours, theirs in pairs)


def samples_in_pairs(
    candidate: Run, incumbent: Run, samples: int, min_sample_ms: float
) -> Tuple[List[float], List[float]]:
    """For each sample, the candidate's median time, and the median of its time over the incumbent's."""
    cold_ms = incumbent(1)
    guess_ms = mean_run_ms(incumbent, cold_ms, KERNEL_TURN_MS) if cold_ms < LONG_SAMPLE_MS else cold_ms
    count = math.ceil(KERNEL_TURN_MS / max(guess_ms, QUICKEST_RUN_MS))

    def turn_ms(run: Run) -> float:
        return max(run(count) / count, QUICKEST_RUN_MS)

    pairs = alternating(lambda: turn_ms(candidate), lambda: turn_ms(incumbent))
    probes = [next(pairs)]
    if probes[0][0] < HOPELESS * probes[0][1] + WAKING_MS:
        probes.append(next(pairs))
    taken = [probes]
    if min(ours / theirs for ours, theirs in probes) < CLEAR_LOSS and guess_ms < LONG_SAMPLE_MS:
        taken = [pairs_for(2 * min_sample_ms, pairs)]
        if median_ratio(taken[0]) < LIKELY_LOSS:
            taken += [pairs_for(2 * min_sample_ms, pairs) for _ in range(samples - 1)]
    samples_ms = [statistics.median(ours for ours, _ in sample) for sample in taken]
    return samples_ms, list(map(median_ratio, taken))
