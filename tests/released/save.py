"""Saves what a release stores and offers: `PYTHONPATH=RELEASE:. python -P tests/released/save.py FOLDER`.

FOLDER gets `results.tar.xz`, with a finished CPU job, a paused one and a simulated Nano job; `reported.json`, with what
the release said of them and exported; and `surface.json`.
"""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

JOBS = ("cpu", "paused", "nano")
TUNEFARM = (sys.executable, "-P", "-m", "tunefarm")


def network(side):
    """It has a task for every variant."""
    random = np.random.default_rng(0)
    shapes = {"w0": (8, 3, 3, 3), "w1": (12, 8, 3, 3), "w2": (12, 1, 3, 3), "w3": (5, 20, 1, 1), "w4": (5, 7)}
    weights = [numpy_helper.from_array(random.normal(0, 0.2, s).astype("float32"), name) for name, s in shapes.items()]
    nodes = [
        helper.make_node("Conv", ["image", "w0"], ["a"], pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "w1"], ["c"], pads=[1] * 4),
        helper.make_node("Conv", ["c", "w2"], ["d"], pads=[1] * 4, group=12),
        helper.make_node("Concat", ["b", "d"], ["e"], axis=1),
        helper.make_node("Conv", ["e", "w3"], ["f"]),
        helper.make_node("GlobalAveragePool", ["f"], ["g"]),
        helper.make_node("Flatten", ["g"], ["h"]),
        helper.make_node("MatMul", ["h", "w4"], ["i"]),
        helper.make_node("Softmax", ["i"], ["scores"]),
    ]
    image, scores = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in (("image", (1, 3, side, side)), ("scores", (1, 7)))
    )
    graph = helper.make_graph(nodes, "net", [image], [scores], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _run(*words):
    return subprocess.check_output([*TUNEFARM, *map(str, words)], text=True)


def reported(job, results, bundle):
    """What the release in use says of a job, and what it exports."""
    where = ("--results", results)
    kernels = json.loads(_run("export", job, "-o", bundle, "--json", *where))["kernels"]
    return {
        "status": json.loads(_run("status", job, "--json", *where)),
        "trials_sha256": hashlib.sha256(_run("trials", job, "--all", *where).encode()).hexdigest(),
        "kernels": kernels,
        "params_sha256": hashlib.sha256((Path(bundle) / "params.safetensors").read_bytes()).hexdigest(),
    }


def _make_jobs():
    for side in (16, 20):
        onnx.save(network(side), f"net{side}.onnx")
    _run("submit", "net16.onnx", "--name", "cpu", "--trials", 24)
    with subprocess.Popen([*TUNEFARM, "submit", "net20.onnx", "--name", "paused", "--trials", "60"]) as running:
        while sum(job["trials_done"] for job in json.loads(_run("status", "--json"))[1:]) < 8:
            time.sleep(0.1)
        running.send_signal(signal.SIGINT)
    services = [subprocess.Popen([*TUNEFARM, *words]) for words in (["tracker"], ["sim", "--key", "jetbot"])]
    try:
        _run("submit", "net16.onnx", "--name", "nano", "--key", "jetbot", "--trials", 16)
    finally:
        for service in services:
            service.terminate()


def _anonymous(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


def main(folder):
    from tests.released.surface import surface

    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        _make_jobs()
        with tarfile.open(folder / "results.tar.xz", "w:xz") as archive:
            archive.add("results", filter=_anonymous)
        found = {
            "reported": {job: reported(job, "results", job) for job in JOBS},
            "surface": surface(Path("results"), Path("bundle")),
        }
    for name, value in found.items():
        (folder / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv.pop()).absolute())
