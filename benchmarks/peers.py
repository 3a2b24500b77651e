"""tunefarm against stock MetaSchedule, ONNX Runtime and OpenVINO: the time to tune, and the model's latency.

    python -m benchmarks.peers DIR --quick           three single layers
    python -m benchmarks.peers DIR yolov3-tiny       a whole model
    python -m benchmarks.peers DIR a.onnx b.onnx --trials 0 --seconds 120 --stock --openvino
    python -m benchmarks.peers DIR a.onnx --precision int8 --pictures FOLDER --seconds 120 --openvino PYTHON

OpenVINO is not among the project's dependencies: install it with `pip install --no-deps openvino`. For int8 it needs
NNCF too, so `pip install openvino nncf` in another environment, and give that one's Python.

In int8, each peer quantises the model by its own recipe. A file that is quantised already goes to all as it is.

Every tuner starts from an empty history and runs alone. What DIR already holds is kept, so a long comparison can be
made in several sittings; the race at the end always times all entries together, taking turns.
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from benchmarks.layers import LAYERS, this_machine
from tunefarm.core.arrays import TOLERANCES, relative_error
from tunefarm.core.model import ModelSpec
from tunefarm.core.pairs import Gain, gain_of, sample_of
from tunefarm.models import load_model
from tunefarm.models.for_peers import as_int8, is_quantised, peer_model

ENDLESS_TRIALS = 100_000
_SAMPLES, _SAMPLE_S = 8, 1.0
_PEERS = ("onnxruntime", "openvino")

Entries = dict[str, tuple[str, Path]]
"""Each one's kind of runtime, and the file that it loads."""
Samples = list[dict[str, list[float]]]
"""For each sample, each entry's turns."""


def tunefarm_cli(*arguments: object) -> str:
    command = [sys.executable, "-m", "tunefarm", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def add_precision_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=["float32", "int8"], default="float32")
    parser.add_argument("--pictures", metavar="FOLDER", help="submit's --samples, which calibrate int8")
    parser.add_argument("--max-loss", help="as for submit")


def precision_flags(options: argparse.Namespace) -> list[str]:
    """For `submit`."""
    given = {"--precision": options.precision, "--samples": options.pictures, "--max-loss": options.max_loss}
    return [word for flag, value in given.items() if value for word in (flag, value)]


def tune_ours(model: Path, budget: Sequence[object], folder: Path) -> float:
    started = time.monotonic()
    tunefarm_cli("submit", model, "--name", "peers", *budget, "--results", folder)
    tuning_s = time.monotonic() - started
    tunefarm_cli("export", "peers", "-o", folder / "bundle", "--results", folder)
    return tuning_s


def tune_stock(model: Path, layout: str | None, trials: int, folder: Path) -> float:
    from benchmarks import stock

    with this_machine() as runner:
        device = runner.board.device
    if layout:
        return stock.tune_model(model.read_bytes(), layout, device, trials, folder)
    stock.export(stock.lower(model.read_bytes(), "NCHW"), device, folder / "lib.so")
    return 0.0


def quantise_for_onnxruntime(model: Path, written: str, folder: Path) -> float:
    (folder / written).write_bytes(as_int8(model.read_bytes()))
    return 0.0


def quantise_for_openvino(model: Path, python: str, folder: Path) -> float:
    command = [python, "-m", "benchmarks.nncf_int8", model, model.with_name("input.npy"), folder / "int8.xml"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return 0.0


def enter(folder: Path, kind: str, artifact: str, tune: Callable[[Path], float]) -> None:
    if not (folder / "entry.json").exists():
        folder.mkdir(exist_ok=True)
        (folder / "entry.json").write_text(json.dumps({"kind": kind, "artifact": artifact, "tuning_s": tune(folder)}))


def _turn_ms(process: subprocess.Popen) -> float:
    """It is stopped between its turns, so that its spinning threads take no core from the others."""
    process.send_signal(signal.SIGCONT)
    print(file=process.stdin, flush=True)
    turn_ms = float(process.stdout.readline())
    process.send_signal(signal.SIGSTOP)
    return turn_ms


def _sample(folder: Path, entries: Entries, names: Sequence[str], openvino_python: str) -> dict[str, list[float]]:
    """Each entry's turns, in a new process each. They run in this order and then backwards, again and again."""
    with ExitStack() as stack:
        processes = {}
        for name in names:
            command = [
                openvino_python if entries[name][0] == "openvino" else sys.executable,
                "-m",
                "benchmarks.contestant",
                *entries[name],
                folder / "input.npy",
                folder / name,
            ]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes[name] = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(processes[name].kill)
            _turn_ms(processes[name])
        turns_ms: dict[str, list[float]] = {name: [] for name in names}
        ends_s = time.monotonic() + _SAMPLE_S * len(names)
        while time.monotonic() < ends_s:
            for name in (*names, *reversed(names)):
                turns_ms[name].append(_turn_ms(processes[name]))
    return turns_ms


def _with_rows_matched(output: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Reorders the rows so that they lie nearest to the reference's, and uses each once."""
    rows, wanted = (each.reshape(-1, each.shape[-1]) for each in (output, reference))
    _, order = linear_sum_assignment(cdist(wanted, rows, "chebyshev"))
    return rows[order].reshape(output.shape)


def _agree(output: np.ndarray, reference: np.ndarray, quantised: bool, ranked: bool) -> bool:
    """Recipes for int8 differ in their answers. `tunefarm accuracy` judges those."""
    if quantised:
        return output.shape == reference.shape and bool(np.isfinite(output).all())
    if ranked:
        output = _with_rows_matched(output, reference)
    return relative_error(output, reference) <= TOLERANCES["float32"]


def race(
    folder: Path, entries: Entries, quantised: bool = False, openvino_python: str = sys.executable, ranked: bool = False
) -> Samples:
    """The first entry gives the reference outputs. A `ranked` model's TopK may swap rows at a near tie."""
    orders = [list(entries)[:: -1 if number % 2 else 1] for number in range(_SAMPLES)]
    samples = [_sample(folder, entries, names, openvino_python) for names in orders]
    reference, *others = (list(np.load(folder / f"{name}.npz").values()) for name in entries)
    for name, outputs in zip(list(entries)[1:], others, strict=True):
        if not all(map(partial(_agree, quantised=quantised, ranked=ranked), outputs, reference)):
            sys.exit(f"{name} gives other outputs than {next(iter(entries))}.")
    return samples


def latency_ms(samples: Samples, name: str) -> float:
    return statistics.median(turn_ms for sample in samples for turn_ms in sample[name])


def time_over(samples: Samples, name: str, other: str) -> Gain:
    return gain_of([sample_of(sample[name], sample[other]) for sample in samples])


def write_input(folder: Path, graph: bytes) -> None:
    shape = [axis.dim_value for axis in onnx.load_from_string(graph).graph.input[0].type.tensor_type.shape.dim]
    np.save(folder / "input.npy", np.random.default_rng(0).random(shape, np.float32))


def enter_peers(model: Path, options: argparse.Namespace) -> None:
    folder = model.parent
    if options.precision == "int8" and not is_quantised(model.read_bytes()):
        written = f"{folder.name}-qdq.onnx"
        enter(folder / "onnxruntime", "onnxruntime", written, partial(quantise_for_onnxruntime, model, written))
        if options.openvino:
            enter(folder / "openvino", "openvino", "int8.xml", partial(quantise_for_openvino, model, options.openvino))
        return
    for peer in _PEERS if options.openvino else _PEERS[:1]:
        enter(folder / peer, peer, f"../{model.name}", lambda _: 0.0)


def compare(folder: Path, source: str, options: argparse.Namespace) -> dict[str, float]:
    """Each entry's latency over that of the faster peer."""
    folder.mkdir(parents=True, exist_ok=True)
    model = folder / "model.onnx"
    spec, in_int8 = ModelSpec(source), options.precision == "int8"
    # The peers' quantisers look for the patterns that exporters write, so they get the file as it came.
    model.write_bytes(peer_model(spec, Path(), load_model(spec)) if in_int8 else load_model(spec).onnx)
    write_input(folder, model.read_bytes())
    enter_peers(model, options)
    for trials in options.trials:
        budget = ["--trials", trials, *precision_flags(options)]
        enter(folder / f"tunefarm-{trials}", "tunefarm", "bundle", partial(tune_ours, model, budget))
    for seconds in options.seconds:
        budget = ["--trials", ENDLESS_TRIALS, "--time-limit", f"{seconds}s", *precision_flags(options)]
        enter(folder / f"tunefarm-{seconds}s", "tunefarm", "bundle", partial(tune_ours, model, budget))
    for layout in () if in_int8 else options.stock:
        name = f"stock-{layout}-{options.stock_trials}" if layout != "unscheduled" else "tvm-unscheduled"
        tune = partial(tune_stock, model, None if layout == "unscheduled" else layout, options.stock_trials)
        enter(folder / name, "tvm", "lib.so", tune)
    found = {path.parent.name: json.loads(path.read_text()) for path in sorted(folder.glob("*/entry.json"))}
    entries = {name: (one["kind"], folder / name / one["artifact"]) for name, one in found.items()}
    ranked = any(node.op_type == "TopK" for node in onnx.load(model).graph.node)
    samples = race(folder, entries, in_int8, options.openvino or sys.executable, ranked)
    peer = min((name for name in _PEERS if name in found), key=partial(latency_ms, samples))
    print(f"\n{folder.name}\n| Entry | Tuning, s | Latency, ms | Against {peer} (95%) |\n|-|-|-|-|")
    ratios = {name: time_over(samples, name, peer) for name in found}
    for name, ratio in ratios.items():
        against = "{:.3g} ({:.3g} to {:.3g})".format(*ratio)
        print(f"| {name} | {found[name]['tuning_s']:.0f} | {latency_ms(samples, name):.3g} | {against} |", flush=True)
    return {name: one.ratio for name, one in ratios.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help="built-in names, .cfg or .onnx files, each with one input")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--trials", type=int, nargs="*", help="one tunefarm entry for each")
    parser.add_argument("--seconds", type=int, nargs="*", default=[], help="the same, with a time limit")
    parser.add_argument("--openvino", nargs="?", const=sys.executable, metavar="PYTHON", help="the one that has it")
    add_precision_options(parser)
    parser.add_argument("--stock", nargs="*", default=["NCHW", "NHWC"], choices=["NCHW", "NHWC", "unscheduled"])
    parser.add_argument("--stock-trials", type=int)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.trials is None:
        options.trials = [48] if options.quick else [0, 300, 1000]
    options.stock_trials = options.stock_trials or (64 if options.quick else 1600)
    layers = [str(layer.write_cfg(options.folder)) for layer in LAYERS] if options.quick else []
    ratios = [compare(options.folder / Path(source).stem, source, options) for source in (*layers, *options.models)]
    print("\nGeometric mean against the faster peer")
    for name in sorted(set.intersection(*map(set, ratios)) if ratios else ()):
        print(f"{name}: {statistics.geometric_mean(each[name] for each in ratios):.2f}")


if __name__ == "__main__":
    main()
