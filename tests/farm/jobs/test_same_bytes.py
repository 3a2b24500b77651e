"""One job exports the same bytes on any host."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.compiler.devices import HOST
from tests.released.save import network
from tunefarm.compiler import reference
from tunefarm.core.model import ModelSpec
from tunefarm.core.settings import JobSettings
from tunefarm.farm.builders.planning import PlannedModel
from tunefarm.farm.builders.selftests import SelfTestSource
from tunefarm.farm.jobs.submit import create_job
from tunefarm.farm.tuning.kernels import job_model
from tunefarm.store import jobs
from tunefarm.store.database import Database

_PACK = """
import hashlib
from tunefarm.core.arrays import pack, unit_values
from tunefarm.core.operands import PackedAxis, Packing
mix = tuple(map(tuple, unit_values(1, 36 * 9).reshape(36, 9).tolist()))
axes = (PackedAxis(96, 0, 1), PackedAxis(36, 1, 1))
print(hashlib.sha256(pack(unit_values(2, 96 * 9), Packing((96, 9), axes, mix))).hexdigest())
"""


def test_transformed_weights_do_not_depend_on_the_hosts_blas():
    """OpenBLAS has fused multiply-adds for the second kind of CPU, and not for the first."""

    def digest(kind):
        return subprocess.check_output([sys.executable, "-c", _PACK], env={**os.environ, "OPENBLAS_CORETYPE": kind})

    assert digest("Nehalem") == digest("Haswell" if "+avx2" in HOST.cpu.mattr else "")


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_the_selftest_does_not_depend_on_the_hosts_onnx_runtime(tmp_path, monkeypatch, precision):
    onnx.save(network(8), tmp_path / "net.onnx")
    onnx.save(network(8, {"w4": 2}), tmp_path / "retrained.onnx")
    with Database(tmp_path / "results", "create") as database:
        settings = JobSettings(board="jetson-nano", trials=0, precision=precision)
        job = create_job(database, ModelSpec(str(tmp_path / "net.onnx")), settings, None)

        def scores(weights=None):
            planned = PlannedModel(job_model(database, job, weights), jobs.job_tasks(database, job.id))
            source = SelfTestSource(planned.model, planned.network, precision, planned.kept)
            return source.selftest(job.folder).outputs["scores"]

        here, exact = scores(), reference.model_outputs
        elsewhere = lambda *given: {"scores": np.nextafter(exact(*given)["scores"], np.float32(1))}  # noqa: E731
        monkeypatch.setattr(reference, "model_outputs", elsewhere)
        np.testing.assert_array_equal(scores(), here)
        assert np.abs(scores(str(tmp_path / "retrained.onnx")) - here).max() > 1e-4
