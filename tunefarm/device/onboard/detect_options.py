"""What a user can ask of `detect`. Both command lines take their defaults and help from here; it needs no OpenCV."""

from typing import NamedTuple, Optional

MIN_SCORE = 0.25
MAX_OVERLAP = 0.45
MAX_BOXES = 500

HELP = {
    "source": "An image, a folder, a video, a camera's number or device, a stream's URL or a GStreamer pipeline.",
    "names": "A file with a class name a line, or `coco`.",
    "output": "Where to write the annotated image, folder or video (.mp4, .avi, .mkv).",
    "min_score": "Keep boxes whose score is above this.",
    "max_overlap": "Drop a box whose IoU with a better one of its class is above this.",
    "max_boxes": "Keep at most this many boxes a frame, best first.",
    "letterbox": "Keep the picture's proportions, or stretch it. Default: as the cfg's letter_box says.",
    "frames": "Stop after this many frames.",
}


class DetectError(Exception):
    """The user gave something that cannot be used."""


class Options(NamedTuple):
    source: str
    names: Optional[str] = None
    output: Optional[str] = None
    min_score: float = MIN_SCORE
    max_overlap: float = MAX_OVERLAP
    max_boxes: int = MAX_BOXES
    letterbox: Optional[bool] = None
    frames: Optional[int] = None
    as_json: bool = False

    def check(self) -> None:
        if not 0 < self.min_score < 1:
            raise DetectError(f"--min-score must be above 0 and below 1, not {self.min_score:g}.")
        if not 0 <= self.max_overlap <= 1:
            raise DetectError(f"--max-overlap must be from 0 to 1, not {self.max_overlap:g}.")
        for option, count in (("--max-boxes", self.max_boxes), ("--frames", self.frames)):
            if count is not None and count < 1:
                raise DetectError(f"{option} must be at least 1, not {count}.")
