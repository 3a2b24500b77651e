"""The time a frame of a 720p video takes outside the model, for bundles' own `detect` and for Ultralytics' `predict`.

    python -m benchmarks.frames PICTURE BUNDLE... [--ultralytics PYTHON MODEL.onnx]

The video pans over the picture. A bundle brings its own run.py, so one of an earlier release measures that release.
PYTHON is an interpreter that has Ultralytics and ONNX Runtime.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import cv2

FRAMES, WARM_UP = 100, 10
WIDTH, HEIGHT = 1280, 720
_QUIET = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false", "ORT_DISABLE_TELEMETRY": "1"}
_PREDICT = """
import json, sys
from ultralytics import YOLO, settings
settings.update(sync=False)
for result in YOLO(sys.argv[1]).predict(sys.argv[2], stream=True, conf=0.25, iou=0.45, verbose=False):
    print(json.dumps({"times_ms": {"infer": result.speed["inference"]}}), flush=True)
"""


class Turn(NamedTuple):
    frame_ms: float
    between_runs_ms: float
    """A frame less its own run of the model, which the work beside it may have slowed."""
    beyond_model_ms: float
    """A frame less the model timed alone, so that such slowing and the copying of tensors count."""


def write_video(picture: Path, path: Path) -> None:
    scene = cv2.resize(cv2.imread(str(picture)), (WIDTH + FRAMES, HEIGHT))
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, (WIDTH, HEIGHT))
    for left in range(FRAMES):
        video.write(scene[:, left : left + WIDTH].copy())
    video.release()


def watch(*command: str | Path) -> tuple[float, float]:
    """The medians of a frame's time and of the model's in it, from when each frame's line is printed."""
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, text=True, env=os.environ | _QUIET, stdout=subprocess.PIPE, stderr=log) as child:
            lines = [(time.perf_counter(), line) for line in child.stdout if "times_ms" in line][WARM_UP:]
        if child.returncode:
            log.seek(0)
            sys.exit(f"{log.read()}{command[0]} ended with status {child.returncode}.")
    frame_ms = statistics.median(1000 * (later[0] - earlier[0]) for earlier, later in pairwise(lines))
    return frame_ms, statistics.median(json.loads(line.lstrip("[,"))["times_ms"]["infer"] for _, line in lines)


def bundle_turn(bundle: Path, video: Path) -> Turn:
    program = [sys.executable, bundle / "run.py"]
    frame_ms, infer_ms = watch(*program, "detect", video, "--json")
    alone = subprocess.run([*program, "--repeat", str(FRAMES), "--json"], capture_output=True, check=True)
    return Turn(frame_ms, frame_ms - infer_ms, frame_ms - json.loads(alone.stdout)["median_ms"])


def ultralytics_turn(python: str, model: str, video: Path) -> Turn:
    """Nothing runs beside its model, so the two measures are one."""
    frame_ms, infer_ms = watch(python, "-c", _PREDICT, model, video)
    return Turn(frame_ms, frame_ms - infer_ms, frame_ms - infer_ms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", type=Path)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--ultralytics", nargs=2, metavar=("PYTHON", "MODEL"))
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    entries: dict[str, Callable[[Path], Turn]] = {str(each): partial(bundle_turn, each) for each in options.bundles}
    if options.ultralytics:
        entries["Ultralytics"] = partial(ultralytics_turn, *options.ultralytics)
    with tempfile.TemporaryDirectory() as folder:
        write_video(options.picture, video := Path(folder, "video.mp4"))
        turns = [[entry(video) for entry in entries.values()] for _ in range(options.turns)]
    print("| | A frame, ms | Between runs of the model | Beyond the model alone |\n|-|-|-|-|")
    for name, own in zip(entries, zip(*turns, strict=True), strict=True):
        quartiles = (statistics.quantiles(column) for column in zip(*own, strict=True))
        print(f"| {name} |", *(f"{middle:.1f} ({low:.1f} to {high:.1f}) |" for low, middle, high in quartiles))


if __name__ == "__main__":
    main()
