"""The whole path on real parts: TVM's own tracker and server, real builds, real processes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.farm.conftest import network
from tests.rig.farm import Rig
from tunefarm.store import jobs, trials
from tunefarm.store.database import Database
from tunefarm.store.status import job_status

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, yolov3_tiny, cli):
    """yolov3-tiny, tuned and exported. Gives the folder, and a command line that uses its tracker and results."""
    folder = tmp_path_factory.mktemp("main-job")
    np.savez(folder / "in.npz", input=yolov3_tiny.image)
    with Rig(folder / "rig") as rig, pytest.MonkeyPatch.context() as patch:
        tracker = rig.tracker(official=True)
        rig.stock_server("cpu", tracker, official=True)
        patch.setenv("TVM_TRACKER_PORT", str(tracker.address.port))
        patch.chdir(folder)
        cli("submit", "yolov3-tiny", "--key", "cpu", "--trials", 12, "--name", "y3")
        cli("export", "y3", "-o", "bundle", "--weights", yolov3_tiny.weights)
        yield folder


def test_the_bundle_gives_the_models_outputs_on_the_board(tuned, cli, yolov3_tiny):
    board = ("--key", "cpu", "--trust-stock-servers")
    ran = cli("run", "bundle", *board, "--inputs", "in.npz", "--outputs", "out.npz", "--json")
    assert json.loads(ran.stdout)["median_ms"] > 0
    outputs = np.load(tuned / "out.npz")
    yolov3_tiny.check([outputs["output0"], outputs["output1"]])


def test_the_job_kept_its_budget_and_made_nothing_slower(tuned, cli):
    status = json.loads(cli("status", "y3", "--json").stdout)
    assert (status["state"], status["trials_done"], status["simulated"]) == ("done", 12, False)
    assert all(task["best_ms"] <= task["baseline_ms"] for task in status["tasks"])
    low, high = status["speedup_range"]
    assert low <= status["speedup"] == pytest.approx(status["default_model_ms"] / status["model_ms"])
    assert status["speedup"] <= high
    assert json.loads((tuned / "bundle" / "graph.json").read_text())["timing"]["speedup_range"] == [low, high]
    assert [one["outcome"] for one in json.loads(cli("trials", "y3", "--format", "json").stdout)] == ["ok"] * 12


def test_stock_tvm_applies_the_history_by_the_documented_script(tuned, cli, yolov3_tiny):
    cli("history", "export", "y3", "-o", "history", "--top", 2, "--weights", yolov3_tiny.weights)
    (script,) = re.findall(r"```python\n(.*?)```", (DOCS / "history.md").read_text(), re.DOTALL)
    guard = "import sys; sys.modules['tunefarm'] = None\n"
    # Not all: TVM marks only what a record changed, and a record's trace may be empty.
    applied = "assert any('tirx.is_scheduled' in kernel.attrs for kernel in module.functions.values() if kernel.attrs)"
    subprocess.run([sys.executable, "-c", guard + script + applied], check=True)
    yolov3_tiny.check(list(np.load(tuned / "out.npz").values()))

    small = tuned / "small.cfg"
    small.write_text(network())
    cli("submit", small, "--key", "cpu", "--detach")
    assert "None of the" in cli("history", "import", "small", "history", status=2).stderr

    cli("submit", "yolov3-tiny", "--key", "cpu", "--trials", 0, "--name", "again", "--no-history", "--detach")
    cli("history", "import", "again", "history", "--top", 2, few_turns=True)
    with Database(tuned / "results", "read") as database:
        job = jobs.find_job(database, "again")
        rechecks = list(trials.all_trials(database, job.id, ["recheck"]))
        assert rechecks and all(one["board"] and one["samples_ms"] for one in rechecks)
        assert job_status(database, job).trials_done == 0
