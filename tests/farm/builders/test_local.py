import os
import signal
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import psutil
import pytest

from tests.rig.processes import alive
from tunefarm.core.errors import HostFault
from tunefarm.core.processes import Child
from tunefarm.farm.builders import local
from tunefarm.farm.builders.cores import HostCores
from tunefarm.farm.builders.local import BuilderCrashed, BuilderStarved, BuildTimeout, LocalBuilders


@pytest.fixture
def builders(monkeypatch):
    """Started as a user's are, and not forked as in the other tests."""
    monkeypatch.setattr(local, "Child", Child)
    with LocalBuilders(1, timeout_s=2, prepare=int) as builders:
        yield builders


def test_a_process_serves_many_calls_and_is_then_recycled(builders, monkeypatch):
    monkeypatch.setattr(local, "_RETIRE_AFTER_CALLS", 4)
    pids = [builders.submit(os.getpid).result() for _ in range(4)]
    assert pids[0] == pids[1] == pids[2] != pids[3]


def test_errors_time_outs_and_crashes_are_named_and_leave_the_pool_working(builders):
    with pytest.raises(HostFault, match="ValueError: invalid literal"):
        builders.submit(int, "x").result()
    with pytest.raises(BuildTimeout, match="more than 2 s"):
        builders.submit(pow, 3, 10**9).result()
    with pytest.raises(BuilderStarved, match="overloaded"):
        builders.submit(time.sleep, 60).result()
    with pytest.raises(BuilderCrashed, match="status -6"):
        builders.submit(os.abort).result()
    assert builders.submit(abs, -3).result() == 3


def test_a_builder_killed_from_outside_costs_no_call(builders):
    os.kill(builders.submit(os.getpid).result(), signal.SIGKILL)
    assert builders.submit(abs, -3).result() == 3


def test_shutdown_ends_what_is_running(builders):
    process = psutil.Process(builders.submit(os.getpid).result())
    future = builders.submit(time.sleep, 60)
    builders.shutdown()
    assert not alive([process])
    with pytest.raises(CancelledError):
        future.result()


@pytest.mark.parametrize(
    ("slots", "held", "wanted", "waits"),
    [
        (2, "building", "building", False),
        (1, "building", "building", True),
        (2, "building", "timing", True),
        (2, "timing", "building", True),
    ],
)
def test_jobs_share_the_cores(tmp_path, slots, held, wanted, waits):
    ours, theirs = (HostCores(tmp_path, slots, threading.Event()) for _ in range(2))

    def enter():
        with getattr(theirs, wanted)():
            return True

    with ThreadPoolExecutor(1) as threads:
        with getattr(ours, held)():
            entered = threads.submit(enter)
            assert bool(wait([entered], 0.2 if waits else 30).not_done) == waits
        assert entered.result(timeout=30)
