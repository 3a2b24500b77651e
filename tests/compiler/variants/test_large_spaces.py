"""Spaces that are products of factors, and so are sampled and not listed."""

import itertools
import random
from dataclasses import replace

import pytest

from benchmarks.large_spaces import Pair, conv_task, only_pairs
from tunefarm.boards.catalog.profiles import profile
from tunefarm.compiler.variants.members import members_of
from tunefarm.compiler.variants.registry import VARIANTS
from tunefarm.compiler.variants.space import TaskSpace, space_for
from tunefarm.compiler.variants.variant import Factors, Knob, Traits, combinations
from tunefarm.core.tuning import Schedule
from tunefarm.search.progress import Limits
from tunefarm.search.search import Search

NANO, TASK = profile("jetson-nano"), conv_task(128, 256, 52)
VARIANT = replace(VARIANTS["direct"], knobs={"a": Knob(), "b": Knob(), "c": Knob(0, 99, neutral=0)})


class Bowl:
    """The best is a=7, b=12, c=0. Weights are least at a=20."""

    def __init__(self, side, legal=lambda knobs: knobs["a"] != knobs["b"]):
        self.side, self.is_legal = range(1, side + 1), legal

    def members(self):
        each = [combinations({}, a=self.side), combinations({}, b=self.side, c=range(len(self.side)))]
        return Factors(each, keeps=lambda knobs: knobs["c"] % 3 == 0)

    def estimate(self, knobs):
        assert self.is_legal(knobs)
        cycles = 100 + (knobs["a"] - 7) ** 2 + (knobs["b"] - 12) ** 2 + knobs["c"]
        return Traits(cycles, added_weights=abs(knobs["a"] - 20))


@pytest.mark.parametrize(("side", "is_listed"), [(14, True), (30, False)])
def test_a_products_members_are_its_legal_and_kept_combinations_each_once(side, is_listed):
    members = members_of(VARIANT, Bowl(side))
    ranked, unranked = [VARIANT.schedule(knobs) for _, knobs in members.ranked], list(members.unranked())
    assert len({one.hash for one in ranked + unranked}) == len(ranked + unranked) == side * (side - 1) * -(-side // 3)
    assert is_listed == (not unranked)
    assert members.schedules[0].knobs == {"a": 7, "b": 12}
    assert members.ever_smaller[-1][1]["a"] == min(side, 20)


@pytest.mark.parametrize("choices", [Bowl(0), Bowl(30, legal=lambda knobs: False)], ids=["empty", "illegal"])
def test_a_product_may_have_no_members(choices):
    assert not members_of(VARIANT, choices).schedules


def test_a_million_members_keep_the_contract_and_few_are_looked_at(monkeypatch):
    looks, is_legal = itertools.count(), Pair.is_legal
    monkeypatch.setattr(Pair, "is_legal", lambda *arguments: next(looks) >= 0 and is_legal(*arguments))
    with only_pairs(bands=6):
        space, rng = space_for(TASK, NANO), random.Random(0)
        assert next(looks) < 20_000
        assert space.default() == space.starters()[0] == TaskSpace(TASK, NANO).default() == next(space.everything())
        samples = [space.sample(rng) for _ in range(300)]
        assert len({one.hash for one in samples}) > 200
        neighbours = space.neighbours(samples[0])
        assert neighbours and all(len(dict(one.knobs.items() ^ samples[0].knobs.items())) == 1 for one in neighbours)
        assert all(space.applies(one) and space.adapt(one) == one for one in (*samples, *neighbours))
        for foreign in ({}, {"rows": 4}, {**samples[0].knobs, "band": 5}, {**samples[0].knobs, "threads_down": 999}):
            assert space.applies(space.adapt(Schedule("gpu_staged", foreign)))


def test_the_search_finds_a_gain_that_the_estimate_does_not_know():
    def latency_ms(schedule):
        return space.estimate(schedule).cycles * (1 if schedule.knobs["band"] == 8 else 2)

    with only_pairs(bands=6):
        space = space_for(TASK, NANO)
        search = Search([(TASK, space)], Limits(40), seed=0)
        while proposals := search.propose(4):
            for one in proposals:
                search.observe(one, latency_ms(one.schedule))
        assert search.spent == 40 and search.tasks[TASK.workload].best_ms < 0.7 * latency_ms(space.default())
