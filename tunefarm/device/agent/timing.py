"""How often to run a kernel. `run(count)` is passed in, and gives the milliseconds that `count` runs took."""

import math
from typing import Callable, List, Optional

SHORT_RUN_MS = 1.0
WAKING_MS = 2.0
"""What the first run after a pause may lose to sleeping cores."""
HOPELESS_FACTOR = 3.0
COLD_START_MS = 20.0
"""What a first run may lose to page faults and cold caches."""
QUICKEST_RUN_MS = 1e-5


def is_hopeless(first_ms: float, cutoff_ms: Optional[float]) -> bool:
    """Whether the checked run was so slow that a cold start cannot explain it, and a second one would be wasted."""
    return cutoff_ms is not None and first_ms > HOPELESS_FACTOR * cutoff_ms + COLD_START_MS


def mean_run_ms(run: Callable[[int], float], guess_ms: float, fill_ms: float) -> float:
    """The mean of as many runs as fill `fill_ms`, and of one at the least."""
    runs, elapsed_ms = 0, 0.0
    while not runs or elapsed_ms < fill_ms:
        count = max(1, math.ceil((fill_ms - elapsed_ms) / max(guess_ms, QUICKEST_RUN_MS)))
        elapsed_ms += run(count)
        runs += count
        guess_ms = elapsed_ms / runs
    return guess_ms


def take_samples(
    run: Callable[[int], float], first_ms: float, samples: int, min_sample_ms: float, cutoff_ms: Optional[float]
) -> List[float]:
    """The checked run, which took `first_ms`, has served as the warm-up."""
    samples_ms, guess_ms = [], first_ms
    if cutoff_ms is not None:
        guess_ms = mean_run_ms(run, guess_ms, min(SHORT_RUN_MS, min_sample_ms))
        if cutoff_ms < guess_ms <= cutoff_ms + WAKING_MS:
            guess_ms = mean_run_ms(run, guess_ms, min(SHORT_RUN_MS, min_sample_ms))
        if guess_ms > cutoff_ms:
            return [guess_ms]
        if max(guess_ms, SHORT_RUN_MS) >= min_sample_ms:
            samples_ms.append(guess_ms)
    while len(samples_ms) < max(1, samples):
        guess_ms = mean_run_ms(run, guess_ms, min_sample_ms)
        samples_ms.append(guess_ms)
    return samples_ms
