"""What a job makes of boards that fail, differ, heat up or are wanted by others. The boards are synthetic."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest

from tests.farm.synthetic import DEVICE, SyntheticBoard, true_ms
from tests.rig.processes import eventually
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.errors import BoardLost
from tunefarm.core.runner import Measurement
from tunefarm.core.tuning import Outcome, Schedule
from tunefarm.farm.fleet import health, leasing
from tunefarm.store.devices import list_boards
from tunefarm.store.jobs import job_tasks


@pytest.fixture(autouse=True)
def _quick_surveys(monkeypatch):
    monkeypatch.setattr(leasing, "_SURVEY_S", 0.05)


def test_a_job_with_no_board_says_so_and_starts_when_one_comes(lab):
    job = lab.submit(trials=8)
    running = lab.start(job)
    eventually(lambda: lab.status(job).state == "waiting", "the job to wait")
    assert "tunefarm agent --key" in lab.status(job).reason
    lab.farm.add(SyntheticBoard("a"))
    assert running.result(timeout=60) == "done"


def test_lost_connections_spend_no_budget_and_blame_no_kernel(lab, monkeypatch):
    monkeypatch.setattr(health, "_FIRST_REST_S", 0.1)
    monkeypatch.setattr(leasing, "_SHUNNED_S", 0.1)
    calls = itertools.count(1)

    def flaky(board, name):
        if next(calls) % 13 == 0:
            raise BoardLost("The link went silent.")

    lab.farm.add(SyntheticBoard("a", behave=flaky))
    job = lab.submit(trials=60, repeats=1)
    running = lab.start(job)
    eventually(lambda: lab.status(job).trials_done == 60, "the budget")
    assert Counter(one["outcome"] for one in lab.trials(job)) == {"ok": 60}
    assert len(lab.events(job, "board_lost")) >= 4
    assert running.result(timeout=120) == "done"


def test_a_candidate_that_takes_the_board_down_is_given_up(lab):
    names, deaths = [], []

    def seventh_kills(board, name):
        names.append(name)
        if len(names) >= 7 and name == names[6]:
            deaths.append(name)
            raise BoardLost("The connection was reset.")

    lab.farm.add(SyntheticBoard("a", behave=seventh_kills))
    job = lab.submit(trials=20)
    assert lab.run(job) == "done"
    assert Counter(one["outcome"] for one in lab.trials(job)) == {"ok": 19, "board_crash": 1}
    assert len(deaths) == 4
    assert not lab.events(job, "board_set_aside")


def test_a_board_that_any_work_takes_down_is_set_aside_and_no_candidate_is_blamed(lab):
    def brown_out(board, name):
        raise BoardLost("The connection was reset.")

    lab.farm.add(SyntheticBoard("weak", behave=brown_out))
    job = lab.submit(trials=30)
    running = lab.start(job)
    (message,) = eventually(lambda: lab.events(job, "board_set_aside"), "the board to be set aside")
    assert "power supply" in message
    assert [board.state for board in list_boards(lab.database)] == ["set aside"]
    lab.farm.add(SyntheticBoard("sound"))
    assert running.result(timeout=60) == "done"
    assert Counter((one["board"], one["outcome"]) for one in lab.trials(job)) == {("sound", "ok"): 30}


def test_a_board_of_another_class_is_named_and_left_out(lab):
    lab.farm.add(SyntheticBoard("a", trial_s=0.03))
    job = lab.submit(trials=60)
    running = lab.start(job)
    eventually(lambda: lab.job(job).device, "the first board")
    other = lab.farm.add(SyntheticBoard("b", replace(DEVICE, power_mode="5W")))
    assert running.result(timeout=60) == "done"
    (message,) = lab.events(job, "board_refused")
    assert "Board b" in message and "power mode is 5W, not none" in message
    assert not other.requests


def test_a_board_without_the_stated_arch_is_refused_before_any_trial(lab):
    board = lab.farm.add(SyntheticBoard("a"))
    job = lab.submit(trials=4, arch="sm_53")
    lab.start(job)
    eventually(lambda: "no usable GPU, but the job asks for sm_53" in lab.status(job).reason, "the refusal")
    assert not board.requests


def test_heat_and_unequal_boards_leave_the_latencies_unchanged(lab):
    def heats_up(board, name):
        board.slowdown = 1.8 if 15 <= len(board.requests) < 30 else 1.0

    lab.farm.add(SyntheticBoard("a", trial_s=0.02, behave=heats_up))
    job = lab.submit(trials=90)
    running = lab.start(job)
    eventually(lambda: lab.trials(job), "the defaults")
    lab.farm.add(SyntheticBoard("b", trial_s=0.02, slowdown=1.3))
    assert running.result(timeout=60) == "done"
    tasks = {task.name: task for task in job_tasks(lab.database, job.id)}
    trials = lab.trials(job)
    assert {round(one["drift"], 3) for one in trials} == {1.0, 1.3, 1.8}
    for one in trials:
        assert one["latency_ms"] == pytest.approx(true_ms(tasks[one["task"]], Schedule(one["variant"], one["knobs"])))


def test_one_lucky_sample_does_not_make_a_leader(lab):
    lucky = []

    def once_lucky(board, name):
        if not lucky and len(board.requests) > 12:
            lucky.append(name)
            return Measurement(Outcome.OK, (0.001,), ratios=(0.001,))
        return None

    lab.farm.add(SyntheticBoard("a", behave=once_lucky))
    job = lab.submit(trials=30)
    lab.run(job, ms=lambda task, schedule: 1 if schedule == space_for(task, DEVICE).default() else 1.05)
    (trial,) = [one for one in lab.trials(job) if lucky[0] == f"{one['workload']}-{one['schedule_hash']}"]
    assert len(trial["samples_ms"]) > 3, "it seemed to win, so it was sampled again"
    assert [task.best_ms for task in lab.status(job).tasks] == [1] * 4


def test_the_time_out_follows_a_slow_baseline(lab):
    board = lab.farm.add(SyntheticBoard("a", slowdown=1500))
    job = lab.submit(trials=6, run_timeout=1)
    assert lab.run(job) == "done"
    baselines = {task.workload: task.baseline_ms for task in lab.status(job).tasks}
    for name, _, timeout_s in board.requests[4:]:
        assert timeout_s * 1000 >= 10 * baselines[name.split("-")[0]]


def test_two_jobs_take_turns_on_one_board_by_priority(lab, monkeypatch):
    monkeypatch.setattr(leasing, "_TURN_S", 0.3)
    lab.farm.add(SyntheticBoard("a", trial_s=0.05))
    low, high = lab.submit(trials=10**4), lab.submit(side=64, trials=10**4, priority=5)
    lab.start(low), lab.start(high)

    def turns():
        trials = sorted((one["id"], job.id) for job in (low, high) for one in lab.trials(job))
        return [(job_id, len(list(run))) for job_id, run in itertools.groupby(trials, key=lambda one: one[1])]

    eventually(lambda: len(turns()) > 6, "several turns each")
    had = Counter()
    for job_id, count in turns()[2:6]:
        had[job_id] += count
    assert had[high.id] > had[low.id] > 0
