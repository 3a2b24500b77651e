"""A small model and pictures for it, from which tests make int8 jobs."""

import cv2
import numpy as np

from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.plan import read_plan
from tunefarm.core.model import ModelSpec
from tunefarm.core.settings import JobSettings
from tunefarm.farm.jobs.submit import create_job
from tunefarm.store import jobs

SIDE = 24


def small_model(seed=0, fragile=False):
    """If it is `fragile`, its last layer is the small difference of two large channels, which int8 loses."""
    g = Graph(seed)
    x = g.op("Relu", g.conv(g.input(1, 3, SIDE, SIDE), 3, 16))
    x = g.op("Relu", g.conv(x, 16, 32))
    half = g.random.normal(size=(8, 32, 1, 1)) / 6
    other = half + g.random.normal(size=half.shape) / (2000 if fragile else 6)
    x = g.op("Conv", x, np.concatenate([half, other]))
    mix = g.random.normal(size=(4, 8, 1, 1))
    return g.model(g.op("Conv", x, np.concatenate([mix, -mix], axis=1)))


def picture(seed):
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return cv2.resize(blocks, (SIDE, SIDE))


def write_pictures(folder, count=12):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        cv2.imwrite(str(folder / f"{number:04}.png"), picture(number))
    return str(folder)


def submit_int8(database, model=None, shared=None, **settings):
    path = database.folder / "net.onnx"
    path.write_bytes((model or small_model()).onnx)
    samples = write_pictures(database.folder / "photos")
    settings = JobSettings(**{"precision": "int8", "max_loss": 0.2, **settings})
    return create_job(database, ModelSpec(str(path)), settings, None, samples=samples, shared=shared)


def plan_of(database, job):
    return read_plan(jobs.job_plan(database, job.id))
