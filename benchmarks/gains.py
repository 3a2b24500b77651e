"""What tuning gains on whole models, timed outside the job.

    python -m benchmarks.gains DIR MODEL... [--time-limit 3m] [--precision int8 --pictures FOLDER]

Each model is tuned from an empty history, and its bundle is timed in pairs against one of default schedules.
What DIR already holds is kept. Any other bundle in DIR/MODEL, such as an earlier release's, is timed too.
"""

import argparse
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.layers import this_machine
from benchmarks.models import BenchModel, gain_text
from benchmarks.peers import ENDLESS_TRIALS, add_precision_options, precision_flags, tunefarm_cli
from tunefarm.core.device import Device


def tune(source: str, folder: Path, time_limit: str, flags: Sequence[str]) -> dict:
    """The job's status, with the time of the whole command."""
    kept, results = folder / "status.json", ("--results", folder / "results")
    if not kept.exists():
        started = time.monotonic()
        budget = ("--trials", ENDLESS_TRIALS, "--time-limit", time_limit, *flags)
        status = json.loads(tunefarm_cli("submit", source, "--name", "gains", *budget, *results, "--json"))
        status["wall_s"] = time.monotonic() - started
        tunefarm_cli("export", "gains", "-o", folder / "tuned", "--random-weights", *results)
        kept.write_text(json.dumps(status))
    return json.loads(kept.read_text())


def default_bundle(source: str, folder: Path, device: Device, options: argparse.Namespace) -> Path:
    """An int8 one is a job's too, so that the same layers stay in float."""
    bundle, results = folder / "default", ("--results", folder / "default-results")
    if options.precision != "int8":
        model = BenchModel(source, device)
        return model.write(model.defaults(), bundle)
    if not bundle.exists():
        tunefarm_cli("submit", source, "--name", "gains", "--trials", 0, *precision_flags(options), *results)
        tunefarm_cli("export", "gains", "-o", bundle, "--random-weights", *results)
    return bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("models", nargs="+", help="built-in names, .cfg or .onnx files")
    parser.add_argument("--time-limit", default="3m")
    parser.add_argument("--samples", type=int, default=12)
    add_precision_options(parser)
    options = parser.parse_args()
    print("| Model | Trials | Whole job, s | The sums promise | The job says | Timed outside it |\n|-|-:|-:|-:|-|-|")
    found = []
    for source in options.models:
        folder = options.folder / Path(source).stem
        folder.mkdir(parents=True, exist_ok=True)
        status = tune(source, folder, options.time_limit, precision_flags(options))
        with this_machine() as runner:
            default = default_bundle(source, folder, runner.board.device, options)
            gain, outside = gain_text(runner, default, folder / "tuned", options.samples)
            for other in {path.parent for path in folder.glob("*/graph.json")} - {default, folder / "tuned"}:
                outside += f"; the defaults over {other.name}: {gain_text(runner, other, default, options.samples)[1]}"
        found.append(gain.ratio)
        own = "{:.3f} ({:.3f} to {:.3f})".format(status["speedup"], *status["speedup_range"])
        spent = f"{status['trials_done']} | {status['wall_s']:.0f} | {status['baseline_ms'] / status['latency_ms']:.3f}"
        print(f"| {folder.name} | {spent} | {own} | {outside} |", flush=True)
    print(f"Geometric mean: {statistics.geometric_mean(found):.3f}")


if __name__ == "__main__":
    main()
