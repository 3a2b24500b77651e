"""A speed-up is a measurement of the whole model. The boards are synthetic, so the true one is known."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.farm.synthetic import DEVICE, SyntheticBoard, planted_gain
from tunefarm.core.errors import BoardLost, JobConflict, TunefarmError
from tunefarm.core.pairs import FEWEST_SAMPLES
from tunefarm.core.runner import Turns
from tunefarm.farm.fleet import leasing
from tunefarm.farm.jobs import control
from tunefarm.farm.jobs.export import export_job
from tunefarm.farm.jobs.options import ExportOptions
from tunefarm.report.data.verdicts import speed_up_in_full


@pytest.fixture(autouse=True)
def _quick_surveys(monkeypatch):
    monkeypatch.setattr(leasing, "_SURVEY_S", 0.05)


class NoisyBoard(SyntheticBoard):
    """Its speed differs by about 15% from sample to sample, and by `noise` between the two models of a sample.

    `on_sample(board, folders, each_call)` sees each sample first, and may stand in for it.
    """

    def __init__(self, on_sample=lambda *_: None, noise=0.01, seed=0):
        super().__init__("noisy")
        self.samples, self._on_sample, self.noise, self._rng = [], on_sample, noise, random.Random(seed)

    def take_turns(self, folders, inputs, span_ms, each_call):
        self.samples.append(folders)
        self.slowdown = self._rng.lognormvariate(0, 0.15)
        turns = self._on_sample(self, folders, each_call) or super().take_turns(folders, inputs, span_ms, each_call)
        self.slowdown = 1
        return [replace(one, times_ms=one.times_ms * self._rng.lognormvariate(0, self.noise)) for one in turns]


def test_in_twenty_jobs_that_change_no_kernel_none_claims_a_gain(lab):
    board = lab.farm.add(NoisyBoard())
    jobs = [lab.submit(trials=0, history=number % 4 > 0) for number in range(20)]
    for job in jobs:
        assert lab.run(job) == "done"
    for status in map(lab.status, jobs):
        assert (status.speedup, status.speedup_range, status.reason) == (1, (1, 1), "")
        assert (status.baseline_ms, status.default_model_ms) == (status.latency_ms, status.model_ms)
        assert status.model_range_ms[0] < status.model_ms < status.model_range_ms[1]
        assert speed_up_in_full(status).startswith("No gain was measured")
    assert not lab.trials(jobs[1], ["default"]), "a known default is not measured again"
    assert set(map(len, board.samples)) == {1}


def test_the_interval_holds_a_planted_gain_through_lost_links(lab):
    def drops(board, *_):
        if len(board.samples) in (2, 6, 11):
            raise BoardLost("The link went silent.")

    board = lab.farm.add(NoisyBoard(drops))
    job = lab.submit(trials_per_task=4)
    assert lab.run(job, ms=planted_gain) == "done"
    status = lab.status(job)
    low, high = status.speedup_range
    assert 1 < low < status.baseline_ms / status.latency_ms < high
    assert status.speedup == pytest.approx(status.default_model_ms / status.model_ms)
    assert len(lab.events(job, "board_lost")) == 3 and status.trials_done == status.trials_budget
    assert board.samples[-1] == board.samples[-2][::-1], "the bundles take turns at being loaded first"


def test_a_loss_on_the_fresh_samples_is_stored_as_one(lab):
    whole = []

    def turns_against_it(board, folders, each_call):
        whole.extend([] if each_call else [folders])
        if len(whole) > FEWEST_SAMPLES:
            board.in_model_ms = lambda call: 1 if call["ms"] == 4 else 1.25

    lab.farm.add(NoisyBoard(turns_against_it, noise=1e-4))
    job = lab.submit(trials_per_task=4)
    assert lab.run(job, ms=planted_gain) == "done"
    assert lab.status(job).speedup == pytest.approx(0.8, rel=1e-3)
    assert speed_up_in_full(lab.status(job)).startswith("Tuning made it slower")


def test_a_board_too_noisy_to_decide_keeps_the_defaults_and_says_so(lab):
    def slight_gain(task, schedule):
        return 1 + planted_gain(task, schedule) / 100

    board = lab.farm.add(NoisyBoard(noise=1.0, seed=1))
    job = lab.submit(trials_per_task=4)
    assert lab.run(job, ms=slight_gain) == "done"
    status = lab.status(job)
    assert (status.speedup_range, status.latency_ms) == ((1, 1), status.baseline_ms)
    assert any("too noisy" in note for note in lab.events(job, "note"))

    board.noise = 1e-4
    assert lab.run(control.resume(lab.database, job, {"trials_per_task": 5}), ms=slight_gain) == "done"
    assert lab.status(job).speedup > 1.02, "the same challengers win once it is quiet"


def test_models_that_do_not_fit_together_are_loaded_one_at_a_time(lab):
    board = lab.farm.add(NoisyBoard())
    board.board = replace(board.board, device=replace(DEVICE, memory_bytes=3000))
    job = lab.submit(trials_per_task=4, max_weights="1GB")
    assert lab.run(job, ms=planted_gain) == "done"
    assert lab.status(job).speedup > 2 and set(map(len, board.samples)) == {1}


def test_a_finished_jobs_figures_stay_and_say_that_there_are_better_kernels(lab):
    lab.farm.add(SyntheticBoard("a"))
    first, second = lab.submit(trials=1), lab.submit(trials_per_task=4)
    lab.run(first, ms=planted_gain)
    before = lab.status(first)
    lab.run(second, ms=planted_gain)
    after = lab.status(first)
    assert replace(after, reason="") == before
    assert after.reason.startswith("Better kernels have since been found")
    assert lab.run(control.resume(lab.database, first, {})) == "done"
    assert (lab.status(first).latency_ms, lab.status(first).reason) == (lab.status(second).latency_ms, "")


def wrong(board, folders, each_call):
    return [Turns({"output": np.zeros(1)}, np.ones((1, 1)))] * len(folders)


def test_a_model_that_failed_its_check_is_not_exported_until_it_passes(lab, tmp_path):
    faults = [wrong]
    lab.farm.add(NoisyBoard(lambda *turn: faults and faults[0](*turn)))
    job = lab.submit(trials=4)
    assert lab.run(job) == "failed"
    control.resume(lab.database, job, {})
    with pytest.raises(JobConflict, match="Do not deploy it"):
        export_job(lab.database, lab.job(job), tmp_path / "bundle", ExportOptions(random_weights=True))
    faults.clear()
    assert (lab.run(job), lab.job(job).wrong_output) == ("done", None)


def test_defaults_that_do_not_run_cost_only_the_comparison(lab):
    def too_large(board, folders, each_call):
        if len(folders) == 2 and not each_call:
            raise TunefarmError("out of memory")

    lab.farm.add(NoisyBoard(too_large))
    job = lab.submit(trials=4)
    assert lab.run(job, ms=planted_gain) == "done"
    assert lab.status(job).model_ms and lab.status(job).speedup is None
    assert any("no speed-up" in note and "out of memory" in note for note in lab.events(job, "note"))
