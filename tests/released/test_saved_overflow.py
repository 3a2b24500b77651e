"""Float16 code that release 0.2 stored had no range check. It must not overflow in silence either."""

import numpy as np
import pytest

from tests.device.runtime.bundles import graph_of, run_py
from tests.released.test_saved_0_2 import RUNS_HERE
from tunefarm import Bundle, sim
from tunefarm.bundle import target_of
from tunefarm.core.errors import TunefarmError
from tunefarm.device.onboard.executor import cautions
from tunefarm.sim.kernels import THIS_CPU

GLARE = {"image": np.full((1, 3, 12, 12), 1e6, np.float32)}


@pytest.mark.skipif(not RUNS_HERE, reason="needs an x86 CPU with AVX2, which the bundle was made for")
def test_a_saved_cpu_bundle_is_checked_by_this_runtime(saved_0_2, tmp_path):
    with Bundle(tmp_path / "half-bundle") as bundle, pytest.raises(TunefarmError, match="left float16's range"):
        bundle.run(GLARE)


@pytest.mark.skipif(not THIS_CPU.triple.startswith("x86"), reason="the kept code is for an x86 host")
def test_a_saved_gpu_job_exports_its_winners_with_the_checks(saved_0_2, tmp_path, cli):
    bundle = tmp_path / "bundle"
    assert "compiled again" in cli("export", "half-nano", "--results", saved_0_2, "-o", bundle).stderr
    assert all(kernel["trial_id"] for kernel in graph_of(bundle)["kernels"])
    graph = graph_of(bundle)
    as_saved = {**graph, "calls": graph_of(tmp_path / "half-bundle")["calls"]}
    (warning,) = set(cautions(as_saved)) - set(cautions(graph))
    assert "Export its job again" in warning

    on_nano = sim.environment(target_of(graph_of(bundle)), tmp_path / "sim")
    np.savez(tmp_path / "glare.npz", **GLARE)
    said = run_py(bundle, "--inputs", tmp_path / "glare.npz", env=on_nano, status=1).stderr
    assert "left float16's range" in said and "--samples" in said
    assert "Self-test passed" in run_py(bundle, "--selftest", env=on_nano).stdout
