"""The agent under a real Python 3.6, with TVM's tracker and proxy."""

import threading
import time
from contextlib import closing

import pytest

from tests.device.agent.rig import TOKEN, request, until
from tests.rig.farm import Rig, queue_of
from tunefarm.boards.session.connect import Place, connect
from tunefarm.boards.tvm_rpc import tracker as tracker_client
from tunefarm.boards.tvm_rpc.handshake import KeyMismatch, greet
from tunefarm.core.address import Address
from tunefarm.device.agent.registration import MAX_BACKOFF_S, Backoff


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFARM_TOKEN", TOKEN)
    with Rig(tmp_path / "rig") as started:
        yield started


def lease(tracker):
    return closing(connect(Place("bench", tracker.address), lease_s=60, wait_s=30))


def test_the_agent_stays_on_offer_whatever_tracker_and_hosts_do(rig, start, python36, library, free_port):
    port = free_port()
    agent = start("--tracker", f"127.0.0.1:{port}", python=python36)
    until(lambda: "does not answer" in agent.log)
    tracker = rig.tracker(port=port)
    with lease(tracker) as runner:
        assert runner.measure(request(library, "good")).outcome == "ok"
        queue = queue_of(tracker, "bench")
        assert (queue.free, len(queue.servers)) == (0, 1)
        identity = runner.board.identity

    unused = tracker_client.request(tracker.address, "bench", 30, threading.Event())
    rig.wait_until_free(tracker, "bench")
    with agent.dial() as sock, pytest.raises(KeyMismatch):
        greet(sock, unused.match_key, 60, time.monotonic() + 20)

    with closing(connect(Place(server=Address("127.0.0.1", agent.port)), lease_s=60, wait_s=30)):
        until(lambda: queue_of(tracker, "bench").free == 0)
    with lease(tracker):
        tracker.restart()
    with lease(tracker) as runner:
        assert runner.board.identity == identity
    rig.wait_until_free(tracker, "bench")
    assert queue_of(tracker, "bench").free == 1
    assert "Listening on 127.0.0.1:" in agent.log


def test_the_agent_serves_through_a_proxy_that_restarts(rig, start, python36, library):
    tracker = rig.tracker()
    proxy = rig.proxy(tracker)
    agent = start("--proxy", proxy.address, python=python36)
    for restart in (False, True, False):
        rig.wait_until_free(tracker, "bench")
        with lease(tracker) as runner:
            assert runner.board.kind == "agent"
            assert runner.measure(request(library, "good", size=500_000)).outcome == "ok"
            if restart:
                proxy.restart()
    assert "Listening" not in agent.log


def test_backoff_doubles_to_a_limit_and_says_each_trouble_once():
    said = []
    backoff = Backoff(said.append)
    assert [backoff.failed("refused") for _ in range(7)] == [0.25, 0.5, 1, 2, 4, MAX_BACKOFF_S, MAX_BACKOFF_S]
    backoff.failed("timed out")
    backoff.succeeded()
    assert backoff.failed("timed out") == 0.25
    assert said == ["refused", "timed out", "timed out"]
