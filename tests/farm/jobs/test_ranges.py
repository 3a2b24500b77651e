"""A float16 job's ranges are checked on pictures, through the preprocessing and with the weights that it exports."""

import cv2
import numpy as np
import pytest

from tests.compiler.devices import HOST
from tests.device.runtime.bundles import graph_of
from tests.farm.synthetic import SyntheticBoard
from tunefarm import Bundle
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.plan import read_plan
from tunefarm.compiler.reference import model_outputs
from tunefarm.core.model import ModelSpec
from tunefarm.core.settings import JobSettings
from tunefarm.farm.jobs.export import export_job
from tunefarm.farm.jobs.options import ExportOptions
from tunefarm.farm.jobs.shared_history import decode_history, history_of
from tunefarm.farm.jobs.submit import create_job
from tunefarm.store import jobs
from tunefarm.store.database import Database

HALF = JobSettings(precision="float16", trials=0)
BYTES = {"std": (1 / 255,)}


def amplifier(gain=1.0):
    """On white, from 0 to 1, its second layer's sums are 1,200 times `gain`. Its third makes them small again."""
    g = Graph()
    x = g.op("Relu", g.op("Conv", g.input(1, 3, 8, 8), np.full((4, 3, 1, 1), 1.0)))
    x = g.op("Relu", g.op("Conv", x, np.full((4, 4, 1, 1), 100.0 * gain)))
    return g.model(g.op("Conv", x, np.full((2, 4, 1, 1), 0.01)))


def detector_of(pattern):
    """Its second layer's sums are 100,000 on the 8 × 8 pattern of ones and minus ones, and far less on others."""
    g = Graph()
    x = g.op("Conv", g.input(1, 3, 8, 8), np.full((1, 3, 1, 1), 2 / 3), [-1.0])
    x = g.op("Relu", g.op("Conv", x, pattern.reshape(1, 1, 8, 8) * 1e5 / 64))
    return g.model(g.op("Conv", x, np.full((2, 1, 1, 1), 0.01)))


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "results", "create") as opened:
        yield opened


def submit(database, model, settings=HALF, samples=None, shared=None, **ends):
    path = database.folder.parent / "net.onnx"
    path.write_bytes(model.onnx)
    return create_job(database, ModelSpec(str(path), **ends), settings, None, samples=samples, shared=shared)


def kept(database, job):
    return read_plan(jobs.job_plan(database, job.id)).kept


def assert_exports_rightly(database, job, model, values, **options):
    """Gives the warnings."""
    bundle = database.folder.parent / "bundle"
    jobs.set_device(database, job.id, HOST)
    warnings = export_job(database, jobs.find_job(database, job.id), bundle, ExportOptions(**options))
    inputs = {"input0": np.broadcast_to(values, (1, 3, 8, 8)).astype(np.float32)}
    with Bundle(bundle) as loaded:
        (got,) = loaded.run(inputs).values()
    (wanted,) = model_outputs(model, inputs).values()
    np.testing.assert_allclose(got, wanted, rtol=0.01)
    assert graph_of(bundle)["precision"] == "float16"
    return " ".join(warnings)


def test_submit_checks_through_the_jobs_own_preprocessing(database):
    assert not kept(database, submit(database, amplifier()))
    job = submit(database, amplifier(), **BYTES)
    assert "Kept" not in assert_exports_rightly(database, job, amplifier(), 255, **BYTES)


def test_flat_areas_add_up_where_noise_cancels(database):
    assert kept(database, submit(database, detector_of(np.ones(64))))


def test_export_checks_again_with_another_preprocessing_or_other_weights(database, tmp_path):
    job = submit(database, amplifier())
    assert "Kept in float32, conv2" in assert_exports_rightly(database, job, amplifier(), 255, **BYTES)
    (tmp_path / "retrained.onnx").write_bytes(amplifier(100).onnx)
    weights = str(tmp_path / "retrained.onnx")
    assert "Kept in float32, conv2" in assert_exports_rightly(database, job, amplifier(100), 1, weights=weights)


@pytest.fixture
def rare(tmp_path):
    """A pattern that no built-in picture resembles, and a folder with a picture of it."""
    pattern = np.random.default_rng(1).permutation([1.0, -1.0] * 32).reshape(8, 8)
    (tmp_path / "photos").mkdir()
    cv2.imwrite(str(tmp_path / "photos" / "pattern.png"), (pattern > 0).astype(np.uint8) * 255)
    return pattern, str(tmp_path / "photos")


def test_samples_go_through_a_preprocessing_that_is_given_at_export(database, rare):
    pattern, photos = rare
    model = detector_of(pattern / 50)
    ends = {"std": (1 / 12,)}
    assert "Kept" not in assert_exports_rightly(database, submit(database, model), model, pattern > 0, **ends)
    job = submit(database, model, samples=photos)
    assert not kept(database, job)
    assert "Kept" in assert_exports_rightly(database, job, model, 12 * (pattern > 0), **ends)


def test_the_choice_travels_with_a_shared_history(lab, rare):
    pattern, photos = rare
    model = detector_of(pattern / 16)
    settings = HALF.model_copy(update={"key": lab.farm.key, "tracker": str(lab.farm.address)})
    lab.farm.add(SyntheticBoard("one"))
    assert not kept(lab.database, submit(lab.database, model, settings))
    first = submit(lab.database, model, settings, samples=photos)
    assert kept(lab.database, first) and lab.run(first) == "done"
    shared = decode_history(history_of(lab.database, lab.job(first)).encode(), "file")
    second = submit(lab.database, model, settings, shared=shared)
    assert jobs.job_tasks(lab.database, second.id) == jobs.job_tasks(lab.database, first.id)
