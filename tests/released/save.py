"""Saves what a release stores and offers: `PYTHONPATH=RELEASE:. python -P tests/released/save.py FOLDER`.

| File | Holds |
| `results.tar.xz` | The results folder; and for each job of `SHARED` its model, its shared history and its bundle |
| `reported.json`, `params.npz` | What the release said of each job, and the weights that it exported |
| `surface.json` | Its public names |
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

import cv2
import numpy as np
import onnx
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

SHARED = ("half", "merged")
TUNEFARM = (sys.executable, "-P", "-m", "tunefarm")


def network(side, gains=None):
    """It has a task for every variant. `gains` scale the weights that they name."""
    random = np.random.default_rng(0)
    shapes = {"w0": (8, 3, 3, 3), "w1": (12, 8, 3, 3), "w2": (12, 1, 3, 3), "w3": (5, 20, 1, 1), "w4": (5, 7)}
    arrays = {name: random.normal(0, 0.2, shape) * (gains or {}).get(name, 1) for name, shape in shapes.items()}
    weights = [numpy_helper.from_array(array.astype("float32"), name) for name, array in arrays.items()]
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


def _inverted_residual():
    """Its wide tensors are too large for a cache, so that its merge gains."""
    from tunefarm.compiler.graph.examples import Graph

    g = Graph()
    narrow = g.conv(g.input(1, 3, 192, 192), 3, 8)
    wide = g.op("Relu", g.conv(narrow, 8, 192, (1, 1)))
    wide = g.op("Relu", g.conv(wide, 192, 192, group=192))
    joined = g.op("Add", g.conv(wide, 192, 8, (1, 1)), narrow)
    return g.model(g.conv(joined, 8, 2, strides=[8, 8])).onnx


def _run(*words):
    return subprocess.check_output([*TUNEFARM, *map(str, words)], text=True)


def reported(job, results, bundle, printed=_run):
    """What the release in use says of a job, and what it exports. `printed` gives a command's output."""
    where = ("--results", results)
    kernels = json.loads(printed("export", job, "-o", bundle, "--json", *where))["kernels"]
    return {
        "status": json.loads(printed("status", job, "--json", *where)),
        "trials_sha256": hashlib.sha256(printed("trials", job, "--all", *where).encode()).hexdigest(),
        "kernels": kernels,
    }


def params(job, bundle):
    return {f"{job}/{name}": values for name, values in load_file(Path(bundle, "params.safetensors")).items()}


def _make_jobs():
    for side in (16, 20):
        onnx.save(network(side), f"net{side}.onnx")
    _run("submit", "net16.onnx", "--name", "cpu", "--trials", 24)
    with subprocess.Popen([*TUNEFARM, "submit", "net20.onnx", "--name", "paused", "--trials", "60"]) as running:
        while sum(job["trials_done"] for job in json.loads(_run("status", "--json"))[1:]) < 8:
            time.sleep(0.1)
        running.send_signal(signal.SIGINT)
    onnx.save(network(12, {"w1": 1e4, "w2": 1e-3}), "half.onnx")
    Path("photos").mkdir()
    cv2.imwrite("photos/noise.png", np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8))
    half = ("half.onnx", "--precision", "float16", "--head", "classifier", "--trials", 16)
    _run("submit", *half, "--name", "half", "--samples", "photos")
    Path("merged.onnx").write_bytes(_inverted_residual())
    merged = json.loads(_run("submit", "merged.onnx", "--name", "merged", "--trials", 50, "--json"))
    assert any(task["name"].startswith("fused") for task in merged["tasks"]), "no merge was taken; run this again"
    services = [subprocess.Popen([*TUNEFARM, *words]) for words in (["tracker"], ["sim", "--key", "jetbot"])]
    try:
        _run("submit", "net16.onnx", "--name", "nano", "--key", "jetbot", "--trials", 16)
        _run("submit", *half, "--name", "half-nano", "--key", "jetbot")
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
            for job in SHARED:
                _run("history", "export", job, "-o", f"{job}.json")
                _run("export", job, "-o", f"{job}-bundle")
                for name in (f"{job}.onnx", f"{job}.json", f"{job}-bundle"):
                    archive.add(name, filter=_anonymous)
            archive.add("results", filter=_anonymous)
        jobs = [job["name"] for job in json.loads(_run("status", "--json"))]
        found = {
            "reported": {job: reported(job, "results", job) for job in jobs},
            "surface": surface(_run, Path("results"), Path("bundle")),
        }
        exported = {name: values for job in jobs for name, values in params(job, job).items()}
        np.savez_compressed(folder / "params.npz", **exported)
    for name, value in found.items():
        (folder / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv.pop()).absolute())
