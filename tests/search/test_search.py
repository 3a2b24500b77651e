import itertools
import math
import random

import pytest

from tunefarm.core.tuning import Resources, Schedule, Task
from tunefarm.search import cost_model
from tunefarm.search.cost_model import CostModel, Example, rank_correlation
from tunefarm.search.progress import Limits
from tunefarm.search.proposals import Proposal
from tunefarm.search.search import Search


class Grid:
    """Knobs that each run from 0 to `size` - 1."""

    def __init__(self, size, knobs="abcd"):
        self.size, self.knobs = size, knobs

    def default(self):
        return Schedule("v", dict.fromkeys(self.knobs, 0))

    def sample(self, rng):
        return Schedule("v", {knob: rng.randrange(self.size) for knob in self.knobs})

    def neighbours(self, schedule):
        moves = [(knob, value + step) for knob, value in schedule.knobs.items() for step in (-1, 1)]
        return [Schedule("v", {**schedule.knobs, knob: value}) for knob, value in moves if 0 <= value < self.size]

    def everything(self):
        settings = itertools.product(range(self.size), repeat=len(self.knobs))
        return (Schedule("v", dict(zip(self.knobs, values, strict=True))) for values in settings)

    def features(self, schedule):
        return [schedule.knobs[knob] for knob in self.knobs]


def bowl(task, schedule):
    return task.flops * (1 + sum((value - 5) ** 2 for value in schedule.knobs.values()) / 20)


def run(spaces, limits, seed=0):
    search, measured = Search(spaces, limits, seed), []
    for task, space in spaces:
        default = space.default()
        search.observe(Proposal(task, default, space.features(default)), bowl(task, default), spends=False)
    while proposals := search.propose(6):
        for proposal in proposals:
            search.observe(proposal, bowl(proposal.task, proposal.schedule))
        measured += proposals
    return search, measured


def task(name, flops=1):
    return Task(name, name, 1, flops, "")


def test_it_finds_the_optimum_in_a_sliver_of_the_space():
    search, measured = run([(task("a"), Grid(12))], Limits(90))
    assert len(measured) == 90
    assert search.tasks["a"].best_ms == 1


def test_a_small_space_runs_out_and_its_budget_goes_to_the_others():
    search, measured = run([(task("small", 1000), Grid(2)), (task("large"), Grid(12))], Limits(50))
    assert [progress.spent for progress in search.tasks.values()] == [15, 35]
    assert len({(one.task, one.schedule.hash) for one in measured}) == 50
    assert search.tasks["small"].stop_reason(search.limits) == "every schedule in its space has been measured"


def test_the_seed_decides_the_proposals():
    def hashes(seed):
        return [one.schedule.hash for one in run([(task("a"), Grid(12))], Limits(24), seed)[1]]

    assert hashes(1) == hashes(1) != hashes(2)


def test_a_withdrawn_proposal_spends_nothing_and_never_returns():
    search = Search([(task("a"), Grid(12))], Limits(1), 0)
    (first,) = search.propose(4)
    assert not search.propose(4)
    search.withdraw(first)
    (second,) = search.propose(4)
    assert second.schedule != first.schedule


def test_the_training_sample_is_bounded_and_keeps_the_fastest(monkeypatch):
    monkeypatch.setattr(cost_model, "SAMPLE_LIMIT", 64)
    model, rng = CostModel(tasks=1, seed=0), random.Random(0)
    model.add(Example("a", [0.0], 1.0))
    for _ in range(2000):
        model.add(Example("a", [position := rng.uniform(1, 2)], math.exp(position)))
    model.refit_if_stale()
    assert len(model._examples["a"]) == 64
    assert model.predict_ms("a", [[0.0]]) == pytest.approx([1.0], rel=0.2)


def test_what_ptxas_reported_is_learnt_and_filled_in_for_drafts():
    model = CostModel(tasks=1, seed=0)
    for tile in range(40):
        spills = tile >= 30
        model.add(Example("a", [tile], 3.0 if spills else 1.0, Resources(64, 200 * spills, 0, 128, 0.5)))
    model.refit_if_stale()
    assert model._booster.num_features() == 6
    assert model.predict_ms("a", [[10.5], [35.5]]) == pytest.approx([1, 3], rel=0.05)


@pytest.mark.parametrize(("is_right", "ratio"), [(True, math.e), (False, 1)])
def test_estimates_guide_a_new_task_as_far_as_other_tasks_bore_them_out(is_right, ratio):
    model, rng = CostModel(tasks=4, seed=0), random.Random(0)
    for name, scale_ms in {"a": 0.01, "b": 1, "c": 100}.items():
        for estimate in (0, *(rng.random() / 2 for _ in range(60))):
            model.add(Example(name, [estimate], scale_ms * math.exp(estimate * is_right)))
    model.add(Example("new", [0], 7.0))
    model.refit_if_stale()
    assert model.predict_ms("new", [[0], [1]]) == pytest.approx([7, 7 * ratio], rel=0.05)


def test_rank_correlation_is_taken_within_tasks():
    backwards = [[(scale * n, scale * (10 - n)) for n in range(1, 9)] for scale in (1, 100)]
    assert rank_correlation(backwards) == pytest.approx(-1)
    assert rank_correlation([[(1, 2)]]) is None
