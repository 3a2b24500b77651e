"""A kernel is blamed only for what it did."""

import os
import resource
import signal
import sysconfig
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial

import psutil
import pytest
from sqlalchemy import delete, select

from tests.compiler.devices import HOST
from tests.farm.synthetic import SyntheticBoard, planted_gain
from tests.rig.processes import eventually
from tunefarm.boards.catalog.profiles import profile
from tunefarm.compiler import build
from tunefarm.compiler.graph.examples import layer
from tunefarm.compiler.graph.partition import find_tasks
from tunefarm.compiler.variants.space import space_for
from tunefarm.compiler.verdict import verdict
from tunefarm.core.errors import BoardLost, CompileError, HostFault
from tunefarm.core.runner import Measurement
from tunefarm.core.tuning import Outcome
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.local import BuilderCrashed, LocalBuilders
from tunefarm.farm.fleet import health, leasing
from tunefarm.farm.jobs import control
from tunefarm.farm.tuning import loop, verifier
from tunefarm.sim import environment
from tunefarm.store import schema

EVERY_KIND = ["search", "default", "recheck"]


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(leasing, "_SURVEY_S", 0.05)
    monkeypatch.setattr(leasing, "_SHUNNED_S", 0.1)
    monkeypatch.setattr(health, "_FIRST_REST_S", 0.01)


def outcomes(lab, job):
    return Counter(one["outcome"] for one in lab.trials(job, EVERY_KIND))


def standings(lab):
    with lab.database.reading() as connection:
        return connection.execute(select(schema.trials.c.standing_ms)).scalars().all()


def at_the_contest(monkeypatch, action):
    contest = loop.KernelContest
    monkeypatch.setattr(loop, "KernelContest", lambda *given: (action(), contest(*given))[1])


def test_a_toolchain_that_goes_away_pauses_the_job_and_spends_nothing(real_lab, tmp_path, monkeypatch):
    (toolkit := tmp_path / "toolkit").mkdir()
    (toolkit / "nvidia").symlink_to(sysconfig.get_path("purelib") + "/nvidia")
    monkeypatch.setenv("TUNEFARM_CUDA_PATH", str(toolkit))
    lab = real_lab(environment(profile("jetson-orin-nano"), tmp_path / "sim"))
    job = lab.submit(layer("head"), trials=14)
    running = lab.start(job)
    eventually(lambda: outcomes(lab, job), "the default", 120)
    (toolkit / "nvidia").rename(tmp_path / "away")
    with pytest.raises(HostFault):
        running.result(timeout=120)
    assert lab.status(job).state == "paused" and "no kernel is blamed" in lab.status(job).reason
    assert "Traceback" in lab.events(job, "paused")[0]
    (tmp_path / "away").rename(toolkit / "nvidia")
    assert lab.resume(job, trials=lab.status(job).trials_done + 2) == "done"
    assert set(outcomes(lab, job)) == {"ok"}


def test_a_builder_without_memory_gives_no_verdict():
    (task,) = find_tasks(layer("pooled"))
    with LocalBuilders(1, 60) as builders:
        builder = psutil.Process(builders.submit(os.getpid).result())
        builder.rlimit(resource.RLIMIT_AS, (builder.memory_info().vms, resource.RLIM_INFINITY))
        with pytest.raises(HostFault, match="MemoryError: it ran out of memory") as raised:
            builders.submit(bytearray, 1 << 30).result()
        assert "Traceback" in raised.value.__notes__[0]
        with suppress(HostFault, OSError):
            assert builders.submit(calls.build_candidate, task, space_for(task, HOST).default(), HOST).result().library


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        ("InternalError: std::bad_alloc", HostFault),
        ("ptxas fatal   : Memory allocation failure", HostFault),
        ("ptxas error   : Entry function uses too much shared data", CompileError),
    ],
)
def test_a_compilers_lack_of_memory_is_no_verdict(said, kind):
    assert type(verdict(said)) is kind


@pytest.mark.parametrize(("fails", "kind"), [("yes", HostFault), ("yes no yes", CompileError), ("yes no no", None)])
def test_a_compile_error_stands_only_if_it_recurs_beside_a_build_that_works(monkeypatch, fails, kind):
    answers, real = fails.split(), build.build_candidate

    def compiler(*arguments):
        if not answers or answers.pop(0) == "yes":
            raise CompileError("no")
        return real(*arguments)

    monkeypatch.setattr(build, "build_candidate", compiler)
    (task,) = find_tasks(layer("head"))
    attempt = partial(calls.build_candidate, task, space_for(task, HOST).default(), HOST)
    with pytest.raises(kind) if kind else nullcontext():
        assert attempt().library


def test_one_crashing_build_is_passed_over_and_many_pause_the_job(lab):
    lab.farm.add(SyntheticBoard("a"))
    builds = []

    def crash_if(crashes):
        def sabotage(task, schedule):
            builds.append(schedule)
            if crashes():
                raise BuilderCrashed("A builder crashed.")

        return sabotage

    job = lab.submit(trials=10)
    assert lab.run(job, workers=1, sabotage=crash_if(lambda: len(builds) == 7)) == "done"
    assert outcomes(lab, job) == {"ok": 14}
    assert any("passed over" in note for note in lab.events(job, "note"))
    with pytest.raises(HostFault):
        lab.run(control.resume(lab.database, job, {"trials": 30}), sabotage=crash_if(lambda: True))
    assert (lab.status(job).state, outcomes(lab, job)) == ("paused", {"ok": 14})


def test_a_failed_default_is_tried_again(lab):
    def refuse(task, schedule):
        raise CompileError("It has an error.")

    lab.farm.add(SyntheticBoard("a"))
    job = lab.submit(trials=0)
    assert lab.run(job, sabotage=refuse) == "failed"
    assert lab.run(control.resume(lab.database, job, {})) == "done"
    assert outcomes(lab, job) == {"build_error": 4, "ok": 4}


def test_a_failure_that_does_not_recur_is_not_stored(lab):
    seen = set()

    def fails_at_first(board, name):
        return name not in seen and (seen.add(name) or Measurement(Outcome.RUN_ERROR, error="It was killed."))

    lab.farm.add(SyntheticBoard("a", behave=fails_at_first))
    job = lab.submit(trials=10)
    assert (lab.run(job), outcomes(lab, job)) == ("done", {"ok": 14})


def test_a_worker_that_is_killed_during_the_contest_strikes_no_kernel(real_lab, monkeypatch):
    lab = real_lab()
    job = lab.submit(layer("head"), trials=6)

    def kill_workers():
        while len(lab.events(job, "board_lost")) < 4 and not lab.stop.wait(0.002):
            for worker in lab.agent.family()[1:]:
                with suppress(psutil.NoSuchProcess):
                    worker.send_signal(signal.SIGKILL)

    at_the_contest(monkeypatch, partial(lab.threads.submit, kill_workers))
    assert lab.run(job) == "done"
    assert "SIGKILL" in lab.events(job, "board_lost")[0]
    assert outcomes(lab, job) == {"ok": 7} and all(standings(lab))


def test_a_leader_that_crashes_keeps_its_standing_and_a_wrong_one_loses_it(lab):
    board = lab.farm.add(SyntheticBoard("a"))
    first, second = lab.submit(trials=20), lab.submit(trials=4)
    lab.run(first, ms=planted_gain)
    before = lab.status(first)
    known = {f"{one['workload']}-{one['schedule_hash']}" for one in lab.trials(first)}
    ending = [Outcome.RUN_ERROR]
    board.behave = lambda _, name: name in known and Measurement(ending[0], error="Oh.")
    assert lab.run(second, ms=planted_gain) == "done"
    assert outcomes(lab, second) == {"ok": 4}, "no candidate is blamed for its incumbent"
    assert all(standings(lab)) and lab.status(first).tasks == before.tasks
    assert any("run_error when it ran again. Oh." in note for note in lab.events(second, "note"))
    ending[0] = Outcome.WRONG_RESULT
    lab.run(control.resume(lab.database, second, {"trials": 5}), ms=planted_gain)
    assert "since given a wrong result" in lab.status(first).reason


def test_a_candidate_is_not_blamed_for_an_incumbent_that_fails_beside_it(lab):
    board = lab.farm.add(SyntheticBoard("a"))
    measure = board.measure
    board.measure = lambda request: Measurement(Outcome.RUN_ERROR) if request.incumbent else measure(request)
    job = lab.submit(trials=6)
    assert (lab.run(job), outcomes(lab, job)) == ("done", {"ok": 10})


def test_challengers_that_are_not_checked_leave_an_event_with_the_cause(lab, monkeypatch):
    board, state = lab.farm.add(SyntheticBoard("a")), []

    def brown_out(*_):
        raise BoardLost("The power failed.")

    def sabotage(task, schedule):
        if state == ["contest"]:
            state.append("refused one")
            raise CompileError("It has an error.")

    def begin():
        state.append("contest")
        board.behave = lambda _, name: name.startswith(victim) and brown_out()
        with lab.database.writing() as connection:
            connection.execute(delete(schema.kernels))

    monkeypatch.setattr(verifier, "_TRIES", 1)
    monkeypatch.setattr(verifier.Verifier, "remember", lambda *_: None)
    at_the_contest(monkeypatch, begin)
    job = lab.submit(trials_per_task=6)
    victim = lab.status(job).tasks[1].workload
    assert lab.run(job, workers=1, sabotage=sabotage, ms=planted_gain) == "done"
    notes = " ".join(lab.events(job, "note"))
    assert "did not build. It has an error." in notes and "was lost each time. The power failed." in notes


def test_a_kernel_that_is_wrong_only_on_the_flat_input_never_wins(lab):
    board = lab.farm.add(SyntheticBoard("a"))
    first, second = (lab.submit(trials_per_task=4, history=False) for _ in range(2))
    lab.run(first, ms=planted_gain)
    improved = max(lab.status(first).tasks, key=lambda task: task.baseline_ms / task.best_ms)
    defaults = {one["schedule_hash"] for one in lab.trials(first, ["default"])}

    def spoil(_, name):
        if name.startswith(improved.workload) and name.split("-")[1] not in defaults:
            board.wrong_when_flat.add(name)

    board.behave = spoil
    assert lab.run(second, ms=planted_gain) == "done"
    (task,) = [task for task in lab.status(second).tasks if task.workload == improved.workload]
    assert task.best_ms == task.baseline_ms > improved.best_ms
    assert any("bright, flat" in (one["error"] or "") for one in lab.trials(second))
