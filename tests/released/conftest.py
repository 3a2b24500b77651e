import compileall
import json
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.cli.harness import here, run
from tests.conftest import ROOT
from tests.released.save import params

__all__ = ["here", "run"]

RELEASE = "5f69e56"
SAVED = Path(__file__).with_name(RELEASE)
REPORTED = json.loads((SAVED / "reported.json").read_text())
SAVED_0_2 = Path(__file__).with_name("cc93ec7")
REPORTED_0_2 = json.loads((SAVED_0_2 / "reported.json").read_text())


def unpacked(saved, folder):
    """Gives the results folder."""
    with tarfile.open(saved / "results.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "results"


def assert_same_params(saved, job, bundle):
    """But for the last bits of Winograd's weights, which those releases left to the host's BLAS."""
    now = params(job, bundle)
    with np.load(saved / "params.npz") as stored:
        then = {name: stored[name] for name in stored if name.startswith(f"{job}/")}
    assert then and now.keys() == then.keys()
    for name, values in then.items():
        last_bits = 2 * np.finfo(values.dtype).eps * np.abs(values).max()
        np.testing.assert_allclose(now[name], values, rtol=0, atol=last_bits, strict=True)


@pytest.fixture
def printed(run):
    return lambda *words: run(*words).out


@pytest.fixture
def saved(tmp_path):
    """The results folder of release 0.1."""
    return unpacked(SAVED, tmp_path)


@pytest.fixture
def saved_0_2(tmp_path):
    """The results folder of release 0.2. Beside it are half.onnx, half.json and half-bundle, and merged's alike."""
    return unpacked(SAVED_0_2, tmp_path)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The release's source, to put on PYTHONPATH."""
    folder = tmp_path_factory.mktemp("release")
    packed = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "tunefarm"], capture_output=True, check=False)
    if packed.returncode:
        pytest.skip(f"needs commit {RELEASE} in the clone's history")
    subprocess.run(["tar", "-x", "-C", folder], input=packed.stdout, check=True)
    compileall.compile_dir(folder, quiet=1)
    return folder
