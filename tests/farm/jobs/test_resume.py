"""What a resume keeps of a finished job, and what it says when it can add no trial."""

from dataclasses import replace

import pytest

from tests.farm.synthetic import SyntheticBoard
from tunefarm.core.errors import JobConflict
from tunefarm.farm.jobs import control


def flat_ms(*_):
    return 1.0


def test_a_result_stands_until_there_is_a_newer_one(lab):
    lab.farm.add(SyntheticBoard("a"))
    job = lab.submit(trials=4)
    lab.run(job)
    finished = lab.status(job)
    control.resume(lab.database, job, {"trials": 8})
    assert lab.status(job).model_ms == finished.model_ms
    control.cancel(lab.database, job)
    assert replace(lab.status(job), state="done", trials_budget=4) == finished


@pytest.mark.parametrize("limit", ["early_stopping", "trials_per_task"])
def test_trials_are_added_or_the_limit_is_named(lab, limit):
    lab.farm.add(SyntheticBoard("a"))
    job = lab.submit(trials=60, **{limit: 1})
    lab.run(job, ms=flat_ms)
    ended = lab.status(job)
    more = {"trials": ended.trials_done + 10}
    with pytest.raises(JobConflict, match=f"{limit} = 1"):
        control.resume(lab.database, job, more)
    assert lab.status(job) == ended and ended.trials_budget == 60
    control.resume(lab.database, job, {"trials": 60})
    assert f"{limit} = 1, it ends by trial {ended.trials_done} of 60" in lab.events(job, "note")[-1]
    lab.run(control.resume(lab.database, job, {**more, limit: None}), ms=flat_ms)
    assert lab.status(job).trials_done == more["trials"]
