"""A job's precision, from the command line and through the API."""

import json

import cv2
import numpy as np
import pytest

from tests.cli.harness import NETWORK, WEIGHTS, queue_job
from tests.daemon.test_api import client
from tunefarm.store.jobs import list_jobs

PICTURE = cv2.imencode(".png", np.full((8, 8, 3), 255, np.uint8))[1].tobytes()
LARGE_WEIGHTS = WEIGHTS[:20] + np.full(18 + 18 * 3 * 9, 200, np.float32).tobytes()
NANO = ("--board", "jetson-nano", "--trials", 0)


def test_a_job_file_s_samples_are_read_and_the_layer_that_overflows_is_named(run, here):
    (here / "job" / "pictures").mkdir(parents=True)
    (here / "job" / "pictures" / "white.png").write_bytes(PICTURE)
    (here / "job" / "pictures" / "cut.png").write_bytes(PICTURE[:9])
    (here / "net.weights").write_bytes(LARGE_WEIGHTS)
    (here / "job" / "job.toml").write_text('model = "../net.cfg"\nprecision = "float16"\nsamples = "pictures"\n')
    said = run("submit", "job/job.toml", "--detach", "--json")
    assert "Kept in float32, line 5 [convolutional]: its sums reach" in said.err and "cut.png" in said.err
    assert "On 1 sample picture" in said.err
    assert said.json["precision"] == "float16" and "float16" in run("status", "net").out


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        (("--samples", "."), "--precision float16"),
        (("--samples", ".", "--precision", "float16"), "--weights"),
    ],
)
def test_samples_that_cannot_be_used_are_refused(run, options, remedy):
    assert remedy in run("submit", "net.cfg", *options, status=2).err


def test_float16_is_mentioned_only_for_a_gpu_and_to_those_who_did_not_choose(run):
    said = run("submit", "net.cfg", *NANO, "--json")
    assert said.err.count("--precision float16") == 1 and said.json["precision"] == "float32"
    assert "--precision" not in run("resume", "net").err
    assert "--precision" not in run("submit", "net.cfg", *NANO, "--precision", "float32").err
    assert "--precision" not in run("submit", "net.cfg", "--detach").err


def test_the_api_takes_samples_as_uploads(database):
    api, job = client(database), {"precision": "float16"}
    files = [("model", ("net.cfg", NETWORK)), ("weights", ("w", LARGE_WEIGHTS)), ("samples", ("my white.png", PICTURE))]
    refused = api.post("/jobs", data={"job": json.dumps(job | {"samples": "pictures"})}, files=files)
    assert "takes no path" in refused.json()["detail"]
    assert api.post("/jobs", data={"job": json.dumps(job)}, files=files).status_code == 201
    assert "On 1 sample picture" in api.get("/events").text


def test_a_resume_cannot_change_the_precision(database):
    queue_job(database, precision="float16")
    api = client(database)
    assert "new job" in api.post("/jobs/job/resume", json={"settings": {"precision": "float32"}}).json()["detail"]
    assert api.post("/jobs/job/resume", json={"settings": {"trials": 5}}).json()["precision"] == "float16"
    assert list_jobs(database)[0].settings.trials == 5
