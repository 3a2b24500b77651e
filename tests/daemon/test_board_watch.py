import socket

from benchmarks.synthetic_history import DEVICE
from tests.cli.harness import queue_job
from tests.rig.farm import Rig
from tests.rig.processes import eventually, free_port
from tunefarm.core.runner import Board
from tunefarm.daemon.board_watch import BoardWatch
from tunefarm.store.devices import list_boards, note_board
from tunefarm.store.tidying import remove_job


def board_at(address):
    return Board("one", "one", str(address), "agent", DEVICE, False)


def test_a_board_that_no_job_holds_shows_its_true_state(database, here):
    watch = BoardWatch(database, None)

    def becomes(state):
        eventually(lambda: watch.check() or list_boards(database)[0].state == state, state, 30)

    with Rig(here / "rig") as rig:
        tracker = rig.tracker()
        agent = rig.agent("k", tracker)
        job = queue_job(database, tracker=str(tracker.address))
        rig.wait_until_free(tracker, "k")
        for stored, address in (("lost", f"127.0.0.1:{free_port()}"), ("lost", agent.address)):
            note_board(database, job.id, "k", board_at(address), stored)
            becomes("idle")
        remove_job(database, job)
        agent.kill()
        becomes("gone")
        agent.start()
        becomes("idle")
        tracker.kill()
        becomes("gone")


def test_boards_looks_for_a_board_without_a_tracker_or_a_daemon(database, run):
    def state():
        return run("boards", "--json", "--tracker", f"127.0.0.1:{free_port()}").json["boards"][0]["state"]

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        job = queue_job(database, key=None, tracker=None, server_address=address)
        note_board(database, job.id, None, board_at(address), "lost")
        assert state() == "idle"
        note_board(database, job.id, None, board_at(address), "working")
    assert state() == "gone"
