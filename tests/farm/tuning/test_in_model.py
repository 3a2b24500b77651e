"""What counts is a kernel's time inside the whole model. The boards are synthetic, so that time can be planted."""

import random

import pytest

from tests.farm.synthetic import SyntheticBoard, planted_gain
from tunefarm.core.records import Standing
from tunefarm.core.tuning import Schedule
from tunefarm.farm.jobs import control
from tunefarm.farm.tuning import lineups, timing


class Contrary(SyntheticBoard):
    """Inside a model, what is faster alone is slower, and a default takes `default_ms`."""

    def __init__(self, default_ms, can_profile=True):
        super().__init__("contrary")
        self.can_profile = can_profile
        self._default_ms = default_ms

    def in_model_ms(self, call):
        return self._default_ms if call["ms"] == 4 else 4 - call["ms"]


@pytest.fixture(autouse=True)
def _short_jobs(monkeypatch):
    monkeypatch.setattr(timing, "_TRIALS_WORTH_LINEUPS", 1)
    monkeypatch.setattr(lineups, "_CONTENDER", 2)


def slowest_finalists_ms(lab, job):
    trials = lab.trials(job)
    return [max(one["latency_ms"] for one in trials if one["task"] == task.name) for task in lab.status(job).tasks]


def test_the_finalist_that_is_fastest_in_the_model_wins_and_stays(lab):
    lab.farm.add(Contrary(default_ms=9))
    job = lab.submit(trials_per_task=3)
    assert lab.run(job, ms=planted_gain) == "done"
    status = lab.status(job)
    assert [task.best_ms for task in status.tasks] == slowest_finalists_ms(lab, job)
    assert status.model_ms == pytest.approx(sum(task.weight * (4 - task.best_ms) for task in status.tasks))
    assert status.reason == "" and control.resume(lab.database, job, {}).state == "done"


def test_a_failed_profile_costs_only_the_contest(lab):
    lab.farm.add(Contrary(default_ms=9, can_profile=False))
    job = lab.submit(trials_per_task=3)
    assert lab.run(job, ms=planted_gain) == "done"
    assert lab.status(job).speedup > 3 and any("gives no profile" in note for note in lab.events(job, "note"))


def test_a_tuned_model_that_is_slower_gives_way_to_the_defaults(lab):
    lab.farm.add(Contrary(default_ms=1))
    job = lab.submit(trials_per_task=3)
    assert lab.run(job, ms=planted_gain) == "done"
    status = lab.status(job)
    assert (status.model_ms, status.speedup, status.speedup_range) == (pytest.approx(5), 1, (1, 1))
    assert (status.latency_ms, status.reason) == (status.baseline_ms, "")
    assert any("keeps the defaults" in note for note in lab.events(job, "note"))


def test_gains_of_a_twentieth_show_through_turns_that_differ_by_a_fifth():
    rng, pair = random.Random(0), [Standing(number, Schedule("v", {}), 1, str(number)) for number in range(2)]
    rivals = dict.fromkeys(range(30), pair)

    def turn_ms(lineup):
        luck = rng.lognormvariate(0, 0.2)
        second_ms = {task: 0.95 if task % 3 == 0 else 1.02 for task in rivals}
        return {
            task: luck * rng.lognormvariate(0, 0.01) * (second_ms[task] if one.trial_id else 1)
            for task, one in lineup.items()
        }

    won = lineups.winners(rivals, [[turn_ms(lineup) for lineup in lineups.lineups(rivals)] for _ in range(6)])
    assert [task for task, one in won.items() if one.trial_id] == list(range(0, 30, 3))
