"""The release's job, bundle and C program work with this one. They are made from its commit, for this machine."""

import json
import os
import shutil
import sys

import numpy as np
import onnx
import pytest

from tests.conftest import require
from tests.device.runtime.bundles import call
from tests.released.save import TUNEFARM, network
from tests.rig.farm import Rig
from tests.rig.processes import free_port
from tunefarm import Bundle


@pytest.fixture(scope="module")
def old(release, tmp_path_factory):
    """A folder where the release has tuned a job and exported it. Its agent still runs, beside a new one."""
    folder = tmp_path_factory.mktemp("old")
    onnx.save(network(16), folder / "net.onnx")
    with Rig(folder / "rig") as rig, pytest.MonkeyPatch.context() as patch:
        tracker = rig.tracker()
        patch.setenv("TVM_TRACKER_PORT", str(tracker.address.port))
        patch.chdir(folder)

        def released(*words):
            return call(*TUNEFARM, *words, env={"PYTHONPATH": str(release)})

        released("agent", "--key", "old", "--tracker", tracker.address, "--cpu-only", "-o", "agent.py")
        assert "class Bench" in (folder / "agent.py").read_text(), "this is not the release's agent"
        listening = ("--host", "127.0.0.1", "--port", free_port())
        rig.process("agent", [sys.executable, folder / "agent.py", *listening], env={"XDG_CACHE_HOME": str(folder)})
        released("submit", "net.onnx", "--key", "old", "--trials", 6)
        released("export", "net", "-o", "bundle")
        rig.agent("old", tracker, env={"TUNEFARM_CPU_ONLY": "1"})
        rig.wait_until_free(tracker, "old", 2)
        yield folder


def test_its_job_goes_on_with_a_new_agent_and_exports(old, cli):
    before = json.loads(cli("trials", "net").stdout)
    resumed = cli("resume", "net", "--trials", 12, "--json", few_turns=True)
    assert "is older than this tunefarm" in resumed.stderr and "`tunefarm agent`" in resumed.stderr
    status = json.loads(resumed.stdout)
    after = json.loads(cli("trials", "net").stdout)
    assert status["state"] == "done" and status["speedup"] > 0
    assert after[:6] == before and [one["outcome"] for one in after] == ["ok"] * 12
    assert json.loads(cli("export", "net", "-o", "new", "--json").stdout)["verified"]
    call(sys.executable, old / "new" / "run.py", "--selftest")


def test_its_bundle_runs_here_and_on_a_new_agent(old, cli):
    inputs = {"image": np.random.default_rng(0).random((1, 3, 16, 16), dtype=np.float32)}
    np.savez("in.npz", **inputs)
    call(sys.executable, "bundle/run.py", "--inputs", "in.npz", "--outputs", "own.npz")
    cli("run", "bundle", "--key", "old", "--inputs", "in.npz", "--outputs", "board.npz")
    with Bundle("bundle") as bundle:
        for scores in (bundle.run(inputs)["scores"], np.load("board.npz")["scores"]):
            np.testing.assert_array_equal(scores, np.load("own.npz")["scores"])


def test_its_c_program_runs_a_new_bundle_without_being_rebuilt(old, cli):
    compiler = require(shutil.which("g++"), "g++")
    call(compiler, "bundle/example.cpp", "-Ibundle", "-Lbundle", "-ltunefarm", "-o", "example")
    cli("export", "net", "-o", "new")
    image = np.random.default_rng(0).random((1, 3, 16, 16), dtype=np.float32)
    image.tofile("in.bin")
    with Bundle("new") as bundle:
        wanted = bundle.run({"image": image})["scores"]
    for runtime in ("new", "bundle"):
        call("./example", "new", "in.bin", f"{runtime}.bin", env={"LD_LIBRARY_PATH": os.path.abspath(runtime)})
        np.testing.assert_array_equal(np.fromfile(f"{runtime}.bin", np.float32), wanted.ravel())


def test_what_its_bundle_cannot_do_is_said(old, cli):
    assert "Export it again" in cli("profile", "bundle").stdout
