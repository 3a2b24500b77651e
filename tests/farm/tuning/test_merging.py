"""A board decides which layers run as one kernel. The boards are synthetic, so that time can be planted."""

from dataclasses import replace

import pytest

from tests.compiler.graphs import mobile_blocks
from tests.farm.synthetic import DEVICE, SyntheticBoard, true_ms
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.examples import Graph
from tunefarm.core.model import ModelSpec
from tunefarm.core.runner import Measurement
from tunefarm.core.settings import JobSettings
from tunefarm.core.tuning import Outcome
from tunefarm.farm.builders import calls
from tunefarm.farm.jobs import control
from tunefarm.farm.jobs.shared_history import history_of
from tunefarm.farm.jobs.submit import create_job
from tunefarm.farm.tuning import timing
from tunefarm.farm.tuning.kernels import job_model
from tunefarm.store.jobs import job_tasks

BLOCK, EXPANDED, EXCITED = "fused 3×3 8→24→8 @12×10 +add", "fused 5×5/2 24→32 @12×10", "fused mul 32→12 @6×5"
ALONE_MS = {BLOCK: 2.0, EXPANDED: 1.5, EXCITED: 2.5}


def planted_ms(task, schedule):
    """Alone, a layer takes about a millisecond. So the first two merges gain, and the others lose."""
    return ALONE_MS.get(task.name, 9.0 if definition_of(task).parts else 1.0) * (1 + 1e-4 / true_ms(task, schedule))


class Profiling(SyntheticBoard):
    """Inside a model, the merge that looks worse alone is the one that gains."""

    def __init__(self, device=DEVICE):
        super().__init__(device.model, device)

    def in_model_ms(self, call):
        return {1.5: 2.5, 2.5: 1.5}.get(round(call["ms"], 1), call["ms"])


@pytest.fixture(autouse=True)
def _short_jobs(monkeypatch):
    monkeypatch.setattr(timing, "_TRIALS_WORTH_MERGES", 8)
    monkeypatch.setattr(timing, "_TRIALS_A_MERGE", 2)


def submit(lab, shared=None, **settings):
    g, path = Graph(), lab.database.folder / "mobile.onnx"
    path.write_bytes(g.model(*mobile_blocks(g)).onnx)
    settings = JobSettings(key=lab.farm.key, tracker=str(lab.farm.address), **settings)
    return create_job(lab.database, ModelSpec(str(path)), settings, None, shared=shared)


def merged(lab, job):
    return [task.name for task in job_tasks(lab.database, job.id) if definition_of(task).parts]


def run(lab, job, **changes):
    assert lab.run(control.resume(lab.database, job, changes) if changes else job, ms=planted_ms) == "done"
    return lab.status(job)


def test_what_gains_inside_the_model_is_taken_and_counts_towards_the_speed_up(lab):
    lab.farm.add(Profiling())
    job = submit(lab, trials=12)
    status = run(lab, job)
    assert merged(lab, job) == [BLOCK, EXCITED]
    assert (status.default_model_ms, status.model_ms) == pytest.approx((12, 10.5), rel=1e-3)
    assert status.trials_done == sum(task.trials for task in status.tasks) == 12
    assert all(task.weight for task in status.tasks)
    assert "Of 4 ways to run several layers as one kernel, 2 were faster, by 1.5 ms in all." in lab.events(job, "note")

    g, retrained = Graph(seed=1), lab.database.folder / "retrained.onnx"
    retrained.write_bytes(g.model(*mobile_blocks(g)).onnx)
    tasks = job_tasks(lab.database, job.id)
    assert calls.replan(job_model(lab.database, lab.job(job), str(retrained)), tasks).tasks == tasks

    shared = submit(lab, history_of(lab.database, lab.job(job)).best(1), trials=0, history=False)
    assert run(lab, shared).model_ms == pytest.approx(status.model_ms)
    assert len(lab.trials(shared, ("default", "recheck"))) == len(status.tasks)
    assert run(lab, shared, trials=1).default_model_ms == pytest.approx(status.default_model_ms)


def test_a_merge_that_is_wrong_is_left_out(lab):
    def behave(board, name):
        wrong = [task.workload for task in job_tasks(lab.database, job.id, spare=True) if task.name == BLOCK]
        return Measurement(Outcome.WRONG_RESULT) if name.startswith(tuple(wrong)) else None

    lab.farm.add(SyntheticBoard("plain", behave=behave))
    job = submit(lab, trials=12)
    run(lab, job)
    assert merged(lab, job) == [EXPANDED]


@pytest.mark.parametrize(("budget", "more", "total"), [("trials", 30, 30), ("trials_per_task", 2, None)])
def test_a_short_job_merges_once_it_is_given_more_and_keeps_its_count_of_trials(lab, monkeypatch, budget, more, total):
    lab.farm.add(Profiling())
    monkeypatch.setattr(timing, "_TRIALS_WORTH_MERGES", 16)
    job = submit(lab, **{budget: more // 2})
    before = run(lab, job)
    assert merged(lab, job) == []
    after = run(lab, job, **{budget: more})
    assert merged(lab, job) == [BLOCK, EXCITED]
    spare = sum(task.trials for task in after.tasks if not task.weight)
    assert 0 < spare < before.trials_done and after.trials_done == len(lab.trials(job)) <= after.trials_budget
    assert after.trials_done == total or not total
    assert after.trials_budget == (total or spare + more * sum(task.weight > 0 for task in after.tasks))


def test_another_device_decides_for_itself(lab):
    first = lab.farm.add(Profiling())
    job = submit(lab, trials=12)
    run(lab, job)
    first.board = replace(first.board, device=replace(DEVICE, model="another"))
    first.in_model_ms = lambda call: call["ms"]
    assert lab.run(control.resume(lab.database, job, {}, retarget=True), ms=planted_ms) == "done"
    assert merged(lab, job) == [BLOCK, EXPANDED]


def test_merges_that_make_the_whole_model_slower_are_given_up(lab):
    board = lab.farm.add(SyntheticBoard("plain"))
    cubic, take_turns = SyntheticBoard("cubic"), board.take_turns
    cubic.in_model_ms = lambda call: call["ms"] ** 3
    board.take_turns = lambda *given: (take_turns if given[-1] else cubic.take_turns)(*given)
    job = submit(lab, trials=12)
    status = run(lab, job)
    assert merged(lab, job) == [] and (status.model_ms, status.speedup) == pytest.approx((12, 1), rel=1e-3)
    assert status.trials_done == 12 and status.latency_ms == status.baseline_ms
