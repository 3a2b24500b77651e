"""`tunefarm sim`, and the board that the agent sees in it."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.compiler.cuda.cases import HERE
from tunefarm.boards.catalog.jetsons import JETSONS, jetpack_of, recognise
from tunefarm.boards.catalog.profiles import disagreements, profile
from tunefarm.boards.session.connect import Place, wait_for_board
from tunefarm.boards.tvm_rpc.services import start_proxy, start_tracker
from tunefarm.core.address import Address
from tunefarm.core.errors import InputError
from tunefarm.device.agent.sensors import SensorFiles
from tunefarm.device.shared.facts import board_facts
from tunefarm.sim import environment

ANY_PORT = Address("127.0.0.1", 0)


@pytest.mark.parametrize("name", [f"{jetson.name}@{major}" for jetson in JETSONS for major in jetson.jetpacks])
def test_the_agent_recognises_each_simulated_board_and_reads_its_sensors(tmp_path, name):
    environment(profile(name), tmp_path)
    facts, reading = board_facts(tmp_path / "root"), SensorFiles(tmp_path / "root").read()
    assert f"{recognise(facts['compatible']).name}@{jetpack_of(facts['l4t']).split()[0]}" == name
    assert None not in reading and reading.clocks_pinned and reading.temp_c < reading.temp_limit_c - 20


def test_a_board_with_no_gpu_cannot_be_simulated(tmp_path):
    with pytest.raises(InputError, match="no GPU to simulate"):
        environment(replace(HERE, model="Raspberry Pi"), tmp_path)


@pytest.fixture(scope="module")
def farm():
    with start_tracker(ANY_PORT) as tracker, start_proxy(ANY_PORT, tracker.address) as proxy:
        yield {"tracker": tracker.address, "proxy": proxy.address}


@pytest.mark.timeout(180)
@pytest.mark.parametrize(("way", "name"), [("tracker", "jetson-nano"), ("proxy", "jetson-orin-nano")])
def test_it_joins_the_farm_as_that_board_marked_simulated(farm, python36, way, name):
    arguments = ["sim", "--board", name, "--key", way, f"--{way}", farm[way], "--python", python36]
    with subprocess.Popen([sys.executable, "-m", "tunefarm", *map(str, arguments)], stdout=subprocess.PIPE) as process:
        try:
            runner = wait_for_board(Place(way, farm["tracker"]), lease_s=60, say=sys.stderr.write)
            board = runner.board
            runner.close()
            assert os.path.samefile(f"/proc/{process.pid}/exe", python36)
        finally:
            process.terminate()
        assert b"timings say nothing" in process.communicate(timeout=30)[0]
    assert process.returncode == 0
    assert board.device.simulated and board.device.gpu == profile(name).gpu
    assert not disagreements(name, board.device) and not board.notes


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--board", "nano"], "jetson-nano"),
        (["--python", "python2.1"], "not a program"),
        (["--proxy", "somewhere"], "HOST:PORT"),
        (["--key", "two words"], "cannot be a key"),
    ],
)
def test_bad_input(cli, farm, arguments, said):
    assert said in cli("sim", "--key", "k", "--tracker", farm["tracker"], *arguments, status=2).stderr


def test_a_command_runs_as_on_the_board_and_keeps_its_output_and_status(cli):
    done = cli(
        "sim", "--board", "jetson-tx2", "--", "sh", "-c", 'cat "$TUNEFARM_SYSROOT/etc/hostname"; exit 7', status=7
    )
    assert done.stdout == "sim-tx2\n"
    assert "not a program" in cli("sim", "--", "run.py", status=2).stderr
    assert "no agent is started" in cli("sim", "--key", "k", "--", "true", status=2).stderr
    assert "Give --key" in cli("sim", status=2).stderr
