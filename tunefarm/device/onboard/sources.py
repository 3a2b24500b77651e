"""Where frames come from: an image, a folder, a video, or something live."""

import mmap
import os
import re
import struct
from typing import Iterator, List, NamedTuple, Optional, Sequence
from urllib.parse import unquote

import numpy as np

from .answers import Array
from .detect_options import IMAGE_SUFFIXES, DetectError, is_image
from .images import read_image
from .opencv import cv2
from .orientation import Orientation, video_orientation

_USUAL_FPS = 30.0
_LEAST_SHARE_READ = 0.95
"""Some containers only estimate their frame count."""


class Frame(NamedTuple):
    picture: Array
    """BGR or BGRx bytes."""
    path: Optional[str] = None
    """Of an image file."""


class Source:
    fps = _USUAL_FPS
    is_live = False
    """It goes on whether or not its frames are read."""
    paths: Sequence[str] = ()
    """The files that it reads, if its name is not one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.skipped: List[str] = []
        """Why each file that could not be read was left out."""

    def frames(self) -> Iterator[Frame]:
        raise NotImplementedError

    def close(self) -> None:
        pass


class Image(Source):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        # A bad file should be refused before anyone waits for a board.
        read_image(path)

    def frames(self) -> Iterator[Frame]:
        yield Frame(read_image(self.name), self.name)


class Folder(Source):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        try:
            names = sorted(os.listdir(path))
        except OSError as error:
            raise DetectError(f"{path} cannot be read: {error.strerror}.") from error
        # macOS leaves a hidden `._NAME.jpg` beside each file that it copies.
        shown = [os.path.join(path, name) for name in names if name[0] != "."]
        # Alone, a GIF is a video; among pictures, its first frame counts.
        self.paths = [each for each in shown if is_image(each) or each.lower().endswith(".gif")]
        self.others = sorted(os.path.basename(each) for each in set(shown) - set(self.paths))
        if not self.paths:
            raise DetectError(f"{path} holds no images ({', '.join(IMAGE_SUFFIXES)}).")

    def frames(self) -> Iterator[Frame]:
        for path in self.paths:
            try:
                yield Frame(read_image(path), path)
            except DetectError as error:
                self.skipped.append(str(error))


class Video(Source):
    """A file, a camera, a stream or a pipeline."""

    def __init__(self, name: str, capture: "cv2.VideoCapture", advice: str, is_camera: bool = False) -> None:
        super().__init__(name)
        if not capture.isOpened():
            raise DetectError(f"{name} cannot be opened. {advice}")
        self._capture, self._advice, self._is_camera = capture, advice, is_camera
        fps = capture.get(cv2.CAP_PROP_FPS)
        self.fps = fps if 0 < fps <= 1000 else _USUAL_FPS
        is_file, stated_frames = os.path.isfile(name), capture.get(cv2.CAP_PROP_FRAME_COUNT)
        self._stated_frames = stated_frames if is_file else 0
        # A URL or a pipeline that plays a recording knows its length.
        self.is_live = is_camera or not (is_file or stated_frames > 0)
        # A phone stores frames as its sensor gives them. Only some OpenCVs turn them, and none mirrors them.
        self._orientation = _stated_orientation(name) if is_file else None
        if hasattr(cv2, "CAP_PROP_ORIENTATION_AUTO") and capture.getBackendName() == "FFMPEG":
            capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, int(self._orientation is None))

    def frames(self) -> Iterator[Frame]:
        count, reached_s = 0, 0.0
        while True:
            found, picture = self._capture.read()
            if not found:
                break
            count += 1
            if self._stated_frames:
                reached_s = max(reached_s, self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
            yield Frame(self._checked(picture))
        if count == 0:
            raise DetectError(f"{self.name} gave no frame. {self._advice}")
        if self._is_camera:
            raise DetectError(f"{self.name} stopped after {count} frames. Check its cable.")
        # At a variable frame rate the stated count is only the duration times the nominal rate.
        if max(count, reached_s * self.fps) + 1 < _LEAST_SHARE_READ * self._stated_frames:
            raise DetectError(
                f"{self.name} ends after {count} of its {self._stated_frames:.0f} frames. It is cut short or damaged."
            )

    def _checked(self, picture: Array) -> Array:
        if picture.dtype == np.uint8 and picture.shape[2:] in ((3,), (4,)):
            return self._orientation.apply(picture) if self._orientation else picture
        # One plane could be grey or YUV, and nothing says which.
        raise DetectError(
            f"{self.name} does not give BGR frames. "
            "End a pipeline with `videoconvert ! video/x-raw,format=BGR ! appsink`."
        )

    def close(self) -> None:
        self._capture.release()


def open_source(name: str) -> Source:
    source = _open(name)
    source.paths = source.paths or _files_named_in(name)
    return source


def _open(name: str) -> Source:
    if os.path.isdir(name):
        return Folder(name)
    if os.path.isfile(name):
        if is_image(name):
            return Image(name)
        advice = "It is not an image or a video, or is cut short or damaged, or this OpenCV lacks its codec."
        return Video(name, cv2.VideoCapture(os.path.abspath(name)), advice)
    camera = re.fullmatch(r"(?:/dev/video)?([0-9]{1,2})", name)
    if camera:
        advice = (
            "Check that it is plugged in and free, and that you are in the video group. "
            "A Jetson's CSI camera needs a GStreamer pipeline that starts with nvarguscamerasrc."
        )
        return Video(f"Camera {camera.group(1)}", cv2.VideoCapture(int(camera.group(1))), advice, is_camera=True)
    if re.match(r"\w+://", name):
        shown = re.sub(r"(?<=://)[^/]*@|\?.*", "", name)
        return Video(shown, cv2.VideoCapture(name), "Check the address, and that the stream is running.")
    if re.search(r"!\s*appsink|\s!\s", name):
        if not re.search(r"GStreamer:\s+(YES|base:\s+YES)", cv2.getBuildInformation()):
            raise DetectError(
                "This OpenCV was built without GStreamer. JetPack's own has it; the one from pip lacks it."
            )
        advice = "It must end in appsink; try the rest with gst-launch-1.0."
        return Video("The GStreamer pipeline", cv2.VideoCapture(name, cv2.CAP_GSTREAMER), advice)
    raise DetectError(f"{name} is not a file or a folder, nor a camera, a stream's URL or a GStreamer pipeline.")


def _files_named_in(text: str) -> List[str]:
    """Those that a `file://` URL or a pipeline's `location=` may read."""
    found = re.findall(r"""(?:file://|location\s*=\s*)(?:"([^"]*)|'([^']*)|([^\s!"']+))""", text)
    paths = ["".join(forms) for forms in found]
    return [*paths, *map(unquote, paths), text[len("file://") :]]


def _stated_orientation(path: str) -> Optional[Orientation]:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return video_orientation(data)
    except (OSError, struct.error, IndexError, ValueError):
        return None
