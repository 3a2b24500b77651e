import os
import signal
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from tests.boards import stand_ins
from tests.rig import eventually, free_port
from tests.rig.farm import queue_of
from tunefarm.boards.session import connect as connecting
from tunefarm.boards.session.connect import Place, connect, open_session, wait_for_board
from tunefarm.boards.tvm_rpc import stock_server, uploader
from tunefarm.core.address import Address
from tunefarm.core.errors import BoardLost, BoardRefused, InputError, NoBoard, TunefarmError


def once(place, wait_s=0):
    return connect(replace(place, seeded_only=True), lease_s=60, wait_s=wait_s)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connecting, "ANSWER_S", 0.5)
    monkeypatch.setattr(stock_server, "ANSWER_S", 1.0)


@pytest.fixture(scope="module")
def solitary(shared_rig):
    return shared_rig.stock_server("solitary", relayed=True)


def test_a_missing_key_names_the_commands_and_the_keys_that_exist(tracker):
    with stand_ins.registered(tracker.address, "jetbot", Address("127.0.0.1", 9)), pytest.raises(NoBoard) as raised:
        once(Place("jetbto", tracker.address))
    assert "No board of key jetbto" in str(raised.value)
    assert "jetbot" in str(raised.value)
    assert f"`TVM_TRACKER_PORT={tracker.address.port} tunefarm agent --key jetbto -o agent.py`" in str(raised.value)
    assert f"`python -m tvm.exec.rpc_server --key jetbto --tracker {tracker.address}`" in str(raised.value)


@pytest.mark.parametrize("key", [None, "", "two words", "line\n"])
def test_a_key_that_the_handshake_cannot_carry_is_refused(key):
    with pytest.raises(InputError):
        Place(key)


def test_an_unreachable_board_is_named_and_the_next_one_serves(rig, tracker):
    nowhere = Address("127.0.0.1", free_port())
    with stand_ins.registered(tracker.address, "mixed", nowhere, grants=2):
        with pytest.raises(BoardRefused, match=r"cannot be reached.*`tunefarm proxy`.*--custom-addr") as raised:
            once(Place("mixed", tracker.address))
        assert raised.value.address == str(nowhere)
        agent = rig.agent("mixed", tracker)
        rig.wait_until_free(tracker, "mixed", 2)
        said = []
        with closing(wait_for_board(Place("mixed", tracker.address), lease_s=60, say=said.append)) as runner:
            assert runner.board.address == str(agent.address)
        assert len(said) == 1


def test_waiting_ends_when_the_only_board_is_refused(rig, tracker):
    rig.agent("foreign", tracker, token="another")
    with pytest.raises(BoardRefused, match="token"):
        wait_for_board(Place("foreign", tracker.address), lease_s=60, say=lambda message: None)


def answer_in_the_old_encoding(sock):
    """Before 0.21, `return None` was: code 4, one value, type code 4, and no payload."""
    stand_ins.greet(sock)
    while header := stand_ins.read(sock, 8):
        stand_ins.read(sock, struct.unpack("<Q", header)[0])
        sock.sendall(struct.pack("<Qiii", 12, 4, 1, 4))


def hang(sock):
    stand_ins.greet(sock)
    stand_ins.say_nothing(sock)


def hang_up(sock):
    stand_ins.greet(sock)
    sock.recv(4096)


@pytest.mark.parametrize("serve", [answer_in_the_old_encoding, hang, hang_up])
def test_an_old_tvm_is_named(impatient, serve):
    with stand_ins.peer(serve) as address, pytest.raises(BoardRefused, match=r"old TVM.*apache-tvm==0\.") as raised:
        once(Place(server=address))
    assert raised.value.address == str(address)


def test_a_board_that_does_not_greet_is_named(impatient, tracker):
    with stand_ins.peer(stand_ins.say_nothing) as address, stand_ins.registered(tracker.address, "mute", address):
        with pytest.raises(BoardRefused, match=r"listener has died.*restart") as raised:
            once(Place("mute", tracker.address))
        assert raised.value.address == str(address)


def test_the_handshake_carries_the_lease():
    keys = []
    with stand_ins.peer(lambda sock: keys.append(stand_ins.greet(sock))) as address:
        open_session(Place("k", server=address), lease_s=90, wait_s=5, stop=threading.Event()).sock.close()
        assert eventually(lambda: keys, "the key") == [b"client:k -timeout=90"]


def test_a_server_address_that_is_no_board_is_explained(tracker):
    with pytest.raises(NoBoard, match=r"connection refused.*rpc_server"):
        once(Place(server=Address("127.0.0.1", free_port())))
    with stand_ins.peer(stand_ins.speak_http) as address, pytest.raises(BoardRefused, match="Check the port"):
        once(Place(server=address))
    with pytest.raises(BoardRefused, match="for a tracker's, use --tracker"):
        once(Place(server=tracker.address))


@pytest.mark.parametrize("kind", ["agent", "stock_server"])
def test_a_server_address_needs_no_tracker(rig, kind):
    board = getattr(rig, kind)("solo")
    with closing(
        wait_for_board(Place("solo", server=board.address, seeded_only=True), lease_s=60, say=print)
    ) as runner:
        assert runner.board.kind == kind.removesuffix("_server")
    if kind == "stock_server":
        with pytest.raises(BoardRefused, match="Add the --key"):
            once(Place(server=board.address), 30)


def test_stop_ends_a_wait_in_the_queue_and_one_on_a_silent_peer(tracker):
    stop = threading.Event()
    with stand_ins.peer(stand_ins.say_nothing) as silent, ThreadPoolExecutor() as threads:
        places = [Place("never", tracker.address), Place(server=silent)]
        waits = [threads.submit(connect, place, lease_s=60, wait_s=120, stop=stop) for place in places]
        eventually(lambda: queue_of(tracker, "never").pending, "the request")
        stop.set()
        assert all("Stopped" in str(wait.exception(30)) for wait in waits)
    eventually(lambda: not queue_of(tracker, "never").pending, "the request to be withdrawn")


def test_a_tracker_that_starts_late_or_restarts_is_waited_for(rig):
    tracker = rig.tracker()
    tracker.kill()
    said = []
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(wait_for_board, Place("late", tracker.address), lease_s=60, say=said.append)
        rig.agent("late", tracker)
        eventually(lambda: said, "a message")
        tracker.start()
        waiting.result(60).close()
    assert "`tunefarm tracker" in said[0]
    assert len(said) == len(set(said))
    tracker.restart()
    wait_for_board(Place("late", tracker.address), lease_s=60, say=print).close()


def test_two_stock_servers_on_one_machine_are_two_boards(rig, tracker):
    rig.stock_server("pair", tracker), rig.stock_server("pair", tracker)
    rig.wait_until_free(tracker, "pair", 2)
    place = Place("pair", tracker.address)
    with closing(once(place)) as first, closing(once(place)) as second:
        assert first.board.identity != second.board.identity
        with pytest.raises(NoBoard, match="is in use"):
            once(place)


@pytest.mark.parametrize("calls_before", [0, 3, 5, 12])
def test_a_stock_server_outlives_a_host_that_gives_up_during_the_upload(solitary, monkeypatch, calls_before):
    call = stock_server._call

    def stalling(sock, address, packet, answers):
        if answers == calls_before:
            solitary.link.stall()
            monkeypatch.setattr(stock_server, "ANSWER_S", 0.2)
        return call(sock, address, packet, answers)

    place = Place("solitary", server=solitary.link.relays[0].address)
    monkeypatch.setattr(stock_server, "_call", stalling)
    with pytest.raises((BoardLost, BoardRefused), match="no answer in time"):
        once(place, 60)
    monkeypatch.undo()
    solitary.link.resume()
    once(place, 60).close()
    assert solitary.running


def test_tvms_own_commands_serve_and_their_dead_listener_is_named(rig, impatient):
    tracker = rig.tracker(official=True)
    server = rig.stock_server("cpu", tracker, official=True)
    place = Place("cpu", tracker.address)
    rig.wait_until_free(tracker, "cpu")
    with pytest.MonkeyPatch.context() as patient:
        patient.setattr(connecting, "ANSWER_S", 30)
        patient.setattr(stock_server, "ANSWER_S", 30)
        with closing(once(place, 30)) as runner:
            assert runner.board.device.cpu.cores == len(os.sched_getaffinity(0))
            agent = next(process for process in server.family() if "--stdio" in process.cmdline())
            # As when another user's kernel crashes inside the server's own session.
            agent.parent().send_signal(signal.SIGKILL)
            assert not psutil.wait_procs([agent], 30)[1] or agent.status() == psutil.STATUS_ZOMBIE
    eventually(lambda: "exited unsuccessfully" in server.log, rig.logs)
    with pytest.raises((NoBoard, BoardRefused), match=r"stops listening for good.*restart"):
        once(place)
    with pytest.raises(NoBoard, match="stops listening for good"):
        once(Place("cpu", server=server.address))


def elf_header(machine):
    return (
        b"\x7fELF\x02\x01\x01" + bytes(9) + struct.pack("<HHIQQQIHHHHHH", 3, machine, 1, 0, 0, 0, 0, 64, 0, 0, 0, 0, 0)
    )


def test_the_bridge_is_built_for_the_machine_that_the_probe_finds():
    machine = uploader.machine_of(elf_header(183))
    assert uploader.machine_of(uploader.bridge_library(machine)) == machine == "aarch64"


@pytest.mark.parametrize(("program", "named"), [(elf_header(243), "RISCV"), (b"\xca\xfe\xba\xbe" * 20, "not Linux")])
def test_an_unknown_machine_is_named(program, named):
    with pytest.raises(TunefarmError, match=named):
        uploader.machine_of(program)
