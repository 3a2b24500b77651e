"""What a colleague gets from a shared history: the time to import it, and the bundle's latency beside the original's.

    python -m benchmarks.sharing DIR yolov3-tiny --trials 600

It tunes, shares, imports into an empty results folder, exports both, and times them in turn. The tuning is kept in
DIR, so a second run repeats only the rest. It fails unless the import takes under a fifth of the tuning's time, and its
bundle is within 5% of the original's latency; equal code, within the noise of that.
"""

import argparse
import json
import shutil
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.peers import enter, race, time_over, tune_ours, tunefarm_cli, write_input
from tunefarm.core.model import ModelSpec
from tunefarm.device.onboard.members import LIBRARY
from tunefarm.models import load_model

_MOST_TIME, _MOST_LATENCY = 0.2, 1.05


def share(model: Path, original: Path, copy: Path) -> float:
    """Gives the time of the import, the command's own start included."""
    shutil.rmtree(copy, ignore_errors=True)
    shared = copy.with_suffix(".json")
    tunefarm_cli("history", "export", "peers", "-o", shared, "--results", original)
    started = time.monotonic()
    tunefarm_cli("history", "import", shared, "--model", model, "--name", "shared", "--results", copy)
    import_s = time.monotonic() - started
    tunefarm_cli("export", "shared", "-o", copy / "bundle", "--results", copy)
    return import_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("model", help="a built-in name, a .cfg or an .onnx file, with one input")
    parser.add_argument("--trials", type=int, default=600)
    parser.add_argument("--tune-only", action="store_true")
    options = parser.parse_args()
    folder = options.folder
    model, original, copy = folder / "model.onnx", folder / "original", folder / "imported"
    folder.mkdir(parents=True, exist_ok=True)
    model.write_bytes(load_model(ModelSpec(options.model)).onnx)
    write_input(folder, model.read_bytes())
    enter(original, "tunefarm", "bundle", partial(tune_ours, model, ["--trials", options.trials]))
    if options.tune_only:
        return
    tuning_s, import_s = json.loads((original / "entry.json").read_text())["tuning_s"], share(model, original, copy)
    samples = race(folder, {f"{one.name}-run": ("tunefarm", one / "bundle") for one in (original, copy)})
    ratio, low, high = time_over(samples, "imported-run", "original-run")
    same = len({(one / "bundle" / LIBRARY).read_bytes() for one in (original, copy)}) == 1
    print(f"Tuning took {tuning_s:.0f} s and the import {import_s:.1f} s, which is {import_s / tuning_s:.1%} of that.")
    print(f"The two bundles' {LIBRARY} are {'the same' if same else 'not the same'}, byte for byte.")
    print(f"The import takes {ratio:.3f} times as long as the original (95% interval {low:.3f} to {high:.3f}).")
    if import_s >= _MOST_TIME * tuning_s or (low if same else ratio) > _MOST_LATENCY:
        sys.exit("That misses the goal.")


if __name__ == "__main__":
    main()
