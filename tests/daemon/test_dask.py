"""A real Dask scheduler and workers, each a process of its own."""

import os
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from tests.cli.harness import queue_job
from tests.rig.farm import Rig
from tests.rig.processes import eventually, free_port
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.farm.builders.dask import DaskBuilders
from tunefarm.farm.jobs.driver import drive
from tunefarm.store.events import list_events
from tunefarm.store.trials import trial_page


class Cluster:
    def __init__(self, rig):
        self.rig, self.address = rig, f"tcp://127.0.0.1:{free_port()}"

    def _start(self, role, *arguments, env=None):
        quiet = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        return self.rig.process(role, [sys.executable, "-m", "dask", role, *arguments, *quiet], env=env)

    def scheduler(self):
        return self._start("scheduler", "--host", self.address)

    def worker(self, env=None):
        worker = self._start("worker", self.address, "--host", "127.0.0.1", "--nthreads", 1, "--no-nanny", env=env)
        eventually(lambda: "Registered to" in worker.log, self.rig.logs)
        return worker


@pytest.fixture
def cluster(here):
    with Rig(here / "rig") as rig:
        yield Cluster(rig)


def test_a_job_finishes_with_its_whole_budget_when_a_worker_is_killed(database, cluster):
    cluster.scheduler()
    doomed, _ = cluster.worker(), cluster.worker()
    tracker = cluster.rig.tracker()
    cluster.rig.agent("k", tracker)
    job, stop = (
        queue_job(database, tracker=str(tracker.address), trials=16, builders=cluster.address),
        threading.Event(),
    )
    with ThreadPoolExecutor() as thread:
        try:
            driven = thread.submit(drive, database, job, stop=stop)
            eventually(lambda: trial_page(database, job.id) or driven.done(), cluster.rig.logs, 240)
            assert len(doomed.family()) > 1, "it has been building"
            doomed.kill()
            assert len(trial_page(database, job.id)) < 16
            assert driven.result(240) == "done"
        finally:
            stop.set()
    trials = trial_page(database, job.id)
    assert len({trial["schedule_hash"] for trial in trials}) == 16
    assert {trial["outcome"] for trial in trials} <= {"ok", "rejected"}
    assert any("has left" in event.message for event in list_events(database, job.id))


def test_calls_wait_for_a_worker_with_the_same_tvm(here, cluster, monkeypatch):
    other_release = here / "other" / "apache_tvm-0.1.dist-info"
    other_release.mkdir(parents=True)
    (other_release / "METADATA").write_text("Metadata-Version: 2.1\nName: apache-tvm\nVersion: 0.1\n")
    said = []
    with DaskBuilders(cluster.address, 60, said.append) as builders:
        assert "No Dask scheduler answers" in builders.problem
        call = builders.submit(os.getenv, "WORKER")
        cluster.scheduler()
        cluster.worker({"PYTHONPATH": str(other_release.parent), "WORKER": "refused"})
        eventually(lambda: any("has apache-tvm 0.1" in message for message in said), cluster.rig.logs)
        with pytest.raises(InputError, match=r"is refused: it has apache-tvm 0\.1"):
            DaskBuilders(cluster.address, 60)
        assert not call.done()
        cluster.worker({"WORKER": "admitted"})
        assert call.result(120) == "admitted"
        with monkeypatch.context() as slow_link:
            slow_link.setattr("tunefarm.farm.builders.dask._STEP_S", 0.002)
            assert builders.submit(bytes, 16 << 20).result(60) == bytes(16 << 20)
        with pytest.raises(TunefarmError, match="invalid literal"):
            builders.submit(int, "x").result(60)
        abandoned = builders.submit(os.system, "sleep 60")
    with pytest.raises(CancelledError):
        abandoned.result(60)
