"""What counts is a kernel's time inside the whole model. The boards are synthetic, so that time can be planted."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.farm.synthetic import SyntheticBoard, planted_gain
from tunefarm.core.errors import TunefarmError
from tunefarm.farm.jobs import control
from tunefarm.farm.tuning import timing


class Contrary(SyntheticBoard):
    """Inside a model, what is faster alone is slower, and a default takes `default_ms`."""

    def __init__(self, default_ms):
        super().__init__("contrary")
        self._default_ms = default_ms

    def in_model_ms(self, call):
        return self._default_ms if call["ms"] == 4 else 4 - call["ms"]


@pytest.fixture(autouse=True)
def _short_jobs(monkeypatch):
    monkeypatch.setattr(timing, "_TRIALS_A_ROUND", 1)


def keeps_the_defaults(status):
    return (status.speedup, status.speedup_range, status.latency_ms) == (1, (1, 1), status.baseline_ms)


def test_the_challenger_that_is_fastest_in_the_model_wins_and_stays(lab):
    lab.farm.add(Contrary(default_ms=9))
    job = lab.submit(trials_per_task=3)
    assert lab.run(job, ms=planted_gain) == "done"
    status, trials = lab.status(job), lab.trials(job)
    slowest_ms = [max(one["latency_ms"] for one in trials if one["task"] == task.name) for task in status.tasks]
    in_model_ms = [task.weight * (4 - ms) for task, ms in zip(status.tasks, slowest_ms, strict=True)]
    assert status.model_ms == pytest.approx(sum(in_model_ms))
    assert status.baseline_ms / status.latency_ms == pytest.approx(status.speedup), "the sums follow the model"
    assert status.reason == "" and control.resume(lab.database, job, {}).state == "done"

    second = lab.submit(trials=0)
    assert lab.run(second, ms=planted_gain) == "done"
    assert lab.status(second).model_ms == pytest.approx(status.model_ms)


def test_a_kernel_that_wins_only_alone_does_not_take_over(lab):
    lab.farm.add(Contrary(default_ms=1))
    job = lab.submit(trials_per_task=3)
    assert lab.run(job, ms=planted_gain) == "done"
    assert keeps_the_defaults(lab.status(job)) and lab.status(job).reason == ""
    assert "4 tasks had challengers. Inside the whole model, one was faster in 0." in lab.events(job, "note")


def test_a_contest_that_cannot_be_timed_leaves_the_incumbents(lab):
    board = lab.farm.add(SyntheticBoard("a"))
    take_turns = board.take_turns

    def only_whole(folders, inputs, span_ms, each_call):
        if each_call:
            raise TunefarmError("It is out of memory.")
        return take_turns(folders, inputs, span_ms, each_call)

    board.take_turns = only_whole
    job = lab.submit(trials_per_task=3)
    assert lab.run(job, ms=planted_gain) == "done"
    assert keeps_the_defaults(lab.status(job)) and any("out of memory" in note for note in lab.events(job, "note"))


def test_winners_that_slow_the_whole_model_give_way_to_the_defaults(lab):
    board, contrary = lab.farm.add(SyntheticBoard("a")), Contrary(default_ms=1)
    take_turns = board.take_turns
    board.take_turns = lambda *given: (take_turns if given[-1] else contrary.take_turns)(*given)
    job = lab.submit(trials_per_task=3)
    assert lab.run(job, ms=planted_gain) == "done"
    assert keeps_the_defaults(lab.status(job)) and lab.status(job).model_ms == pytest.approx(5)
    assert any("keeps the defaults" in note for note in lab.events(job, "note"))


def test_gains_too_small_to_show_one_by_one_win_together(lab):
    """Each call's noise is its own here, and what one call loses another gains, so only the sum is clear."""
    board, rng = lab.farm.add(SyntheticBoard("a")), random.Random(0)
    take_turns = board.take_turns
    board.in_model_ms = lambda call: 1.02 if call["ms"] == 4 else 1

    def shifting(*given):
        turns, shift = take_turns(*given), rng.choice([0.2, 0.3]) * (-1) ** len(samples)
        samples.append(shift)
        shifts = [shift, -shift / 2, -shift / 2, shift, -shift] if given[-1] else 0
        return [replace(one, times_ms=one.times_ms + np.multiply(shifts, one.times_ms < 1.01)) for one in turns]

    samples, board.take_turns = [], shifting
    job = lab.submit(trials_per_task=3)
    assert lab.run(job, ms=planted_gain) == "done"
    assert lab.status(job).speedup > 1.005
