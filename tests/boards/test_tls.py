"""The link to an agent, against stand-ins on loopback that listen in or pose as a board."""

import socket
import ssl
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.boards import stand_ins
from tests.device.runtime.bundles import call
from tests.rig import eventually
from tunefarm.boards.session import agent_transport
from tunefarm.boards.session.connect import Place, connect
from tunefarm.boards.session.keys import host_context, with_keys
from tunefarm.boards.session.token import load_token
from tunefarm.boards.tvm_rpc.handshake import greet
from tunefarm.core.errors import Untrusted
from tunefarm.device.agent.serving import agent_context
from tunefarm.device.shared.settings import Settings
from tunefarm.sim.kernels import THIS_CPU
from tunefarm.target.cross_compiler import cached_shared

CPU_ONLY = {"TUNEFARM_CPU_ONLY": "1"}


@pytest.fixture(scope="module")
def agent(shared_rig, tracker):
    started = shared_rig.agent("real", tracker, env=CPU_ONLY)
    shared_rig.wait_until_free(tracker, "real")
    return started


def test_a_relay_that_ends_tls_itself_gets_nothing_from_either_side(agent):
    before, outcomes = agent.log, []
    own_keys = with_keys(Settings(), "the relay's own")

    def relay(near):
        with socket.create_connection(agent.address) as far:
            salt = greet(far, "", 60, time.monotonic() + 20).salt
            stand_ins.greet(near, f"server:real tunefarm/2 salt={salt}")
            outward = host_context("the relay's own", salt)
            outward.verify_mode = ssl.CERT_NONE
            with suppress(OSError), outward.wrap_socket(far) as secured:
                secured.recv(1)
        try:
            outcomes.append(agent_context(own_keys).wrap_socket(near, server_side=True).recv(1))
        except OSError as error:
            outcomes.append(error)

    with stand_ins.peer(relay) as address, pytest.raises(Untrusted, match="another token"):
        connect(Place(server=address), lease_s=60, wait_s=0)
    assert isinstance(eventually(lambda: outcomes, "the stand-in")[0], ssl.SSLError)
    assert "Leased" not in agent.log.removeprefix(before) and "did not prove the token" in agent.log


@pytest.mark.parametrize(
    ("greeting", "remedy"),
    [
        ("server:real", "stock TVM server.*--trust-stock-servers"),
        ("server:real tunefarm/1", "older than this tunefarm.*`tunefarm agent`"),
        ("server:real tunefarm/3", "newer than this tunefarm.*`tunefarm agent`"),
    ],
)
def test_a_peer_that_offers_a_weaker_way_is_sent_not_one_byte(greeting, remedy):
    heard = []

    def listen(sock):
        stand_ins.greet(sock, greeting)
        heard.append(sock.recv(1))

    with stand_ins.peer(listen) as address, pytest.raises(Untrusted, match=remedy):
        connect(Place(server=address), lease_s=60, wait_s=0)
    assert eventually(lambda: heard, "the stand-in")[0] == b""


def echo(sock):
    while data := sock.recv(4096):
        sock.sendall(data)


def drip(sock):
    sock.sendall(b"\x16\x03\x03\x40\x00")
    while True:
        sock.sendall(b"\0")
        time.sleep(0.05)


@pytest.mark.parametrize(("behave", "cause"), [(echo, "handshake failed"), (drip, "no answer in time")])
def test_a_peer_that_reflects_or_stalls_proves_nothing(monkeypatch, behave, cause):
    def serve(sock):
        stand_ins.greet(sock, f"server:real tunefarm/2 salt={with_keys(Settings(), load_token()).salt}")
        behave(sock)

    monkeypatch.setattr(agent_transport, "PROOF_TIMEOUT_S", 0.5 if behave is drip else 30)
    with stand_ins.peer(serve) as address, pytest.raises(Untrusted, match=f"did not prove the token.*{cause}"):
        connect(Place(server=address), lease_s=60, wait_s=0)


def test_a_colleagues_agent_serves_whoever_shares_the_token(rig, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("tunefarm.boards.session.keys.hardware_identity", lambda _: "another machine")
        agent = rig.agent("team", env=CPU_ONLY, token="what the team shares é")
    eventually(lambda: "Listening" in agent.log, rig.logs)
    monkeypatch.setenv("TUNEFARM_TOKEN", "what the team shares é")
    connect(Place(server=agent.address), lease_s=60, wait_s=30).close()


def test_clocks_that_are_decades_wrong_do_not_matter(rig, python36, tmp_path):
    def stopped_at(seconds):
        library = tmp_path / f"clock{seconds}.so"
        library.write_bytes(cached_shared(THIS_CPU, [Path(__file__).with_name("clock.c")], [f"-DSECONDS={seconds}"]))
        return {"LD_PRELOAD": str(library), "TZ": "UTC"}

    agent = rig.agent("stopped", python=python36, env=CPU_ONLY | stopped_at(7))
    eventually(lambda: "00:00:07 Listening" in agent.log, rig.logs)
    script = (
        "import time; from tunefarm.boards.session.connect import Address, Place, connect\n"
        f"connect(Place(server={agent.address!r}), lease_s=60, wait_s=30).close(); print(time.strftime('%Y'))"
    )
    assert call(sys.executable, "-c", script, env=stopped_at(4_102_444_800)).stdout == "2100\n"
