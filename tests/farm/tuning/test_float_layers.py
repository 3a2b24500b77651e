"""A board decides which int8 layers stay in float32. The boards are synthetic, so that time can be planted."""

from dataclasses import replace

import pytest

from tests.farm.int8_jobs import plan_of, submit_int8
from tests.farm.synthetic import DEVICE, SyntheticBoard
from tunefarm.compiler import reference
from tunefarm.farm.builders import float_layers
from tunefarm.farm.builders.planning import PlannedModel
from tunefarm.farm.builders.selftests import SelfTestSource
from tunefarm.farm.jobs import control
from tunefarm.farm.jobs.shared_history import history_of
from tunefarm.farm.tuning import timing
from tunefarm.farm.tuning.kernels import job_model
from tunefarm.store.jobs import job_tasks

REAL = replace(DEVICE, simulated=False)


@pytest.fixture(autouse=True)
def _short_jobs(monkeypatch):
    monkeypatch.setattr(timing, "_TRIALS_WORTH_MERGES", 2)
    # The estimates are today's, and a test must know its suspects: the first layer, and here the last.
    monkeypatch.setattr(float_layers, "_slower_by_estimate", lambda layers, *_: {list(layers)[-1]})


def run(lab, job, first_ms, last_ms):
    """Each kernel takes a millisecond, but for those two layers in float32."""

    def planted_ms(task, _):
        if not task.name.endswith("float32"):
            return 1.0
        return first_ms if " 3→16" in task.name else last_ms

    assert lab.run(job, ms=planted_ms) == "done"
    return [task.name for task in job_tasks(lab.database, job.id)]


def submit(lab, **settings):
    return submit_int8(lab.database, key=lab.farm.key, tracker=str(lab.farm.address), trials=2, **settings)


def verdicts(lab, job):
    return [note for note in lab.events(job, "note") if "might be faster" in note]


def test_a_layer_that_wins_with_its_conversion_counted_is_kept_until_the_job_moves(lab, monkeypatch):
    board = lab.farm.add(SyntheticBoard("one", REAL))
    job = submit(lab)
    before = job_tasks(lab.database, job.id)
    names = run(lab, job, first_ms=1.5, last_ms=1.5)
    assert names[0] == "conv 3×3 3→16 @24×24 float32" and not any("float32" in name for name in names[1:])
    assert len(names) == len(before) - 1 and lab.status(job).model_ms == pytest.approx(4.5)
    said = (
        "Of 2 layers that might be faster in float32, 1 is, by 0.5 ms in all. Kept in float32: conv0. "
        "That leaves 92% of the arithmetic in int8."
    )
    assert verdicts(lab, job) == [said]

    planned = PlannedModel(job_model(lab.database, lab.job(job)), job_tasks(lab.database, job.id))
    with monkeypatch.context() as patch:
        patch.delattr(reference, "model_outputs")
        assert SelfTestSource(planned.model, planned.network, "int8", planned.kept).selftest(job.folder).outputs

    assert run(lab, control.resume(lab.database, job, {"trials": 3}), 9, 9) == names and verdicts(lab, job) == [said]

    imported = submit(lab, shared=history_of(lab.database, lab.job(job)))
    assert plan_of(lab.database, imported).faster == plan_of(lab.database, job).faster != ()

    board.board = replace(board.board, device=replace(REAL, model="another"))
    run(lab, control.resume(lab.database, job, {}, retarget=True), first_ms=2.5, last_ms=1.5)
    assert job_tasks(lab.database, job.id) == before and plan_of(lab.database, job).kept == ()
    assert verdicts(lab, job)[1:] == ["Of 2 layers that might be faster in float32, none clearly was."]


def test_a_simulated_board_is_not_asked(lab):
    lab.farm.add(SyntheticBoard("one"))
    job = submit(lab)
    assert not any("float32" in name for name in run(lab, job, 0.1, 0.1)) and not verdicts(lab, job)
