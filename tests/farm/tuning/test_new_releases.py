"""A night's trials outlive changes to the compiler. The board and the compiler are real."""

import shutil
from contextlib import closing
from dataclasses import replace

import pytest
from sqlalchemy import delete

from tests.device.runtime.bundles import run_py
from tests.farm.real import RealLab
from tests.rig.farm import Rig
from tests.rig.few_turns import take_few
from tunefarm.compiler.graph import partition
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.fusion import Fuser
from tunefarm.compiler.loops.kernel_body import KernelBody
from tunefarm.compiler.variants.cpu.direct.space import Direct
from tunefarm.compiler.variants.registry import VARIANTS
from tunefarm.compiler.variants.space import space_for
from tunefarm.compiler.variants.variant import Knob
from tunefarm.core.tuning import Schedule
from tunefarm.farm.builders import calls
from tunefarm.farm.tuning.restore import restore
from tunefarm.store import schema
from tunefarm.store.database import Database
from tunefarm.store.jobs import job_tasks, list_jobs
from tunefarm.store.results import task_results

EVERY_KIND = ["search", "default", "recheck"]


def model(seed=0, limit=6.0):
    g = Graph(seed)
    return g.model(g.op("Clip", g.conv(g.input(1, 6, 20, 20), 6, 40), 0.0, limit))


class WithAKnob(Direct):
    def members(self):
        return [{**knobs, "split": split} for knobs in super().members() for split in (1, 2)]


class OppositeEstimate(Direct):
    def estimate(self, knobs):
        traits = super().estimate(knobs)
        return traits._replace(cycles=1e12 / traits.cycles)


@pytest.fixture(scope="module")
def night(tmp_path_factory, quick_polls):
    """A results folder with one finished job."""
    folder = tmp_path_factory.mktemp("night")
    with (
        pytest.MonkeyPatch.context() as patch,
        Database(folder / "results", "create") as database,
        Rig(folder / "rig") as rig,
        closing(RealLab(database, rig)) as lab,
    ):
        take_few(patch.setattr)
        assert lab.run(lab.submit(model(), trials=8)) == "done"
    return database.folder


@pytest.fixture
def tuned(night, tmp_path, request):
    shutil.copytree(night, tmp_path, dirs_exist_ok=True)
    lab = request.getfixturevalue("real_lab")()
    (job,) = list_jobs(lab.database)
    return lab, job


@pytest.fixture
def change_direct(monkeypatch):
    def change(**fields):
        monkeypatch.setitem(VARIANTS, "direct", replace(VARIANTS["direct"], **fields))
        space_for.cache_clear()

    return change


def exported(lab, job, **options):
    folder, graph, warnings = lab.export(job, **options)
    run_py(folder, "--selftest")
    return (folder / "lib.so").read_bytes(), graph["kernels"], graph["verified"], warnings


@pytest.mark.parametrize(
    "fields",
    [
        {"knobs": {**VARIANTS["direct"].knobs, "split": Knob(neutral=1)}, "choices": WithAKnob},
        {"choices": OppositeEstimate},
    ],
    ids=["knob", "estimate"],
)
def test_a_new_knob_or_estimate_loses_no_trial(tuned, change_direct, fields):
    lab, job = tuned
    (task,) = job_tasks(lab.database, job.id)
    trials, before = lab.trials(job, EVERY_KIND), exported(lab, job)
    change_direct(**fields)
    space = space_for(task, job.device)
    assert all(space.applies(Schedule("direct", one["knobs"], VARIANTS["direct"].revision)) for one in trials)
    assert {one["schedule_hash"] for one in trials} <= {one.hash for one in space.everything()}
    assert exported(lab, job) == before

    second = lab.submit(model(), trials=4)
    search = restore(lab.database, replace(second, device=job.device))
    assert len(search.model._examples[task.workload]) == len(trials) == 9
    assert lab.run(second) == "done"
    assert not {one["schedule_hash"] for one in trials} & {
        one["schedule_hash"] for one in lab.trials(second, EVERY_KIND)
    }


def test_after_a_new_revision_the_old_job_exports_its_code_and_a_new_one_starts_afresh(
    tuned, change_direct, monkeypatch
):
    lab, job = tuned
    before, status = exported(lab, job), lab.status(job)
    winner = next(one for one in lab.trials(job, EVERY_KIND) if one["id"] == before[1][0]["trial_id"])

    def with_a_spare_panel(body, conv, width):
        axes = ("tap", conv.window.taps, 1), ("channel", conv.channels, 1), ("filter", width, 1)
        return body.pack(conv, ("filter", conv.filters // width + 2, width), *axes)

    monkeypatch.setattr(KernelBody, "pack_panels", with_a_spare_panel)
    change_direct(revision=VARIANTS["direct"].revision + 1)
    second = lab.submit(model(), trials=4)
    assert lab.run(second) == "done"
    fresh = lab.trials(second, EVERY_KIND)
    assert [one["outcome"] for one in fresh] == ["ok"] * 5
    assert winner["knobs"] in [one["knobs"] for one in fresh], "the old winner is a hint"
    assert exported(lab, second)[1][0]["trial_id"] in [one["id"] for one in fresh]
    assert (exported(lab, job), lab.status(job)) == (before, status)

    assert lab.resume(job, trials=9, tracker=str(lab.tracker.address)) == "done"
    assert lab.status(job).trials_done == 9
    assert exported(lab, job)[1][0]["trial_id"] >= fresh[0]["id"]


def test_a_new_rule_for_cutting_graphs_leaves_the_job_its_plan(tuned, monkeypatch, tmp_path):
    lab, job = tuned
    before, unfused = exported(lab, job), Fuser.groups
    monkeypatch.setattr(Fuser, "groups", lambda *given: [replace(one, operator=None) for one in unfused(*given)])
    assert partition.find_tasks(model()) != job_tasks(lab.database, job.id)
    assert exported(lab, job) == before
    (tmp_path / "retrained.onnx").write_bytes(model(seed=1).onnx)
    assert exported(lab, job, weights=str(tmp_path / "retrained.onnx")) == before


def test_a_scalar_that_was_compiled_in_can_be_retrained_and_keeps_its_schedule(real_lab, monkeypatch, tmp_path):
    lab = real_lab()
    with monkeypatch.context() as older_release:
        older_release.setattr(partition, "trained_scalars", lambda _: ())
        job = lab.submit(model(limit=0.75), trials=3)
    assert lab.run(job) == "done"
    before = exported(lab, job)
    (tmp_path / "same.onnx").write_bytes(model(seed=1, limit=0.75).onnx)
    assert exported(lab, job, weights=str(tmp_path / "same.onnx")) == before

    built = []
    build = calls.build_candidate
    monkeypatch.setattr(calls, "build_candidate", lambda *given: built.append(given) or build(*given))
    (tmp_path / "other.onnx").write_bytes(model(seed=1, limit=0.3125).onnx)
    _, _, verified, warnings = exported(lab, job, weights=str(tmp_path / "other.onnx"))
    assert not verified and "built again with its tuned schedule" in warnings[-1]
    ((task, schedule, _),) = built
    with lab.database.reading() as connection:
        (result,) = task_results(connection, lab.job(job)).values()
    assert schedule == result.best.schedule
    assert "0.3125" not in task.definition


def test_a_winner_whose_code_was_not_kept_is_not_called_verified(tuned):
    lab, job = tuned
    with lab.database.writing() as connection:
        connection.execute(delete(schema.kernels))
    _, _, verified, (warning,) = exported(lab, job)
    assert not verified and "was not kept. It was built again" in warning
