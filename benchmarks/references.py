"""Tunes each model of a folder on this CPU and on the simulated Nano, and compares its bundle with the right answer.

FOLDER is the one that the tests take from TUNEFARM_TEST_MODELS. The simulated Nano's timings mean nothing.
"""

import argparse
import json
import os
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.peers import tunefarm_cli
from tests.rig.farm import Rig
from tunefarm.core.arrays import TOLERANCES, relative_error
from tunefarm.core.onnx_runtime import onnxruntime


def case(model: Path, folder: Path) -> tuple[list[object], dict, dict]:
    """The arguments of `submit`, the inputs and the right outputs."""
    if model.suffix == ".onnx":
        onnxruntime.set_default_logger_severity(3)
        session = onnxruntime.InferenceSession(model)
        inputs = {one.name: np.random.default_rng(0).random(one.shape, np.float32) for one in session.get_inputs()}
        names = [one.name for one in session.get_outputs()]
        return [model], inputs, dict(zip(names, session.run(None, inputs), strict=True))
    seeded, weights = runpy.run_path(str(model.with_name("seeded.py"))), model.with_suffix(".weights")
    if not weights.exists():
        weights = folder / weights.name
        weights.write_bytes(seeded["weights"](model))
    reference = dict(np.load(model.with_suffix(".reference.npz")))
    return [model, "--weights", weights], {"input": seeded["image"](model)}, reference


def check(model: Path, key: str, trials: int, folder: Path) -> bool:
    arguments, inputs, reference = case(model, folder)
    np.savez(folder / "in.npz", **inputs)
    status = json.loads(tunefarm_cli("submit", *arguments, "--key", key, "--trials", trials, "--no-history", "--json"))
    exported = json.loads(tunefarm_cli("export", status["name"], "-o", folder / "bundle", "--json"))
    board = ("--key", key, "--trust-stock-servers")
    tunefarm_cli("run", folder / "bundle", *board, "--inputs", folder / "in.npz", "--outputs", folder / "out.npz")
    outputs = np.load(folder / "out.npz")
    error = max(relative_error(outputs[name], array) for name, array in reference.items())
    outcomes = [one["outcome"] for one in json.loads(tunefarm_cli("trials", status["name"], "--format", "json"))]
    print(
        f"{model.name} on {key}, {status['device']}: {outcomes.count('ok')} of {len(outcomes)} trials ok, "
        f"error {error:.1e}, warnings {exported['warnings']}",
        flush=True,
    )
    return error <= TOLERANCES["float32"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--only", default="*", help="a pattern for the models' names")
    parser.add_argument("--on", nargs="+", default=["cpu", "nano"], choices=["cpu", "nano", "nano-by-proxy"])
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--python", default=sys.executable, help="for the simulated Nano's agent")
    options = parser.parse_args()
    models = [*options.folder.glob(f"{options.only}.cfg"), *options.folder.glob(f"{options.only}.onnx")]
    with tempfile.TemporaryDirectory() as name, Rig(Path(name, "rig")) as rig:
        tracker = rig.tracker(official=True)
        os.environ.update(TVM_TRACKER_PORT=str(tracker.address.port), TUNEFARM_RESULTS=name)
        for key in options.on:
            if key == "cpu":
                rig.stock_server(key, tracker, official=True)
            else:
                way = ["--tracker", tracker.address] if key == "nano" else ["--proxy", rig.proxy(tracker).address]
                sim = [sys.executable, "-m", "tunefarm", "sim", "--key", key, "--python", options.python, *way]
                rig.process("sim", sim)
        matched = [check(model, key, options.trials, Path(name)) for key in options.on for model in sorted(models)]
    sys.exit(0 if matched and all(matched) else 1)


if __name__ == "__main__":
    main()
