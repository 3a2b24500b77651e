import itertools
import random

import pytest

from tunefarm.search import knapsack
from tunefarm.search.knapsack import cheapest_within


def totals(options):
    return tuple(map(sum, zip(*options, strict=True)))


def drawn(rng, count):
    return [[(rng.randrange(1000), rng.randrange(1, 50)) for _ in range(rng.randint(1, 4))] for _ in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_it_finds_what_trying_everything_finds(seed):
    rng = random.Random(seed)
    groups = drawn(rng, 6)
    plans = [totals(plan) for plan in itertools.product(*groups)]
    least = min(plans)[0]
    assert cheapest_within(groups, least - 1) is None
    for most in (least, *(rng.choice(plans)[0] for _ in range(5))):
        size, cost = totals(group[at] for group, at in zip(groups, cheapest_within(groups, most), strict=True))
        assert size <= most and cost == min(cost for size, cost in plans if size <= most)


def test_with_too_many_plans_to_keep_it_still_fits_and_comes_close():
    """Each byte saves as much as any other, so no plan beats another and 2**40 would be kept."""
    rng = random.Random(0)
    groups = [[(0, size), (size, 0)] for size in (rng.randrange(10**6, 10**7) for _ in range(40))]
    most = sum(group[1][0] for group in groups) // 2
    size, _ = totals(group[at] for group, at in zip(groups, cheapest_within(groups, most), strict=True))
    assert most * (1 - len(groups) / knapsack._MOST_PLANS) <= size <= most
