"""What the history is worth: yolov3-tiny at 320×320, from cold, and with a third of the trials after a job at 416×416.

DIR is the folder of a tunefarm entry of `benchmarks.peers` for yolov3-tiny. It is copied, not changed.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from benchmarks.peers import race, time_over, tunefarm_cli, write_input
from tunefarm.core.model import ModelSpec
from tunefarm.models import load_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--trials", type=int, default=300)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, entries = Path(name), {}
        model = folder / "model.onnx"
        model.write_bytes(load_model(ModelSpec("yolov3-tiny", input_shapes={"": (1, 3, 320, 320)})).onnx)
        write_input(folder, model.read_bytes())
        shutil.copytree(options.folder, folder / "warm-results")
        third = options.trials // 3
        for entry, start, trials in (
            ("cold", "cold", options.trials),
            ("cold-third", "other", third),
            ("warm-third", "warm", third),
        ):
            results = ("--results", folder / f"{start}-results")
            tunefarm_cli("submit", model, "--name", entry, "--trials", trials, *results)
            tunefarm_cli("export", entry, "-o", folder / entry, *results)
            entries[entry] = ("tunefarm", folder / entry)
        samples = race(folder, entries)
        for entry in entries:
            print(
                "{}: {:.3f} ({:.3f} to {:.3f}) of the cold job's time".format(entry, *time_over(samples, entry, "cold"))
            )


if __name__ == "__main__":
    main()
