import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.boards import stand_ins
from tests.rig import eventually, free_port
from tunefarm.boards.tvm_rpc.tracker import Grant, Queue, Server, request, summary
from tunefarm.core.address import Address
from tunefarm.core.errors import NoBoard

BOARD = Address("127.0.0.1", 9)


def test_summary_counts_free_boards_and_waiting_users(tracker):
    with stand_ins.registered(tracker.address, "count", BOARD), ThreadPoolExecutor() as threads:
        assert summary(tracker.address)["count"] == Queue(1, 0, (Server(BOARD),))
        assert request(tracker.address, "count", 5, threading.Event()) == Grant(BOARD, "count:0")
        stop = threading.Event()
        waiting = threads.submit(request, tracker.address, "count", 600, stop)
        eventually(lambda: summary(tracker.address)["count"] == Queue(0, 1, (Server(BOARD),)), "the queue")
        stop.set()
        assert waiting.result(30) is None
        eventually(lambda: summary(tracker.address)["count"].pending == 0, "the request to be forgotten")


def test_a_key_that_was_only_asked_for_is_not_listed(tracker):
    assert request(tracker.address, "misspelt", 0, threading.Event()) is None
    eventually(lambda: "misspelt" not in summary(tracker.address), "the key to go")


def test_no_tracker_gives_the_command_that_starts_one():
    port = free_port()
    with pytest.raises(NoBoard, match=f"connection refused.*`tunefarm tracker --host 127.0.0.1 --port {port}`"):
        summary(Address("127.0.0.1", port))


def answer(reply):
    def serve(sock):
        sock.sendall(stand_ins.read(sock, 4))
        stand_ins.read_sized(sock)
        sock.sendall(reply)

    return serve


@pytest.mark.parametrize(
    ("serve", "message"),
    [
        (stand_ins.say_nothing, "no answer in time"),
        (stand_ins.speak_http, "is not a TVM tracker"),
        (answer(b"\xff\xff\xff\x7f"), "is not a TVM tracker"),
        (answer(stand_ins.sized(b"\xff{")), "is not a TVM tracker"),
        (answer(stand_ins.sized(b"[0, {}]")), "is not a TVM tracker"),
        (answer(stand_ins.sized(b"[0, {}]")[:-2]), "connection was closed"),
    ],
)
def test_something_else_on_the_port_is_named(serve, message):
    with stand_ins.peer(serve) as address, pytest.raises(NoBoard, match=message):
        summary(address, timeout_s=0.5)
