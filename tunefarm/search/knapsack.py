"""The cheapest combination of one option from each group whose sizes fit a bound: a multiple-choice knapsack."""

from collections.abc import Sequence

import numpy as np

_MOST_PLANS = 1 << 14
"""Beyond so many partial plans, those whose sizes differ by less than this share of the spare room count as one."""


def cheapest_within(groups: Sequence[Sequence[tuple[int, float]]], most: int) -> list[int] | None:
    """An option is a size and a cost. Gives each group's index, or None where even the smallest do not fit."""
    spare = most - sum(min(size for size, _ in group) for group in groups)
    if spare < 0:
        return None
    sizes, costs, origins = np.zeros(1, np.int64), np.zeros(1), []
    for group in groups:
        own_sizes, own_costs = map(np.array, zip(*group, strict=True))
        sizes, costs = np.add.outer(sizes, own_sizes - own_sizes.min()).ravel(), np.add.outer(costs, own_costs).ravel()
        kept = np.lexsort((costs, sizes))[: np.count_nonzero(sizes <= spare)]
        kept = kept[np.diff(np.minimum.accumulate(costs[kept]), prepend=np.inf) < 0]
        if len(kept) > _MOST_PLANS:
            kept = kept[np.diff(sizes[kept] // (1 + spare // _MOST_PLANS), append=-1) != 0]
        sizes, costs = sizes[kept], costs[kept]
        origins.append(kept)
    chosen, plan = [], len(sizes) - 1
    for group, kept in zip(reversed(groups), reversed(origins), strict=True):
        plan, option = divmod(int(kept[plan]), len(group))
        chosen.append(option)
    return chosen[::-1]
