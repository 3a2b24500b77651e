import json
import os
import signal
import socket
import sys
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from tests.boards import stand_ins
from tests.rig import eventually, free_port
from tests.rig.farm import queue_of
from tests.rig.processes import alive
from tunefarm.boards.session.connect import THIS_MACHINE, Place, connect
from tunefarm.boards.tvm_rpc.handshake import receive, receive_sized, sized
from tunefarm.boards.tvm_rpc.services import start_proxy
from tunefarm.boards.tvm_rpc.tracker import Queue, Server, request, summary
from tunefarm.core.address import Address
from tunefarm.device.agent.registration import TRACKER_PENDING_KEYS, TRACKER_PUT, TRACKER_UPDATE_INFO

TUNEFARM = (sys.executable, "-m", "tunefarm")


def listening(processes):
    return {
        tuple(connection.laddr)
        for process in processes
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


def serving(processes, role):
    return next(process for process in processes if process.cmdline()[1:2] == ["-P"] and role in process.cmdline())


@pytest.mark.parametrize(("role", "ending"), [("tracker", signal.SIGKILL), ("proxy", signal.SIGTERM)])
def test_command_listens_on_one_loopback_port_restarts_its_child_and_leaves_none(rig, tracker, role, ending):
    port = free_port()
    flags = ["--tracker", tracker.address] if role == "proxy" else []
    command = rig.process(role, [*TUNEFARM, role, "--port", port, *flags], address=Address("127.0.0.1", port))
    eventually(lambda: "listens at" in command.log, rig.logs)
    eventually(lambda: any(process.cmdline()[1:2] == ["-P"] for process in command.family()), "its child")
    serving(command.family(), role).kill()
    eventually(lambda: "is being restarted" in command.log, rig.logs)
    if role == "tracker":
        eventually(lambda: queue_of(command, ""), "the tracker to answer again")
    else:
        rig.agent("hosted", proxy=command)
        rig.wait_until_free(tracker, "hosted")
    family = command.family()
    assert listening(family) == {("127.0.0.1", port)}
    os.kill(command.pid, ending)
    eventually(lambda: not alive(family), "the children to end")
    assert "Traceback" not in command.log


def test_a_proxy_whose_tracker_is_something_else_says_so():
    said = []
    with stand_ins.peer(stand_ins.speak_http) as other, start_proxy(Address("127.0.0.1", 0), other, said.append):
        assert f"cannot use the tracker at {other}" in eventually(lambda: said, "a message")[0]


def test_a_taken_port_is_refused(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "the port is taken" in cli("tracker", "--port", taken.getsockname()[1], status=1).stderr


def test_a_board_behind_the_proxy_outlasts_tracker_restarts_and_an_unused_grant(rig):
    tracker = rig.tracker()
    proxy = rig.proxy(tracker)
    agent = rig.agent("nat", proxy=proxy)
    listed = {"nat": Queue(1, 0, (Server(proxy.address, proxied=True),))}
    for _ in range(2):
        rig.wait_until_free(tracker, "nat")
        assert summary(tracker.address) == listed
        tracker.restart()
    rig.wait_until_free(tracker, "nat")
    assert request(tracker.address, "nat", 5, threading.Event())
    rig.wait_until_free(tracker, "nat")
    assert summary(tracker.address) == listed
    with closing(connect(Place("nat", tracker.address), lease_s=60, wait_s=30)):
        tracker.restart()
        busy = Queue(0, 0, listed["nat"].servers)
        eventually(lambda: queue_of(tracker, "nat") == busy, "the busy board to be listed again")
    rig.wait_until_free(tracker, "nat")
    agent.kill()
    eventually(lambda: not queue_of(tracker, "nat").free, "the dead board to be unlisted")


def test_the_proxy_names_and_counts_each_board_before_it_offers_it(rig):
    heard = []

    def keep_track(sock):
        deadline = time.monotonic() + 60
        sock.sendall(receive(sock, 4, deadline))
        while True:
            code, *arguments = json.loads(receive_sized(sock, 4096, deadline))
            heard.append((code, arguments))
            sock.sendall(sized(b"[]" if code == TRACKER_PENDING_KEYS else b"0"))

    def offers():
        """What the tracker knew of the proxy as each board was first offered."""
        known, found = {}, {}
        for code, arguments in list(heard):
            if code == TRACKER_UPDATE_INFO:
                known.update(arguments[0])
            elif code == TRACKER_PUT:
                found.setdefault(arguments[0], (known.get("key"), known.get("boards")))
        return found

    with stand_ins.peer(keep_track) as tracker:
        proxy = rig.proxy(SimpleNamespace(address=tracker))
        for key in ("first", "second"):
            rig.agent(key, proxy=proxy)
            eventually(lambda key=key: key in offers(), rig.logs)
    assert offers() == {
        "first": ("server:proxy[first]", {"first": 1}),
        "second": ("server:proxy[first,second]", {"first": 1, "second": 1}),
    }


def test_this_machines_agent_ends_with_its_lease_and_keeps_its_identity():
    before = set(psutil.Process().children(recursive=True))
    with closing(connect(THIS_MACHINE, lease_s=60, wait_s=0)) as first:
        family = set(psutil.Process().children(recursive=True)) - before
        assert family and first.board.is_host and first.board.trusted
    assert not alive(family)
    with closing(connect(THIS_MACHINE, lease_s=60, wait_s=0)) as again:
        assert again.board.identity == first.board.identity


def test_this_machines_agent_ends_when_its_owner_is_killed(rig):
    script = (
        "import time; from tunefarm.boards.session.connect import THIS_MACHINE, connect\n"
        "runner = connect(THIS_MACHINE, lease_s=600, wait_s=60); print('leased', flush=True); time.sleep(600)"
    )
    owner = rig.process("owner", [sys.executable, "-c", script])
    eventually(lambda: "leased" in owner.log, rig.logs)
    family = owner.family()
    assert any("--stdio" in process.cmdline() for process in family)
    os.kill(owner.pid, signal.SIGKILL)
    eventually(lambda: not alive(family), lambda: [process.cmdline() for process in alive(family)])
