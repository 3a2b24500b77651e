"""The rule that decides every contest, on seeded noise."""

import math
import random

import pytest

from tunefarm.core.pairs import Verdict, gain_of, sample_of, sample_until, verdict
from tunefarm.farm.tuning import timing


def sample(rng, gain, noise):
    """Five pairs of turns on a board whose speed wanders, and where a burst of other work may hit a turn."""
    speeds = [rng.lognormvariate(0, 0.3) for _ in range(5)]
    luck = rng.lognormvariate(0, noise)

    def turns_ms(ms):
        return [ms * speed * rng.lognormvariate(0, 0.01) * (2 if rng.random() < 0.03 else 1) for speed in speeds]

    return sample_of(turns_ms(gain * luck), turns_ms(1))


@pytest.mark.parametrize("count", [4, 12])
def test_the_interval_is_right_95_times_in_100(count):
    rng = random.Random(count)
    gains = [gain_of([sample(rng, 1.2, 0.02) for _ in range(count)]) for _ in range(1000)]
    assert 0.93 < sum(gain.low <= 1.2 <= gain.high for gain in gains) / 1000 < 0.97


@pytest.mark.parametrize(("gain", "fewest", "most"), [(1.03, 0.95, 1), (1, 0, 0.07), (0.97, 0, 0.01)])
def test_how_often_a_challenger_wins_though_the_interval_is_looked_at_after_each_sample(gain, fewest, most):
    rng = random.Random(0)

    def wins():
        def enough(samples):
            return bool(samples) and timing.enough_of_contest([(1, samples)], spent_s=0, whole=True)

        return verdict(sample_until(enough, lambda: [sample(rng, gain, 0.02)])) == Verdict.WINS

    assert fewest <= sum(wins() for _ in range(200)) / 200 <= most


def test_equal_times_and_too_few_samples_decide_nothing():
    assert verdict([0.0] * 10) == verdict([math.log(2)] * 2) == Verdict.OPEN
    assert (verdict([0.1, 0.11, 0.1]), verdict([-0.1, -0.11, -0.1])) == (Verdict.WINS, Verdict.LOSES)
