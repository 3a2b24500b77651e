"""An int8 job, from a job file and through a daemon."""

import io
import json
import zipfile

import pytest

from tests.daemon.test_api import client
from tests.daemon.test_farms import farm  # noqa: F401
from tests.farm.int8_jobs import small_model, write_pictures
from tunefarm.farm.jobs.job_file import state_job
from tunefarm.store.jobs import find_job, list_jobs


@pytest.fixture
def job_file(here):
    (here / "job").mkdir()
    (here / "job" / "net.onnx").write_bytes(small_model().onnx)
    write_pictures(here / "job" / "photos")
    (here / "job" / "job.toml").write_text(
        'model = "net.onnx"\nprecision = "int8"\nsamples = "photos"\nmax_loss = "20%"\n'
    )
    return "job/job.toml"


def test_the_command_shows_its_progress_and_says_what_is_lost(run, job_file):
    said = run("submit", job_file, "--max-loss", "0.3", "--detach", "--json")
    assert "Reading samples: 1/12" in said.err and "Calibrating: 1/12" in said.err and "--max-loss 0.3" in said.err
    assert said.json["precision"] == "int8" and "(int8)" in run("status").out


def test_each_sample_reaches_the_job_whatever_its_name(farm, database, here, job_file):  # noqa: F811
    photos = here / "job" / "photos"
    for old, new in zip(sorted(photos.iterdir()), ["猫.png", "狗.png", "a+b.png", "a=b.png"], strict=False):
        old.rename(photos / new)
    (photos / "cut.png").write_bytes(b"\x89PNG")
    (status,) = farm.submit([state_job(job_file, {})])
    assert find_job(database, status.id).settings.max_loss == 0.2
    with zipfile.ZipFile(find_job(database, status.id).folder / "samples.npz") as kept:
        assert len(kept.namelist()) == 12
    assert any("cut.png" in event.message for event in farm.events(status.name))


def packed(name, content):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr(name, content)
    return archive.getvalue()


@pytest.mark.parametrize(
    ("archive", "said"),
    [(packed("one.png", b"")[:20], "cannot be unpacked"), (packed("large.bmp", bytes(2 << 20)), "max_upload_mb")],
    ids=["cut short", "too large"],
)
def test_an_archive_that_cannot_be_used_is_refused(database, archive, said):
    files = [("model", ("net.onnx", small_model().onnx)), ("samples", ("photos.zip", archive))]
    answer = client(database, max_upload_mb=1).post(
        "/jobs", data={"job": json.dumps({"precision": "int8"})}, files=files
    )
    assert answer.status_code == 422 and said in answer.json()["detail"]
    assert not list_jobs(database) and not list(database.folder.glob(".transfers/*"))
