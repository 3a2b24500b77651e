"""An int8 job, from its samples to a bundle that runs."""

import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import tunefarm
from tests.cli.harness import here  # noqa: F401
from tests.compiler.devices import HOST
from tests.compiler.int8.qdq_files import QdqGraph
from tests.farm.int8_jobs import picture, plan_of, small_model, submit_int8, write_pictures
from tests.farm.real import BuildersHere
from tests.farm.synthetic import DEVICE, SyntheticBoard
from tunefarm import Bundle
from tunefarm.boards.catalog.profiles import profile
from tunefarm.bundle import read_graph
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.reference import model_outputs
from tunefarm.core.errors import InputError
from tunefarm.core.model import ModelSpec
from tunefarm.core.settings import JobSettings
from tunefarm.farm.builders.samples import kept_samples
from tunefarm.farm.jobs import control, export, precision, sample_folder
from tunefarm.farm.jobs.options import ExportOptions
from tunefarm.farm.jobs.shared_history import decode_history, history_of
from tunefarm.farm.jobs.submit import create_job
from tunefarm.models import load_model
from tunefarm.store import jobs
from tunefarm.store.database import Database
from tunefarm.store.events import list_events
from tunefarm.store.tidying import remove_job


@pytest.fixture
def database(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "LocalBuilders", BuildersHere)
    with Database(tmp_path / "results", "create") as opened:
        yield opened


def exported(database, job, name="bundle", **options):
    """Its folder, and the warnings."""
    jobs.set_device(database, job.id, HOST)
    folder = database.folder.parent / name
    return folder, " ".join(
        export.export_job(database, jobs.find_job(database, job.id), folder, ExportOptions(**options))
    )


def loss(folder, model, scale=1 / 255):
    """On a picture that is no sample."""
    inputs = {"input0": (picture(99).transpose(2, 0, 1)[None] * scale).astype(np.float32)}
    (wanted,) = model_outputs(model, inputs).values()
    with Bundle(folder) as bundle:
        (got,) = bundle.run(inputs).values()
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def kernels(folder):
    return [kernel["name"] for kernel in read_graph(folder)["kernels"]]


def test_a_bundle_is_calibrated_once_and_again_only_for_other_weights_or_pictures(database, tmp_path, monkeypatch):
    job = submit_int8(database, trials=0)
    notes = " ".join(event.message for event in list_events(database, job.id))
    assert "of its arithmetic in int8" in notes and "calibrated for RGB values from 0 to 1" in notes
    shutil.rmtree(database.folder / "photos")
    with monkeypatch.context() as patch:
        patch.delattr(precision, "guarded")
        own, _ = exported(database, job, "own", weights=str(database.folder / "net.onnx"), names=list("abcd"))
    assert read_graph(own)["precision"] == "int8" and 0 < loss(own, small_model()) < 0.05
    assert "Self-test passed" in subprocess.check_output([sys.executable, own / "run.py", "--selftest"], text=True)

    (tmp_path / "retrained.onnx").write_bytes(small_model(seed=1).onnx)
    other, said = exported(database, job, weights=str(tmp_path / "retrained.onnx"), std="0.1")
    assert "calibrated anew" in said and "differ from those that the job tuned" not in said
    assert kernels(other) == kernels(own) and loss(other, small_model(seed=1), 10 / 255) < 0.05

    (tmp_path / "retrained.onnx").write_bytes(small_model(fragile=True).onnx)
    other, said = exported(database, job, weights=str(tmp_path / "retrained.onnx"))
    assert "Kept in float32" in said and "differ from those that the job tuned" in said
    assert kernels(other) != kernels(own) and loss(other, small_model(fragile=True)) < 0.3
    assert plan_of(database, job).kept == ()


def test_a_job_whose_files_are_lost_says_which_and_a_removed_one_leaves_none(database, tmp_path):
    job = submit_int8(database, trials=0)
    assert remove_job(database, job).kept_paths == [] and not job.folder.exists()
    job = submit_int8(database, trials=0)
    (job.folder / "samples.npz").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"samples\.npz is damaged"):
        exported(database, job, std="0.5")
    (job.folder / "calibration.safetensors").unlink()
    with pytest.raises(InputError, match=r"calibration\.safetensors, is gone"):
        exported(database, job)
    assert "calibration.safetensors" in job.lost_file()


def no_picture():
    g = Graph()
    return g.model(g.op("MatMul", g.input(1, 8), g.weight(8, 4)))


@pytest.mark.parametrize(
    ("model", "options", "said"),
    [
        ("net.onnx", {"samples": None}, "--samples FOLDER"),
        ("net.onnx", {"samples": "missing"}, "missing cannot be read"),
        ("net.onnx", {"samples": "."}, "holds no images"),
        ("net.onnx", {"samples": "cut"}, "No picture in cut can be read"),
        ("net.onnx", {"samples": "few"}, r"left out: .*cut\.png.*at least 8"),
        ("net.cfg", {}, "--weights"),
        ("plain.onnx", {}, "picture"),
        ("plain.onnx", {"samples": None}, "picture"),
        ("net.onnx", {"max_loss": 1e-9}, "cannot meet --max-loss"),
        *[("net.onnx", {"max_loss": share}, "0.05 or 5%") for share in (0, -0.1, 5, "much", "nan", "0,05")],
        ("net.onnx", {"precision": "float16", "max_loss": "5%"}, "Add --precision int8"),
        *[
            ("net.onnx", {"board": f"jetson-{name}", "key": "k"}, "--precision float16")
            for name in ("nano", "tx1", "tx2")
        ],
    ],
)
def test_what_cannot_be_calibrated_is_refused_and_leaves_nothing(here, model, options, said):  # noqa: F811
    (here / "net.onnx").write_bytes(small_model().onnx)
    (here / "plain.onnx").write_bytes(no_picture().onnx)
    write_pictures(here / "photos")
    write_pictures(here / "few", 3)
    (here / "few" / "cut.png").write_bytes(b"")
    (here / "cut").mkdir()
    (here / "cut" / "one.png").write_bytes(b"\x89PNG")
    with pytest.raises(InputError, match=said):
        tunefarm.submit(model, results="results", **{"precision": "int8", "samples": "photos", **options})
    assert not list(here.glob("results/jobs/*"))
    with Database(here / "results") as database:
        assert not jobs.list_jobs(database)


def test_samples_are_kept_and_read_one_at_a_time_and_spread_over_a_large_folder(tmp_path, monkeypatch):
    g = Graph()
    (tmp_path / "net.onnx").write_bytes(g.model(g.conv(g.input(1, 3, 256, 256), 3, 4)).onnx)
    model = load_model(ModelSpec(str(tmp_path / "net.onnx")))
    network = Network(model.onnx)
    monkeypatch.setattr(sample_folder, "_MOST_SAMPLES", 60)
    photos = write_pictures(tmp_path / "photos", 120)
    (tmp_path / "photos" / "0118.png").write_bytes(b"")
    steps = []
    sample_folder.read_samples(photos, model, network, "float16", tmp_path, lambda *_: None)
    tracemalloc.start()
    try:
        notes = sample_folder.read_samples(photos, model, network, "int8", tmp_path, lambda *step: steps.append(step))
        with kept_samples(tmp_path, model, network) as samples:
            means = {float(sample["input0"].mean()) for sample in samples}
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(means) == 59 and peak_bytes < 20 * 256 * 256 * 3
    assert "0118.png" in notes[0] and "Of the 120 samples, 60 are taken" in notes[1]
    assert steps[-1] == ("Reading samples", 59, 60)


def test_a_nano_is_refused_as_soon_as_it_is_known(lab):
    lab.farm.add(SyntheticBoard("nano", replace(profile("jetson-nano"), simulated=True)))
    job = submit_int8(lab.database, key=lab.farm.key, tracker=str(lab.farm.address), trials=5)
    assert (
        lab.run(job) == "failed" and "--precision float16" in lab.job(job).reason and not lab.trials(job, ("default",))
    )
    with pytest.raises(InputError, match="--precision float16"):
        export.export_job(lab.database, lab.job(job), lab.database.folder / "out", ExportOptions(board="jetson-tx2"))


def test_a_quantised_file_goes_on_when_its_board_turns_out_to_be_a_nano(lab):
    lab.farm.add(SyntheticBoard("nano", replace(profile("jetson-nano"), simulated=True)))
    g = QdqGraph()
    path = g.save(lab.database.folder, g.layer(g.pair(g.input(1, 3, 8, 8)), 3, 8))
    settings = JobSettings(key=lab.farm.key, tracker=str(lab.farm.address), trials=0)
    job = create_job(lab.database, ModelSpec(str(path)), settings, None)
    assert job.settings.precision == "int8" and lab.run(job) == "done"
    assert any("--precision float16" in note for note in lab.events(job, "note"))


def test_only_an_int8_job_takes_a_cpus_integer_features_and_its_kept_layers_travel(lab):
    lab.farm.add(SyntheticBoard("pi", replace(DEVICE, cpu=replace(DEVICE.cpu, optional_features=("+dotprod",)))))
    place = {"key": lab.farm.key, "tracker": str(lab.farm.address), "trials": 0}
    job, plain = submit_int8(lab.database, small_model(fragile=True), **place), lab.submit(trials=0, max_loss=0.1)
    assert lab.run(job) == lab.run(plain) == "done"
    assert (lab.job(job).device.cpu.mattr, lab.job(plain).device.cpu.mattr) == (("+neon", "+dotprod"), ("+neon",))
    with pytest.raises(InputError, match="new job with this --max-loss"):
        control.resume(lab.database, job, {"max_loss": 0.5})

    assert "max_loss" not in history_of(lab.database, lab.job(plain)).job_fields()
    shared = decode_history(history_of(lab.database, lab.job(job)).encode(), "file")
    second = submit_int8(lab.database, shared=shared, **place)
    assert shared.job_fields()["max_loss"] == 0.2 and plan_of(lab.database, second).kept
    assert jobs.job_tasks(lab.database, second.id) == jobs.job_tasks(lab.database, job.id)
