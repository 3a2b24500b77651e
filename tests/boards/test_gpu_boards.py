"""A GPU behind a stock server, simulated or real, and a real Jetson behind the agent."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.boards.cases import check_bundle
from tunefarm.boards.catalog.profiles import profile
from tunefarm.boards.session.connect import THIS_MACHINE, Place, connect
from tunefarm.core.config import tracker_address
from tunefarm.farm.fleet.admission import Admission
from tunefarm.sim import environment

# Read before the suite hides the user's own settings from the tests.
USERS = {
    name: os.environ.get(name, "")
    for name in ("XDG_CONFIG_HOME", "TUNEFARM_TOKEN", "TVM_TRACKER_HOST", "TVM_TRACKER_PORT")
}


def admitted_device(runner):
    assert runner.board.device.gpu, runner.board.notes
    with ThreadPoolExecutor(1) as builders:
        return Admission(builders).admit(runner.board.device, runner.measure).device


def test_a_stock_server_with_a_simulated_gpu_is_admitted(rig, tracker, tmp_path):
    rig.stock_server("stock-gpu", tracker, env=environment(profile("jetson-orin-nano"), tmp_path / "sim"))
    with closing(connect(Place("stock-gpu", tracker.address, seeded_only=True), lease_s=300, wait_s=60)) as runner:
        device = admitted_device(runner)
    assert (runner.board.kind, device.gpu.arch, device.simulated) == ("stock", "sm_87", True)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
def test_this_machines_gpu(bundles):
    with closing(connect(THIS_MACHINE, lease_s=300, wait_s=60)) as runner:
        assert not admitted_device(runner).simulated
        check_bundle(runner, bundles)


@pytest.mark.jetson
@pytest.mark.skipif(not os.environ.get("TUNEFARM_TEST_JETSON_KEY"), reason="needs TUNEFARM_TEST_JETSON_KEY")
def test_a_real_jetson(bundles, monkeypatch):
    for name, value in USERS.items():
        monkeypatch.setenv(name, value)
    place = Place(os.environ["TUNEFARM_TEST_JETSON_KEY"], tracker_address())
    with closing(connect(place, lease_s=500, wait_s=90)) as runner:
        device = admitted_device(runner)
        assert device.jetpack and not device.simulated
        assert runner.sensors().temp_c > 0
        check_bundle(runner, bundles)
