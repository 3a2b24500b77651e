"""The agent's guards, tried on agents that these tests start."""

import os
import ssl
import struct
import time
import uuid
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.device.agent.rig import TOKEN, request, until
from tunefarm.boards.session.keys import with_keys
from tunefarm.core.errors import BoardLost, BoardRefused
from tunefarm.device.agent.callers import MOST_CALLERS
from tunefarm.device.agent.registration import RPC_MAGIC, pack_int, pack_text
from tunefarm.device.shared.settings import Settings
from tunefarm.device.shared.tls import pinned_context
from tunefarm.device.shared.wire import (
    LAST,
    PIECE_BYTES,
    Hangup,
    add_piece,
    frame_bytes,
    pack_message,
    split_message,
    unpack_message,
)


def rest_of(sock):
    """All that arrives until the agent closes the connection."""
    data = b""
    with sock, suppress(ConnectionResetError):
        while chunk := sock.recv(4096):
            data += chunk
    return data


@pytest.mark.parametrize("size", [0, 1, PIECE_BYTES - 20, PIECE_BYTES, 3 * PIECE_BYTES + 1])
def test_a_message_survives_being_cut_into_frames(size):
    blob = bytes(index % 251 for index in range(size))
    joined = bytearray()
    ends = [add_piece(joined, frame) for frame in split_message(pack_message({"a": "é"}, [blob, b"z"]))]
    assert ends == [False] * (len(ends) - 1) + [True]
    assert unpack_message(joined) == ({"a": "é"}, [blob, b"z"])


@given(st.integers(0, 200), st.binary(min_size=1, max_size=3))
def test_a_damaged_message_is_a_hangup_or_a_message(position, noise):
    data = pack_message({"request": "put", "needed": []}, [b"abc", b"de"])
    position %= len(data)
    with suppress(Hangup):
        message = unpack_message(data[:position] + noise + data[position + 1 :])
        assert isinstance(message.fields, dict)
    with pytest.raises(Hangup):
        unpack_message(data[:position])


def test_nothing_is_run_or_kept_without_the_token(agent):
    with pytest.raises(BoardRefused, match=r"another token.*TUNEFARM_TOKEN.*tunefarm agent"):
        agent.transport(token="another")
    put = frame_bytes(LAST + pack_message({"request": "put", "needed": []}, [b"code"]))
    sock, _ = agent.greeted()
    sock.sendall(put)
    rest_of(sock)

    # Neither a client with no key gets in, nor one with all that another board's file holds.
    stolen = with_keys(Settings(), TOKEN)
    keyless = ssl.create_default_context(cadata=stolen.certificate)
    keyless.check_hostname = False
    keyless.verify_flags = ssl.VERIFY_DEFAULT
    for context in (keyless, pinned_context(False, stolen.private_key, stolen.certificate, stolen.certificate)):
        with context.wrap_socket(agent.greeted()[0]) as secured, suppress(OSError):
            secured.sendall(put)
            assert secured.recv(1) == b""
    until(lambda: agent.log.count("did not prove the token") == 4)
    assert "Leased" not in agent.log
    assert not agent.children and [path.name for path in agent.files] == ["lock"]


def test_a_bad_handshake_closes_the_connection_and_harms_nothing(agent, library):
    magic = pack_int(RPC_MAGIC)
    for data in [
        b"GET / HTTP/1.1\r\n\r\n",
        magic + pack_int(-1),
        magic + pack_int(2**31 - 1),
        magic + pack_text(""),
        magic + pack_text("client:bench -timeout=soon"),
    ]:
        sock = agent.dial()
        sock.sendall(data)
        assert rest_of(sock) == b""
    agent.dial().close()
    with agent.dial() as mute, closing(agent.client()) as client:
        assert rest_of(mute) == b""
        assert client.measure(request(library, "good")).outcome == "ok"
    assert agent.log.count("Turned") == 5


def test_a_bad_frame_closes_the_connection_and_harms_nothing(agent, library):
    for data in [
        struct.pack("<Q", 2**63),
        struct.pack("<Q", PIECE_BYTES + 2),
        frame_bytes(b""),
        frame_bytes(b"\x07"),
        frame_bytes(LAST + b"\xff" * 40),
        frame_bytes(LAST + struct.pack("<I", 100_000) + b"[" * 100_000),
        frame_bytes(LAST + pack_message({"request": "reboot"})),
        frame_bytes(LAST + pack_message({"request": "measure"})),
        frame_bytes(LAST + pack_message({"request": "open", "runtime": "../lock"})),
    ]:
        sock = agent.secured()
        sock.sendall(data)
        assert rest_of(sock) == b""
    with closing(agent.client()) as client:
        assert client.measure(request(library, "good")).outcome == "ok"
    assert "Traceback" not in agent.log


def test_an_idle_host_keeps_the_board_and_a_silent_one_loses_it(start, library):
    agent = start("--silence-limit", 2)
    with closing(agent.client()) as client:
        time.sleep(2.5)
        assert client.measure(request(library, "good")).outcome == "ok"
    with closing(agent.transport()):
        until(lambda: "silent for 2 s" in agent.log)
        agent.client().close()


def test_a_host_that_goes_silent_in_mid_trial_loses_the_board_and_its_kernel(start, library):
    agent = start("--silence-limit", 2)
    transport = agent.transport()
    with closing(agent.client(transport=transport)) as client:
        assert client.measure(request(library, "good")).outcome == "ok"
        exchange = transport.exchange

        def last_words(frame, timeout_s):
            exchange(frame, timeout_s)
            if b"hangs" in frame:
                until(lambda: "silent for 2 s" in agent.log)
            return b"\x01"

        transport.exchange = last_words
        with pytest.raises(BoardLost):
            client.measure(request(library, "hangs", timeout_s=300))
    assert not agent.children


def test_the_lease_ends_on_time_even_in_mid_trial(agent, library):
    agent.client().close()
    with closing(agent.client(lease_s=2)) as client:
        assert 0 < client.lease_left_s() < 2
        with pytest.raises(BoardLost):
            client.measure(request(library, "hangs", timeout_s=300))
    until(lambda: "its time ran out" in agent.log)
    assert not agent.children


def test_two_agents_on_one_machine_differ_and_each_survives_a_restart(start):
    key = uuid.uuid4().hex

    def board(agent):
        with closing(agent.client()) as client:
            return client.board

    first = start("--key", key)
    one = board(first)
    two = board(start("--key", key, preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])))
    first.stop()
    assert board(start("--key", key)).identity == one.identity != two.identity
    assert one.is_host and not one.device.simulated
    assert (one.device.cpu.cores, two.device.cpu.cores) == (len(os.sched_getaffinity(0)), 1)


def test_peers_that_stall_at_any_step_do_not_keep_a_host_waiting(agent, library):
    """Taken one at a time, they would hold the agent for over ten minutes, and the host gives up after 20 s."""
    idle = [agent.dial() for _ in range(MOST_CALLERS + 8)]
    for sock in idle[-4:]:
        sock.sendall(pack_int(RPC_MAGIC)[:3])
    idle += [agent.greeted()[0] for _ in range(4)]
    for sock in idle[-2:]:
        sock.sendall(b"\x16\x03\x01\x01\x00\x01")  # The start of TLS's first record.
    with closing(agent.client()) as client:
        assert client.measure(request(library, "good")).outcome == "ok"
    for sock in idle:
        sock.close()
