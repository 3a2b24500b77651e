"""What every Runner must do, against each kind of board."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import pytest

from tests.boards.cases import check_bundle, row_sums
from tests.rig import Process, eventually
from tests.rig.farm import queue_of
from tests.rig.processes import alive
from tunefarm.boards.session import conversation
from tunefarm.boards.session.connect import Place, wait_for_board
from tunefarm.core.errors import BoardLost
from tunefarm.core.tuning import Outcome


@dataclass
class Setting:
    kind: str
    tracker: Process
    board: Process

    def lease(self, lease_s=120):
        place = Place(self.kind, self.tracker.address, trust_stock_servers=True)
        return closing(wait_for_board(place, lease_s=lease_s, say=print))


@pytest.fixture(scope="module", params=["stock", "agent", "proxied"])
def setting(request, shared_rig, tracker):
    kind = request.param
    start = shared_rig.stock_server if kind == "stock" else shared_rig.agent
    proxy = shared_rig.proxy(tracker) if kind == "proxied" else None
    board = start(kind, tracker, proxy=proxy, relayed=True, env={"TUNEFARM_CPU_ONLY": "1"})
    shared_rig.wait_until_free(tracker, kind)
    yield Setting(kind, tracker, board)
    board.kill()


@pytest.fixture
def runner(setting):
    with setting.lease() as leased:
        yield leased


def test_the_board_describes_itself_the_same_on_each_lease(setting):
    with setting.lease(100) as first:
        assert 0 < first.lease_left_s() <= 100
        assert first.sensors().throttled is False
    with setting.lease() as second:
        assert second.board == first.board
    assert first.board.kind == ("stock" if setting.kind == "stock" else "agent")
    assert first.board.device.cpu.triple.startswith(os.uname().machine)
    assert first.board.device.cpu.cores == len(os.sched_getaffinity(0))
    assert first.board.is_host


def test_results_are_checked(runner):
    kernels = ["forward", "unwritten_row", "backward", "partial_sum"]
    right, unwritten, reordered, partial = (row_sums(runner, kernel) for kernel in kernels)
    for good in (right, reordered):
        assert good.outcome == Outcome.OK
        assert len(good.samples_ms) == 2
        assert min(good.samples_ms) > 0
    for bad in (unwritten, partial):
        assert (bad.outcome, bad.samples_ms) == (Outcome.WRONG_RESULT, ())


def test_a_crash_and_a_missing_kernel_are_outcomes_and_leave_the_runner_usable(runner):
    crashed, missing = row_sums(runner, "crash"), row_sums(runner, "absent")
    assert (crashed.outcome, missing.outcome) == (Outcome.RUN_ERROR, Outcome.RUN_ERROR)
    assert "SIGSEGV" in crashed.error
    assert "absent" in missing.error
    assert row_sums(runner, "forward").outcome == Outcome.OK


def test_a_bundle_runs_and_matches_the_reference(runner, bundles):
    check_bundle(runner, bundles)


def footprint(board):
    family = alive(board.family())
    return len(list(board.folder.rglob("*"))), len(board.family()), sum(process.num_fds() for process in family)


def test_time_outs_leave_nothing_behind(setting, runner):
    def time_out_and_go_on(count):
        for _ in range(count):
            hung = row_sums(runner, "hang", timeout_s=0.02)
            assert (hung.outcome, hung.samples_ms) == (Outcome.RUN_TIMEOUT, ())
        assert row_sums(runner, "forward").outcome == Outcome.OK
        return footprint(setting.board), sum(process.memory_info().rss for process in alive(setting.board.family()))

    before, memory_before = time_out_and_go_on(1)
    after, memory_after = time_out_and_go_on(12)
    assert after == before
    assert memory_after < memory_before * 1.1


FAULTS = {
    "killed": (lambda board: board.kill(), lambda board: board.start()),
    "cut": (lambda board: board.link.cut(), lambda board: None),
    "suspended": (lambda board: board.suspend(), lambda board: board.resume()),
    "stalled": (lambda board: board.link.stall(), lambda board: board.link.resume()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_mid_trial_is_a_lost_board_which_then_comes_back(setting, runner, fault, monkeypatch):
    harm, mend = FAULTS[fault]
    assert row_sums(runner, "forward").outcome == Outcome.OK
    monkeypatch.setattr(conversation, "SILENCE_S", 2.0)
    with ThreadPoolExecutor() as threads:
        trial = threads.submit(row_sums, runner, "hang", timeout_s=300.0)
        with pytest.raises(TimeoutError):
            trial.result(0.2)
        try:
            harm(setting.board)
            assert isinstance(trial.exception(60), BoardLost)
        finally:
            monkeypatch.undo()
            runner.close()
            mend(setting.board)
    with setting.lease() as again:
        assert again.board.identity == runner.board.identity
        assert row_sums(again, "forward").outcome == Outcome.OK
    assert "exited unsuccessfully" not in setting.board.log


def test_closing_from_another_thread_ends_a_trial_and_frees_the_board(setting, runner):
    with ThreadPoolExecutor() as threads:
        trial = threads.submit(row_sums, runner, "hang", timeout_s=300.0)
        with pytest.raises(TimeoutError):
            trial.result(0.3)
        runner.close()
        assert isinstance(trial.exception(30), BoardLost)
    runner.close()
    eventually(lambda: queue_of(setting.tracker, setting.kind).free, "the board")


def test_a_host_that_is_killed_frees_the_board(shared_rig, setting):
    script = (
        "import time; from tunefarm.boards.session.connect import *\n"
        f"place = Place({setting.kind!r}, {setting.tracker.address!r}, seeded_only=True)\n"
        "runner = wait_for_board(place, lease_s=600, say=print); print('leased', flush=True); time.sleep(600)"
    )
    host = shared_rig.process("host", [sys.executable, "-c", script])
    eventually(lambda: "leased" in host.log, shared_rig.logs)
    os.kill(host.pid, signal.SIGKILL)
    with setting.lease() as runner:
        assert row_sums(runner, "forward").outcome == Outcome.OK


def test_a_host_that_goes_silent_loses_the_board_when_its_lease_ends(setting):
    with setting.lease(lease_s=3) as silent, setting.lease() as next_in_line:
        assert silent.lease_left_s() <= 0
        assert row_sums(next_in_line, "forward").outcome == Outcome.OK
        with pytest.raises(BoardLost):
            silent.sensors()
