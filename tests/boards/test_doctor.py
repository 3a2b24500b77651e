import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from tests.boards import stand_ins
from tests.rig import free_port
from tunefarm.boards.catalog.profiles import profile
from tunefarm.boards.session.client import BoardClient
from tunefarm.core.address import Address
from tunefarm.core.runner import Board, Expected, Sensors
from tunefarm.farm.builders import local
from tunefarm.farm.jobs.doctor import Doctor, advice
from tunefarm.sim import environment
from tunefarm.store.database import Database
from tunefarm.store.devices import note_board

NANO = Board("id", "nano-1", "192.168.1.31:9090", "agent", profile("jetson-nano"), is_host=False)


@pytest.fixture(scope="module")
def doctor():
    """Builds in this process, to spare the tests another import of TVM."""
    with pytest.MonkeyPatch.context() as patch, closing(Doctor(wait_s=30)) as made:
        patch.setattr(local, "LocalBuilders", lambda workers, timeout_s: ThreadPoolExecutor(workers))
        yield made


@pytest.fixture(scope="module")
def patient(shared_rig, tracker):
    shared_rig.agent("patient", tracker, env={"TUNEFARM_CPU_ONLY": "1"})
    shared_rig.wait_until_free(tracker, "patient")


def failure(findings):
    *passed, last = findings
    assert [finding.verdict for finding in passed] == ["ok"] * len(passed)
    assert last.verdict == "failed"
    return last.step, last.message


def test_no_tracker_is_the_only_finding(cli):
    (finding,) = json.loads(cli("doctor", "--tracker", f"127.0.0.1:{free_port()}", "--json", status=1).stdout)
    assert (finding["step"], finding["verdict"]) == ("tracker", "failed")
    assert "tunefarm tracker" in finding["message"]


def test_it_stops_at_the_first_step_that_fails(doctor, rig, tracker):
    step, message = failure(doctor.examine_farm(tracker.address, "absent"))
    assert step == "registration" and "tunefarm agent --key absent" in message
    with stand_ins.registered(tracker.address, "hidden", Address("127.0.0.1", free_port())):
        step, message = failure(doctor.examine_farm(tracker.address, "hidden"))
    assert step == "connection" and "tunefarm proxy" in message
    rig.agent("locked", tracker, token="another")
    rig.wait_until_free(tracker, "locked")
    step, message = failure(doctor.examine_farm(tracker.address, "locked"))
    assert step == "versions" and "TUNEFARM_TOKEN" in message


def zeros(request):
    return replace(request, expected=tuple(Expected(bytes(len(right.data))) for right in request.expected))


@pytest.mark.parametrize(
    ("spoil", "step"), [(zeros, "result"), (lambda request: replace(request, kernel="absent"), "launch")]
)
def test_a_bad_launch_is_told_from_a_wrong_result(doctor, patient, tracker, monkeypatch, spoil, step):
    measure = BoardClient.measure
    monkeypatch.setattr(BoardClient, "measure", lambda runner, request: measure(runner, spoil(request)))
    assert failure(doctor.examine_farm(tracker.address, "patient"))[0] == step


def test_a_simulated_nano_with_loose_clocks_in_its_5_watt_mode(doctor, rig, tracker, tmp_path):
    env = environment(profile("jetson-nano"), tmp_path)
    next(tmp_path.glob("root/sys/class/devfreq/*/min_freq")).write_text("76800000\n")
    (tmp_path / "root/var/lib/nvpmodel/status").write_text("pmode:0001 fmode:quiet\n")
    (tmp_path / "root/etc/nvpmodel.conf").write_text("< POWER_MODEL ID=0 NAME=MAXN >\n< POWER_MODEL ID=1 NAME=5W >\n")
    rig.agent("loose", tracker, env=env)
    rig.wait_until_free(tracker, "loose")
    findings = list(doctor.examine_farm(tracker.address, "loose"))
    assert [finding.step for finding in findings if finding.verdict == "ok"][-3:] == ["compile", "launch", "result"]
    notes = " ".join(finding.message for finding in findings if finding.verdict == "note")
    assert all(word in notes for word in ("jetson_clocks", "nvpmodel", "simulated"))


def test_advice_is_only_for_what_can_be_bettered():
    by_ptx = replace(NANO.device, gpu=replace(NANO.device.gpu, route="ptx"))
    assert advice(NANO, by_ptx, Sensors(temp_c=40, temp_limit_c=97, clocks_pinned=True)) == []
    assert "fan" in advice(NANO, by_ptx, Sensors(temp_c=92, temp_limit_c=97))[0]
    assert "`tunefarm toolchain install 10.2`" in advice(NANO, NANO.device, Sensors())[0]


def test_boards_needs_neither_a_tracker_nor_a_database(cli, tmp_path):
    shown = json.loads(cli("boards", "--json", "--tracker", f"127.0.0.1:{free_port()}", cwd=tmp_path).stdout)
    assert (shown["keys"], shown["boards"]) == ([], [])
    assert "tunefarm tracker" in shown["tracker_error"]
    assert not list(tmp_path.iterdir())


def test_boards_shows_the_tracker_and_the_store_as_plain_text(cli, tracker, tmp_path):
    with Database(tmp_path, "create") as database:
        note_board(database, None, "jetbot", NANO, "set aside", ("board", "[red]It went\x1b[2J off under load."))
    with stand_ins.registered(tracker.address, "jetbot", Address("127.0.0.1", 9)):
        lines = cli("boards", "--tracker", tracker.address, "--results", tmp_path).stdout.splitlines()
    assert ["jetbot", "1", "0", "127.0.0.1:9"] in [line.split() for line in lines]
    assert all(text in lines[-1] for text in ("nano-1", "sm_53", "set aside", r"[red]It went\x1b[2J off under load."))
