from concurrent.futures import ThreadPoolExecutor

import pytest

import tunefarm
from tests.cli.harness import queue_job
from tests.rig.farm import Rig
from tests.rig.processes import eventually
from tunefarm.store.database import Database


@pytest.fixture
def tracker(here):
    with Rig(here / "rig") as rig:
        yield str(rig.tracker().address)


def test_a_job_is_paused_and_resumed_from_python(here, tracker):
    with Database(here / "results", "create") as database:
        queue_job(database, trials=5, tracker=tracker)
    job = tunefarm.pause("job")
    assert job.status.state == "paused"
    with pytest.raises(tunefarm.InputError, match="trails"):
        tunefarm.resume(job, trails=9)
    with pytest.raises(tunefarm.InputError, match="wieghts is not a setting"):
        tunefarm.export(job, "bundle", wieghts="net.weights")
    with pytest.raises(tunefarm.InputError, match="Leave `results` out"):
        tunefarm.pause(job, results="elsewhere")
    with ThreadPoolExecutor(1) as thread:
        resumed = thread.submit(tunefarm.resume, job, trials=9)
        try:
            eventually(lambda: tunefarm.Results().job(1).status.state == "waiting", "the job to wait for a board")
        finally:
            tunefarm.pause(1, results=here / "results")
    assert (resumed.result().status.state, resumed.result().status.trials_budget) == ("paused", 9)
