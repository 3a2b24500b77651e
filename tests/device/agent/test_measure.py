import resource
import signal
import subprocess
import threading
import time
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from tests.device.agent.rig import Counting, request, until
from tunefarm.boards.session import conversation
from tunefarm.boards.session.client import BoardClient
from tunefarm.core.errors import BoardLost, BoardRefused
from tunefarm.core.runner import UNTIMED
from tunefarm.device.agent.cache import FileCache, open_cache
from tunefarm.device.shared.wire import frame_bytes, read_frame


def test_each_kind_of_failure_is_named_and_the_next_kernel_passes(client, library):
    for kernel, outcome, cause in [
        ("idle", "wrong_result", "never written"),
        ("short_of_one", "wrong_result", "never written"),
        ("off", "wrong_result", "off by 0.05"),
        ("crashes", "run_error", "SIGSEGV"),
        ("exits", "run_error", "status 3"),
        ("fails", "run_error", "kernel"),
        ("absent", "run_error", "absent"),
        ("hangs", "run_timeout", "0.3 s"),
        ("hangs_later", "run_timeout", "stopped"),
    ]:
        assert client.measure(request(library, "good")).outcome == "ok"
        failed = client.measure(request(library, kernel, timeout_s=0.3 if outcome == "run_timeout" else 20))
        assert (kernel, failed.outcome, failed.samples_ms) == (kernel, outcome, ())
        assert cause in failed.error
    assert client.measure(request(b"not a library", "good")).outcome == "run_error"
    assert len(client.measure(request(library, "good")).samples_ms) == 2


def test_a_kernel_that_passes_and_damages_its_input_fails_no_other(client, library):
    assert client.measure(request(library, "damages_input")).outcome == "ok"
    assert client.measure(request(library, "good")).outcome == "ok"


def test_a_kernel_is_timed_beside_its_incumbent_and_only_its_own_output_counts(client, library):
    other_inputs = request(library, "good", seed=2)
    paired = client.measure(replace(request(library, "good"), incumbent=other_inputs))
    assert (paired.outcome, len(paired.ratios)) == ("ok", len(paired.samples_ms)) and min(paired.ratios) > 0
    assert client.measure(replace(request(library, "good"), incumbent=request(b"no library", "good"))).outcome != "ok"


def test_an_untimed_kernel_runs_once(client, library):
    untimed = client.measure(request(library, "slow_then_hangs", timing=UNTIMED))
    assert (untimed.outcome, len(untimed.samples_ms), untimed.ratios) == ("ok", 1, ())


def test_a_trial_is_one_round_trip_and_a_new_lease_sends_nothing_again(agent, library):
    big = request(library, "good", size=500_000)
    with closing(agent.client()) as client:
        assert client.measure(big).outcome == "ok"
    workers = agent.children
    transport = Counting(agent.transport())
    with closing(agent.client(transport=transport)) as client:
        assert transport.frames == 2
        assert client.measure(replace(big, library=library + b"another")).outcome == "ok"
    assert transport.frames == 3 and transport.sent_bytes < len(library) + 2000
    assert agent.children == workers


def test_files_that_were_damaged_or_removed_are_sent_again(start, library):
    first = start(name="board")
    with closing(first.client()) as client:
        assert client.measure(request(library, "good")).outcome == "ok"
    first.stop()
    for path in first.files:
        path.write_bytes(path.read_bytes()[:100])
    second = start(name="board")
    with closing(second.client()) as client:
        assert client.measure(request(library, "good")).outcome == "ok"
        for path in second.files:
            path.unlink()
        assert client.measure(request(library, "crashes")).outcome == "run_error"
        assert client.measure(request(library, "good")).outcome == "ok"


def test_fifty_time_outs_leave_files_processes_and_memory_level(agent, client, library):
    def footprint():
        assert client.measure(request(library, "good")).outcome == "ok"
        process = psutil.Process(agent.process.pid)
        return (len(agent.files), len(agent.children), process.num_fds()), process.memory_info().rss

    before, before_bytes = footprint()
    for number in range(50):
        assert client.measure(request(library + bytes([number]), "hangs", timeout_s=0.01)).outcome == "run_timeout"
    after, after_bytes = footprint()
    assert after == before and after_bytes < before_bytes + (2 << 20)


def test_candidates_do_not_pile_up_or_push_references_out(agent, client, library):
    kept = request(library, "good", seed=7)
    client.measure(kept)
    for number in range(40):
        assert client.measure(request(library + bytes([number]), "good")).outcome == "ok"
    assert len(agent.files) <= 20
    assert kept.expected[0].digest in [path.name for path in agent.files]


def test_a_shelf_drops_what_was_used_longest_ago_but_not_what_is_needed(tmp_path):
    files = FileCache(tmp_path, max_files=10, max_bytes=30)

    def put(letter, needed=()):
        files.put(letter * 10, needed, lambda: None)
        return {path.read_bytes()[:1]: path.name for path in tmp_path.iterdir()}

    put(b"a"), put(b"b")
    names = put(b"c")
    assert files.holds(names[b"a"], lambda: None)
    assert set(put(b"d")) == {b"a", b"c", b"d"}
    assert set(put(b"e", needed=[names[b"c"]])) == {b"c", b"d", b"e"}


def test_agents_never_share_a_cache_and_one_with_no_home_cleans_up(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with open_cache() as first, open_cache() as second:
        assert first.folder != second.folder
    with open_cache() as again:
        assert again.folder == first.folder and again.folder.stat().st_mode & 0o077 == 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(first.folder / "lock"))
    with open_cache() as temporary:
        assert temporary.folder.is_dir()
    assert not temporary.folder.exists()


def test_a_full_disk_is_the_boards_fault_and_not_the_kernels(start, library):
    agent = start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)))
    with closing(agent.client()) as client:
        with pytest.raises(BoardRefused, match="disk space"):
            client.measure(request(library, "good", size=500_000))
        assert client.measure(request(library, "good")).outcome == "ok"
    assert "partial" not in [path.name for path in agent.files]


def test_a_long_trial_is_no_silence_but_a_stopped_board_is(agent, client, library, monkeypatch):
    monkeypatch.setattr(conversation, "SILENCE_S", 2.5)
    assert client.measure(request(library, "slow_once")).outcome == "ok"
    threading.Timer(0.2, agent.process.send_signal, [signal.SIGSTOP]).start()
    started = time.monotonic()
    with pytest.raises(BoardLost, match="silent"):
        client.measure(request(library, "hangs", timeout_s=300))
    assert time.monotonic() - started < 30
    with pytest.raises(BoardLost, match="silent"):
        client.sensors()


def test_a_killed_agent_takes_its_worker_along(agent, client, library):
    (worker,) = agent.children
    threading.Timer(0.2, agent.process.kill).start()
    with pytest.raises(BoardLost):
        client.measure(request(library, "hangs", timeout_s=300))
    until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


class Pipes:
    def __init__(self, process):
        self._process = process

    def exchange(self, request, timeout_s):
        self._process.stdin.write(frame_bytes(request))
        self._process.stdin.flush()
        return read_frame(self._process.stdout.read)

    def close(self):
        self._process.stdin.close()


def test_stdio_serves_one_lease_and_leaves_its_cache_to_the_next(start, library):
    identities, sent_bytes = [], []
    for server in ("9090", "9090", "9091"):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        agent = start("--stdio", name="board", env={"TUNEFARM_INSTANCE": server}, **pipes)
        transport = Counting(Pipes(agent.process))
        with closing(BoardClient(transport, "proxy:9000", "stock", 60)) as client:
            assert client.measure(request(library, "prints", size=100_000)).outcome == "ok"
            (worker,) = agent.children
        assert agent.process.wait(20) == 0 and not worker.is_running()
        assert agent.log == "noise\n"
        identities.append(client.board.identity)
        sent_bytes.append(transport.sent_bytes)
    assert identities[0] == identities[1] != identities[2]
    assert sent_bytes[1] < len(library) + 2000 < sent_bytes[0]
