"""What `detect` and `classify` print: answers on standard output as they come, and times on standard error."""

import json
import statistics
import sys
import time
from collections import deque
from typing import Any, Deque, Dict, Sequence

import numpy as np

from .answers import Answer, Classification
from .detect_options import Options
from .sources import Frame, Image, Source
from .terminal import plain_name

_TIMED_FRAMES = 10000
"""A camera runs for days, so only the latest frames' times are kept."""


def _row(found: Answer) -> Dict[str, Any]:
    row = {"label": found.label, "class_id": found.class_id, "score": round(found.score, 4)}
    if isinstance(found, Classification):
        return row
    row["box"] = [round(value, 1) for value in found.box]
    if found.keypoints is not None:
        row["keypoints"] = [[round(x, 1), round(y, 1), round(confidence, 4)] for x, y, confidence in found.keypoints]
    if found.mask is not None:
        row["mask_pixels"] = int(np.count_nonzero(found.mask))
    return row


def _line(found: Answer) -> str:
    box = "" if isinstance(found, Classification) else " " + "".join(f"{value:6.0f}" for value in found.box)
    return f"  {plain_name(found.label):16} {found.score:.2f}{box}"


class Report:
    def __init__(self, source: Source, options: Options) -> None:
        self._is_single, self._as_json, self._classifies = isinstance(source, Image), options.as_json, bool(options.top)
        self._times_ms: Deque[Dict[str, float]] = deque(maxlen=_TIMED_FRAMES)
        self._count = 0
        self._first_s = self._last_s = 0.0

    def add(self, number: int, frame: Frame, answers: Sequence[Answer], times_ms: Dict[str, float]) -> None:
        if self._as_json:
            text = self._json(number, frame, answers, times_ms)
        else:
            heading = (
                f"{plain_name(frame.path or f'frame {number}')}:{'' if self._classifies else f' {len(answers)} found'}"
            )
            text = "\n".join([heading, *map(_line, answers)]) + "\n"
        print(text, end="", flush=True)
        self._last_s = time.perf_counter()
        if not self._count:
            self._first_s = self._last_s
        self._count += 1
        self._times_ms.append(times_ms)

    def _json(self, number: int, frame: Frame, answers: Sequence[Answer], times_ms: Dict[str, float]) -> str:
        rows = list(map(_row, answers))
        if self._is_single:
            return json.dumps(rows) + "\n"
        times = {phase: round(time_ms, 3) for phase, time_ms in times_ms.items()}
        field = "classes" if self._classifies else "detections"
        record = {"frame": number, "file": frame.path, field: rows, "times_ms": times}
        return f"{',' if self._count else '['}{json.dumps(record)}\n"

    def close(self, simulated: bool, dropped: int) -> None:
        if not self._count:
            return
        if self._as_json and not self._is_single:
            print("]", flush=True)
        medians = {phase: statistics.median(each[phase] for each in self._times_ms) for phase in self._times_ms[0]}
        total_ms = statistics.median(sum(each.values()) for each in self._times_ms)
        parts = ", ".join(f"{phase} {time_ms:.2f}" for phase, time_ms in medians.items())
        frames = "1 frame" if self._count == 1 else f"{self._count} frames, median"
        notes = [f"{frames}: {total_ms:.2f} ms ({parts})."]
        if self._count > 1:
            notes.append(f"{(self._count - 1) / (self._last_s - self._first_s):.1f} frames a second.")
        if dropped:
            notes.append(f"{dropped} more were passed over, to keep up with the source.")
        if simulated:
            notes.append("The board is simulated, and so are these times.")
        print(*notes, file=sys.stderr)
