"""The documented set-up, with its default flags, between a host and a board that share nothing but a cable."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.rig import eventually

HOST, BOARD = "192.168.1.20", "192.168.1.31"
MANUAL = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("jetson.md", "farm.md"))


class Machine:
    """A network namespace that lasts as long as the process that holds it."""

    def __init__(self, rig, name):
        self._rig, self._name = rig, name
        self.pid = rig.process(name, ["unshare", "--net", "sleep", "infinity"]).pid
        eventually(lambda: Path(f"/proc/{self.pid}/comm").read_text() == "sleep\n", rig.logs)
        self.run("ip link set lo up")

    def _command(self, line):
        programs = {"tunefarm": [sys.executable, "-m", "tunefarm"], "python3": [sys.executable, "-S"]}
        program, *words = shlex.split(line)
        enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net", f"--wd={self._rig.folder}"]
        return [*enter, *programs.get(program, [program]), *words]

    def run(self, line):
        done = subprocess.run(self._command(line), capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr + self._rig.logs()
        return done.stdout

    def start(self, line):
        return self._rig.process(self._name, self._command(line), env={"TUNEFARM_CPU_ONLY": "1"})


def documented(line):
    assert line in MANUAL
    return line


@pytest.fixture
def machines(rig):
    if os.geteuid() or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("needs root, ip, unshare and nsenter to make network namespaces")
    if subprocess.run(["unshare", "--net", "true"], check=False).returncode:
        pytest.skip("network namespaces cannot be made here")
    host, board = Machine(rig, "host"), Machine(rig, "board")
    host.run(f"ip link add eth0 type veth peer name eth0 netns {board.pid}")
    for machine, address in ((host, HOST), (board, BOARD)):
        machine.run(f"ip address add {address}/24 dev eth0")
        machine.run("ip link set eth0 up")
    return host, board


def test_the_set_up_steps_connect_a_host_and_an_agent(rig, machines):
    host, board = machines
    printed = host.run(documented("tunefarm agent --key jetbot -o agent.py"))
    assert "tunefarm tracker --host 0.0.0.0" in printed
    host.start(documented("tunefarm tracker --host 0.0.0.0"))
    agent = board.start(documented("python3 agent.py"))
    eventually(lambda: "Registered" in agent.log, rig.logs)
    report = host.run(documented("tunefarm doctor --key jetbot"))
    steps = [line.split()[1] for line in report.splitlines() if line.startswith("ok")]
    assert steps == ["tracker", "registration", "connection", "versions", "compile", "launch", "result"]
    assert f"{BOARD}:9090 answers as the tunefarm agent" in report
    agent.kill()

    host.start(documented("tunefarm proxy --host 0.0.0.0"))
    host.run(documented(f"tunefarm agent --key jetbot --proxy {HOST}:9090 -o agent.py"))
    board.start("python3 agent.py")
    keys = eventually(lambda: json.loads(host.run("tunefarm boards --json"))["keys"], rig.logs)
    assert [(key["key"], key["free"], key["servers"][0]["proxied"]) for key in keys] == [("jetbot", 1, True)]

    # The proxy has registered as 127.0.0.1, and a user on another machine must still reach it.
    script = (
        "from tunefarm.boards.session.connect import *\n"
        f"print(connect(Place('jetbot', Address({HOST!r}, 9190)), lease_s=60, wait_s=30).board.address)"
    )
    assert board.run(shlex.join([sys.executable, "-c", script])) == f"{HOST}:9090\n"
