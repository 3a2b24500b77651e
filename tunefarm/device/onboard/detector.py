"""The loop of `detect`: read, prepare, infer, decode, report. Who infers is the caller's business."""

import ctypes
import itertools
import json
import statistics
import sys
import time
from collections import deque
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Callable, Dict, List, Mapping, Sequence

from .boxes import Decoder
from .detect_options import DetectError, Options
from .drawing import Detection, Writer, draw
from .executor import cautions
from .labels import read_labels
from .pictures import Fit
from .sources import Frame, Image, Source, open_source

if TYPE_CHECKING:
    from typing import Deque

    from .boxes import Array

Infer = Callable[[Dict[str, "Array"]], Mapping[str, "Array"]]

_TIMED_FRAMES = 10000
"""A camera runs for days, so only the latest frames' times are kept."""


class Detector:
    """Checks all that the user gave when it is made, so that a mistake shows before any bundle or board is loaded."""

    def __init__(self, graph: Mapping[str, Any], options: Options, runtime: ctypes.CDLL) -> None:
        options.check()
        self._graph, self._options = graph, options
        self._input, self._shape = _image_input(graph)
        self._decoder = Decoder(runtime, graph["heads"], self._shape[3], self._shape[2])
        self._letterbox = graph["letterbox"] if options.letterbox is None else options.letterbox
        self._labels = read_labels(options.names, max(head["classes"] for head in graph["heads"]))
        self._source = open_source(options.source)
        self._writer = Writer(options.output, self._source) if options.output else None

    def run(self, infer: Infer, is_simulated: Callable[[], bool] = lambda: False) -> None:
        """Prints each frame's detections. Whatever ends it, what was printed and written so far is whole."""
        for caution in cautions(self._graph):
            print("note:", caution, file=sys.stderr)
        report = _Report(self._source, self._options.as_json)
        with ExitStack() as stack:
            stack.callback(lambda: report.close(is_simulated()))
            stack.callback(self._source.close)
            if self._writer:
                stack.callback(self._writer.close)
            self._loop(infer, report)
        if self._source.skipped:
            raise DetectError("\n".join(["Some images were left out:", *self._source.skipped]))

    def _loop(self, infer: Infer, report: "_Report") -> None:
        frames, fit = self._source.frames(), None
        for number in itertools.islice(itertools.count(), self._options.frames):
            clock = _Clock()
            frame = next(frames, None)
            if frame is None:
                return
            clock.lap("read")
            if fit is None or fit.picture_shape != frame.picture.shape:
                fit = Fit(frame.picture.shape, self._shape, self._letterbox)
            inputs = {self._input: fit.prepare(frame.picture)}
            clock.lap("prepare")
            if number == 0:
                # The first run also pays for sending the bundle to a board, and for waking the GPU.
                infer(inputs)
                clock.restart()
            outputs = infer(inputs)
            clock.lap("infer")
            detections = self._detections(outputs, fit)
            clock.lap("decode")
            if self._writer:
                draw(frame.picture, detections)
                self._writer.write(frame)
                clock.lap("draw")
            report.add(number, frame, detections, clock.laps_ms)

    def _detections(self, outputs: Mapping[str, "Array"], fit: Fit) -> List[Detection]:
        options = self._options
        boxes = self._decoder.boxes(outputs, options.min_score, options.max_overlap, options.max_boxes)
        rows = zip(boxes.classes.tolist(), boxes.scores.tolist(), fit.to_pixels(boxes.corners).tolist())
        return [Detection(self._labels[class_id], class_id, score, box) for class_id, score, box in rows]


def _image_input(graph: Mapping[str, Any]) -> "tuple[str, Sequence[int]]":
    if not graph["heads"]:
        raise DetectError(
            "This bundle has no [yolo] or [region] heads, so its outputs cannot be turned into boxes. "
            "Use `run` to get them as they are."
        )
    name, shape = graph["inputs"][0]["name"], graph["inputs"][0]["shape"]
    if len(graph["inputs"]) != 1 or len(shape) != 4 or shape[0] != 1 or shape[1] not in (1, 3):
        raise DetectError(
            f"This bundle takes {'x'.join(map(str, shape))}, but detect gives one colour or grey picture at a time."
        )
    return name, shape


class _Clock:
    def __init__(self) -> None:
        self.laps_ms: Dict[str, float] = {}
        self.restart()

    def restart(self) -> None:
        self._since = time.perf_counter()

    def lap(self, phase: str) -> None:
        self.laps_ms[phase] = 1000 * (time.perf_counter() - self._since)
        self.restart()


class _Report:
    """Results go to standard output as they come, and the times to standard error at the end."""

    def __init__(self, source: Source, as_json: bool) -> None:
        self._is_single, self._as_json = isinstance(source, Image), as_json
        self._times_ms: Deque[Dict[str, float]] = deque(maxlen=_TIMED_FRAMES)
        self._count = 0

    def add(self, number: int, frame: Frame, detections: Sequence[Detection], times_ms: Dict[str, float]) -> None:
        if self._as_json:
            text = self._json(number, frame, detections, times_ms)
        else:
            lines = [f"{frame.path or f'frame {number}'}: {len(detections)} found"]
            for found in detections:
                lines.append(f"  {found.label:16} {found.score:.2f} " + "".join(f"{v:6.0f}" for v in found.box))
            text = "\n".join(lines) + "\n"
        # Python 3.6 under systemd writes ASCII only, and a name must not stop the detector.
        encoding = sys.stdout.encoding or "ascii"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
        self._count += 1
        self._times_ms.append(times_ms)

    def _json(self, number: int, frame: Frame, detections: Sequence[Detection], times_ms: Dict[str, float]) -> str:
        rows = [
            {"label": found.label, "score": round(found.score, 4), "box": [round(value, 1) for value in found.box]}
            for found in detections
        ]
        if self._is_single:
            return json.dumps(rows) + "\n"
        times = {phase: round(time_ms, 3) for phase, time_ms in times_ms.items()}
        record = {"frame": number, "file": frame.path, "detections": rows, "times_ms": times}
        return f"{',' if self._count else '['}{json.dumps(record)}\n"

    def close(self, simulated: bool) -> None:
        if not self._count:
            return
        if self._as_json and not self._is_single:
            print("]", flush=True)
        medians = {phase: statistics.median(each[phase] for each in self._times_ms) for phase in self._times_ms[0]}
        total_ms = statistics.median(sum(each.values()) for each in self._times_ms)
        parts = ", ".join(f"{phase} {time_ms:.2f}" for phase, time_ms in medians.items())
        frames = "1 frame" if self._count == 1 else f"{self._count} frames, median"
        note = " The board is simulated, and so are these times." if simulated else ""
        print(f"{frames}: {total_ms:.2f} ms ({parts}).{note}", file=sys.stderr)
