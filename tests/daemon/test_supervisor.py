"""Real job processes, which these tests end before they have got far, and a clock that the tests move."""

import shutil
import sqlite3
from contextlib import closing

import psutil
import pytest

from tests.cli.harness import queue_job
from tests.rig.processes import alive, eventually
from tunefarm.core.config import DaemonConfig
from tunefarm.core.errors import StoreUnavailable
from tunefarm.core.records import JobState
from tunefarm.daemon.supervisor import Supervisor
from tunefarm.store.database import Database
from tunefarm.store.jobs import find_job, heartbeat, set_state
from tunefarm.store.ownership import is_owned, owning


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def supervisor(database, clock):
    with closing(Supervisor(database, DaemonConfig(max_crashes=3, hang_timeout=100), clock)) as supervisor:
        yield supervisor


def processes(supervisor):
    return alive([psutil.Process(run.child.process.pid) for run in supervisor._runs.values() if not run.hung])


def kill(supervisor):
    (process,) = processes(supervisor)
    process.kill()
    eventually(lambda: not alive([process]), "its end")


def test_only_jobs_that_want_a_process_and_have_none_get_one(database, supervisor):
    paused, owned, claimed, orphan = (queue_job(database, name) for name in ("paused", "owned", "claimed", "orphan"))
    set_state(database, paused.id, JobState.PAUSED)
    heartbeat(database, claimed.id, 0, None)
    heartbeat(database, orphan.id, 0, None)
    set_state(database, orphan.id, JobState.RUNNING)
    with owning(owned):
        supervisor.dispatch()
        supervisor.dispatch()
    (process,) = processes(supervisor)
    assert eventually(process.cmdline, "its arguments")[-1] == str(orphan.id)
    supervisor.close()
    assert not alive([process])
    assert (find_job(database, "orphan").state, find_job(database, "paused").state) == ("queued", "paused")


def test_a_job_that_keeps_dying_is_retried_with_back_off_and_then_fails(database, supervisor, clock):
    queue_job(database)
    for _ in range(2):
        supervisor.dispatch()
        kill(supervisor)
    supervisor.dispatch()
    assert not processes(supervisor)
    clock.now += 1
    supervisor.dispatch()
    kill(supervisor)
    clock.now += 60
    supervisor.dispatch()
    job = find_job(database, "job")
    assert job.state == "failed"
    assert "died 3 times" in job.reason
    assert "signal 9" in job.reason
    assert not processes(supervisor)


def test_a_hung_job_is_replaced_but_one_with_a_heartbeat_is_not(database, supervisor, clock):
    job = queue_job(database)
    supervisor.dispatch()
    (process,) = processes(supervisor)
    process.suspend()
    set_state(database, job.id, JobState.RUNNING)
    heartbeat(database, job.id, 0, None)
    clock.now += 101
    supervisor.check_heartbeats()
    assert alive([process])
    clock.now += 101
    supervisor.check_heartbeats()
    assert not alive([process])
    supervisor.dispatch()
    assert find_job(database, "job").crashes == 1


def test_a_verdict_waits_for_a_locked_database(here, monkeypatch):
    monkeypatch.setattr("tunefarm.store.database.BUSY_TIMEOUT_S", 0.01)
    with Database(here / "results", "create") as database, closing(Supervisor(database, DaemonConfig())) as supervisor:
        queue_job(database)
        supervisor.dispatch()
        kill(supervisor)
        with closing(sqlite3.connect(database.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreUnavailable, match="locked"):
                supervisor.dispatch()
        supervisor.dispatch()
        assert find_job(database, "job").crashes == 1


def test_a_job_that_can_write_neither_the_database_nor_its_log_is_paused(database, supervisor):
    job = queue_job(database)
    supervisor.dispatch()
    (process,) = processes(supervisor)
    process.rlimit(psutil.RLIMIT_FSIZE, (0, 0))
    eventually(lambda: is_owned(job.folder), "it to take the job")
    process.terminate()  # It would try for a minute to record the pause itself.
    eventually(lambda: not alive([process]), "its end")
    supervisor.dispatch()
    job = find_job(database, "job")
    assert (job.state, job.crashes) == ("paused", 0)
    assert "disk is full" in job.reason


def test_a_job_without_its_folder_is_paused_and_the_others_go_on(database, supervisor):
    shutil.rmtree(queue_job(database, "broken").folder)
    queue_job(database, "whole")
    supervisor.dispatch()
    broken = find_job(database, "broken")
    assert broken.state == "paused"
    assert "No such file" in broken.reason
    assert len(processes(supervisor)) == 1
