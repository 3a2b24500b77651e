from datetime import time

import numpy as np
import pytest

from tests.farm.conftest import network
from tests.farm.real import BuildersHere
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.loops.operators import importer
from tunefarm.core.errors import InputError
from tunefarm.core.model import ModelSpec
from tunefarm.core.settings import JobSettings
from tunefarm.farm.jobs.submit import create_job
from tunefarm.store.database import Database
from tunefarm.store.jobs import list_jobs


@pytest.fixture
def submit(tmp_path):
    (tmp_path / "net.cfg").write_text(network())
    with Database(tmp_path / "results", "create") as database:

        def run(name=None, source=tmp_path / "net.cfg", **settings):
            return create_job(database, ModelSpec(str(source)), JobSettings(**settings), name)

        run.database = database
        yield run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": "yolov9000"}, "yolov9000"),
        ({"name": "12"}, "job's id"),
        ({"name": "../out"}, "as a path"),
        ({"name": "a\nb"}, "printable"),
        ({"board": "jetson-pico", "key": "k"}, "no board profile"),
        ({"board": "jetson-nano"}, "--key"),
    ],
)
def test_bad_input_leaves_nothing_behind(submit, arguments, message):
    with pytest.raises(InputError, match=message):
        submit(**arguments)
    assert not list_jobs(submit.database)
    assert not list(submit.database.folder.glob("jobs/*"))


def test_a_wrong_generic_kernel_is_refused_even_with_no_board(submit, tmp_path, monkeypatch):
    # TVM's own definition, which then applies, reads this mode differently.
    monkeypatch.setattr(importer, "largest_in_regions", None)
    monkeypatch.setattr("tunefarm.farm.builders.planning.LocalBuilders", BuildersHere)
    g = Graph()
    regions, images = np.float32([[0.5, 1, 6, 5]]), np.int64([0])
    pooled = g.op("RoiAlign", g.input(1, 2, 7, 9), regions, images, mode="max", output_height=2, output_width=2)
    (tmp_path / "regions.onnx").write_bytes(g.model(pooled).onnx)
    with pytest.raises(InputError, match=r"roialign0.*\(RoiAlign\).*differs from"):
        submit(source=tmp_path / "regions.onnx", trials=0, board="jetson-nano")
    assert not list_jobs(submit.database)


def test_names_are_made_up_apart_and_never_taken_twice(submit):
    assert [submit().name, submit().name] == ["net", "net-2"]
    with pytest.raises(InputError, match="already a job named net"):
        submit("net")


def test_no_trials_for_a_profile_need_no_board(submit):
    job = submit(trials=0, board="jetson-nano")
    assert (job.state, job.device.gpu.arch) == ("done", "sm_53")


@pytest.mark.parametrize(
    ("hours", "now", "allowed"),
    [
        ("22:00-07:00", time(23), True),
        ("22:00-07:00", time(6, 59), True),
        ("22:00-07:00", time(7), False),
        ("9:00-17:30", time(12), True),
        ("9:00-17:30", time(8), False),
    ],
)
def test_hours(hours, now, allowed):
    assert JobSettings(hours=hours).allows(now) == allowed
