import itertools
import json

import numpy as np
import onnx
import pytest
from fastapi.testclient import TestClient
from sqlalchemy.exc import IntegrityError

from benchmarks.synthetic_history import fill
from tests.cli.harness import NETWORK, queue_job
from tunefarm.core.config import DaemonConfig
from tunefarm.core.model import ModelSpec
from tunefarm.core.settings import JobSettings
from tunefarm.daemon.api import application
from tunefarm.farm.jobs import control
from tunefarm.farm.jobs.submit import create_job
from tunefarm.store.jobs import list_jobs
from tunefarm.store.receipts import Receipt


def client(database, **config):
    return TestClient(application(database, DaemonConfig(**config)), base_url="http://127.0.0.1:8190/api/v1")


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file() and "tunefarm.db" not in path.name}


def test_trials_come_in_pages(database):
    fill(database.folder, 10, "j", tasks=2)
    api = client(database)
    first = api.get("/jobs/j/trials?limit=5").json()
    second = api.get(f"/jobs/1/trials?limit=5&after_id={first['next_after_id']}").json()
    assert second["next_after_id"] is None
    assert first["trials"] + second["trials"] == api.get("/jobs/j/trials").json()["trials"]
    assert len(api.get("/jobs/j/trials?all_kinds=true").json()["trials"]) == 12


def test_a_resume_can_free_a_job_from_its_device(database):
    assert fill(database.folder, 8, "j", tasks=1).device
    assert client(database).post("/jobs/j/resume", json={"retarget": True}).json()["state"] == "queued"
    assert list_jobs(database)[0].device is None


def test_the_schema_describes_every_route(database):
    paths = client(database).get("http://127.0.0.1:8190/openapi.json").json()["paths"]
    ends = ("", "/trials", "/pause", "/resume", "/cancel", "/bundle", "/report", "/history", "/metaschedule")
    routes = {"/health", "/prune", "/jobs", "/events", "/boards", "/figures", *(f"/jobs/{{job}}{end}" for end in ends)}
    assert set(paths) == {f"/api/v1{route}" for route in routes}


@pytest.mark.parametrize(
    ("method", "path", "options", "status", "named"),
    [
        ("GET", "/jobs/nobody", {}, 404, "nobody"),
        ("GET", "/jobs/job/trials?limit=0", {}, 422, "limit"),
        ("GET", f"/events?after_id={2**70}", {}, 422, "after_id"),
        ("POST", "/jobs/job/resume", {"json": {"settings": {"trials": -1}}}, 422, "settings.trials"),
        ("POST", "/jobs/job/resume", {"json": {"trials": 5}}, 422, "trials"),
        ("POST", "/jobs/job/pause", {"headers": {"Idempotency-Key": "a b"}}, 422, "Idempotency-Key"),
        ("POST", "/jobs/job/bundle", {}, 422, "weights"),
        ("POST", "/jobs", {"data": {"job": "{"}}, 422, "job"),
        ("POST", "/jobs", {"data": {"job": "[]"}}, 422, "job"),
        ("POST", "/jobs", {}, 422, "model"),
        ("POST", "/prune", {"json": {"dry_run": True}}, 422, "dry_run in the query"),
        ("POST", "/prune?dry_run=true&dry_run=false", {}, 422, "dry_run"),
        ("POST", "/jobs/job/bundle", {"data": {"board": "jetson-nano"}}, 422, "board"),
        ("POST", "/jobs/job/bundle?random_weights=true", {"files": {"weights": b"w"}}, 422, "random_weights"),
        ("POST", "/jobs?top=3", {"data": {"job": '{"model": "yolov3-tiny"}'}}, 422, "top"),
    ],
)
def test_an_invalid_request_is_told_which_field(database, method, path, options, status, named):
    queue_job(database)
    response = client(database).request(method, path, **options)
    assert response.status_code == status
    assert named in response.json()["detail"]


@pytest.mark.parametrize(
    ("job", "upload", "named"),
    [
        ({"model": "net.cfg"}, None, "model"),
        ({"model": ["yolov3-tiny"]}, None, "model"),
        ({"model": "yolov3-tiny", "weights": "net.cfg"}, None, "weights"),
        ({"model": "yolov3-tiny", "trails": 1}, None, "trails"),
        ({}, "../../../../out.cfg", "model"),
        ({}, "job.toml", "model"),
        ({}, "n" * 300 + ".cfg", "model"),
        ({"name": "../../out"}, "net.cfg", "name"),
    ],
)
def test_a_submission_reaches_no_path_on_the_host(database, here, job, upload, named):
    before = files_in(here)
    response = client(database).post(
        "/jobs", data={"job": json.dumps(job)}, files=upload and {"model": (upload, NETWORK)}
    )
    assert response.status_code == 422
    assert named in response.json()["detail"]
    assert files_in(here) == before
    assert not list_jobs(database)


def test_a_request_cannot_choose_a_url_to_fetch_or_a_dask_scheduler(database, hook):
    queue_job(database)
    api, dask = client(database), {"builders": f"tcp://127.0.0.1:{hook.server_port}"}
    for field, response in (
        ("weights", api.post("/jobs", data={"job": json.dumps({"model": "yolov3-tiny", "weights": hook.url})})),
        ("builders", api.post("/jobs", data={"job": json.dumps({"model": "yolov3-tiny", **dask})})),
        ("builders", api.post("/jobs/job/resume", json={"settings": dask})),
    ):
        assert response.status_code == 422
        assert response.json()["detail"].startswith(f"{field}: ")


def test_an_uploaded_model_cannot_take_its_tensors_from_the_host(database, here):
    (here / "private").write_bytes(bytes(16))
    tensor = onnx.numpy_helper.from_array(np.zeros(4, np.float32), "w")
    onnx.external_data_helper.set_external_data(tensor, "../../../../private")
    tensor.ClearField("raw_data")
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [4]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Add", ["x", "w"], ["y"])], "g", [x], [y], [tensor])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    response = client(database).post("/jobs", files={"model": ("m.onnx", model.SerializeToString())})
    assert response.status_code == 422
    assert response.json()["detail"].startswith("m.onnx")
    assert "private" in response.json()["detail"]


def test_a_repeated_request_acts_once_even_on_a_new_daemon(database):
    def post(path, key, **options):
        return client(database).post(path, headers={"Idempotency-Key": key}, **options).json()

    first, again = (post("/jobs", "request-1", files={"model": ("net.cfg", NETWORK)}) for _ in range(2))
    assert first["id"] == again["id"]
    assert len(list_jobs(database)) == 1
    assert post("/jobs/net/pause", "request-2", json={})["state"] == "paused"
    assert post("/jobs/net/resume", "request-3")["state"] == "queued"
    assert post("/jobs/net/pause", "request-2")["state"] == "queued"


@pytest.mark.parametrize("verb", ["pause", "cancel", "resume"])
def test_an_action_whose_receipt_is_not_stored_does_not_happen(database, verb):
    job = queue_job(database)
    if verb == "resume":
        control.pause(database, job)
    before = list_jobs(database)
    refuse_receipts(database)
    body = {"settings": {"trials": 7}} if verb == "resume" else None
    with pytest.raises(IntegrityError):
        client(database).post(f"/jobs/job/{verb}", json=body, headers={"Idempotency-Key": "request-1"})
    assert list_jobs(database) == before


def test_a_job_whose_receipt_is_not_stored_is_not_made(database):
    refuse_receipts(database)
    with pytest.raises(IntegrityError):
        create_job(database, ModelSpec("net.cfg"), JobSettings(key="k"), None, receipt=Receipt("submit", "request-1"))
    assert not list_jobs(database) and not any((database.folder / "jobs").iterdir())


def refuse_receipts(database):
    """This stands in for a daemon that is killed just then."""
    with database.writing() as connection:
        connection.exec_driver_sql("CREATE TRIGGER cut BEFORE INSERT ON receipts BEGIN SELECT RAISE(ABORT, 'cut'); END")


def test_no_route_passes_over_a_field(database):
    queue_job(database)
    before = list_jobs(database)
    api = client(database)
    for path, methods in api.app.openapi()["paths"].items():
        url = path.removeprefix("/api/v1").format(job="job")
        for method, part in itertools.product(methods, ("params", "json", "data", "files")):
            response = api.request(method, url, **{part: {"dry_rum": "true"}})
            assert response.status_code == 422, (method, path, part)
    assert list_jobs(database) == before


def test_health_states_the_upload_limit(database):
    assert client(database, max_upload_mb=1).get("/health").json()["max_upload_mb"] == 1
