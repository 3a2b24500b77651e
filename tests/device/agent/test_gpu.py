"""Trials on a GPU: the simulator's, and real ones for those who have them."""

import os
from contextlib import closing
from dataclasses import replace

import pytest

from tests.compiler.cuda.cases import elementwise
from tests.device.agent.rig import request
from tunefarm.boards.catalog.profiles import disagreements, profile
from tunefarm.boards.session.connect import Place, wait_for_board
from tunefarm.compiler.binary.codegen import compile_kernel
from tunefarm.compiler.binary.link import link_library
from tunefarm.core.config import tracker_address
from tunefarm.sim import environment

SIZE = 1024
# Read now, before the suite hides the user's settings from the tests.
JETSON_KEY = os.environ.get("TUNEFARM_TEST_JETSON_KEY")
OWN_SETTINGS = {
    name: os.environ.get(name, "")
    for name in ("XDG_CONFIG_HOME", "TUNEFARM_TOKEN", "TVM_TRACKER_HOST", "TVM_TRACKER_PORT")
}


def check_trials_on_the_gpu(runner):
    device = runner.board.device
    assert device.gpu, runner.board.notes
    code = compile_kernel(elementwise(lambda data: data * 2.0, (SIZE,)), "twice", device)

    def measure(body=None):
        source = code.device.code
        if body is not None:
            source = source[: source.rindex(b"{") + 1] + body + b"}"
        library = link_library([replace(code, device=replace(code.device, code=source))], device.cpu)
        return runner.measure(request(library, "twice", size=SIZE))

    good = measure()
    assert (good.outcome, len(good.samples_ms)) == ("ok", 2), good.error
    assert good.phases_s["compile"] > 0
    assert measure(b"").outcome == "wrong_result"
    broken = measure(b"no_such_name = 1;")
    assert broken.outcome == "build_error" and "no_such_name" in broken.error
    illegal = measure(b"*(volatile float*)8 = 1;")
    assert illegal.outcome == "run_error" and "CUDA_ERROR_" in illegal.error
    again = measure()
    assert again.outcome == "ok"
    return again


def test_a_simulated_nano_measures_and_outlives_a_lost_context(start, gpu_file, tmp_path):
    agent = start(file=gpu_file, env=environment(profile("jetson-nano"), tmp_path / "sim"))
    with closing(agent.client()) as client:
        device = client.board.device
        assert device.simulated and device.gpu == profile("jetson-nano").gpu
        assert disagreements("jetson-nano", device) == []
        sensors = check_trials_on_the_gpu(client).sensors
    assert sensors.temp_c < sensors.temp_limit_c and sensors.gpu_clock_mhz == 921.6 and sensors.power_mw > 0


def test_a_board_offers_its_cpu_when_told_to_or_when_its_gpu_does_not_open(start, gpu_file, tmp_path, library):
    simulated = environment(profile("jetson-nano"), tmp_path / "sim")
    for change, notes in (({"TUNEFARM_CPU_ONLY": "1"}, 0), ({"TUNEFARM_SIM_GPU": ""}, 1)):
        with closing(start(file=gpu_file, env=simulated | change).client()) as client:
            assert client.board.device.gpu is None
            assert ["GPU cannot be opened" in note for note in client.board.notes] == [True] * notes
            assert client.measure(request(library, "good")).outcome == "ok"


@pytest.mark.gpu
@pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="needs an NVIDIA GPU")
def test_this_machines_gpu(start, gpu_file):
    with closing(start(file=gpu_file).client()) as client:
        check_trials_on_the_gpu(client)


@pytest.mark.jetson
@pytest.mark.skipif(not JETSON_KEY, reason="needs a Jetson that runs the agent; set TUNEFARM_TEST_JETSON_KEY")
def test_a_real_jetson(monkeypatch):
    for name, value in {**OWN_SETTINGS, "TUNEFARM_CUDA_PATH": ""}.items():
        monkeypatch.setenv(name, value)
    with closing(wait_for_board(Place(JETSON_KEY, tracker_address()), lease_s=300, say=print)) as runner:
        assert runner.board.device.model.startswith("Jetson") and runner.board.device.jetpack
        sensors = check_trials_on_the_gpu(runner).sensors
    assert sensors.temp_c < sensors.temp_limit_c and sensors.gpu_clock_mhz and sensors.power_mode
