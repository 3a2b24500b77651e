"""Writes annotated frames as an image, a folder or a video."""

import errno
import os
import signal
import sys
import threading
from collections import Counter
from typing import Any, Optional, Sequence, Type

import numpy as np

from .answers import Array, Detection
from .detect_options import IMAGE_SUFFIXES, DetectError
from .drawing import draw
from .opencv import cv2
from .outputs import Draft, overwritten, replacing
from .sources import Folder, Frame, Image, Source
from .tensors import BundleError
from .terminal import plain

_CODECS = {".avi": "MJPG", ".mkv": "mp4v", ".mp4": "mp4v"}
_SPARE_BYTES, _INDEX_BYTES_A_FRAME = 1 << 19, 32
"""A video needs room for the encoder's buffer and for its index, without which it cannot be played."""


class Writer:
    """Writes frames in the form of their source, inside a `with`. It checks the path at once."""

    def __init__(self, path: str, source: Source) -> None:
        self._path = path
        self._source = source
        self._video: Optional[_VideoFile] = None
        self._catches_termination = False
        targets = [self._target(each) for each in source.paths] if isinstance(source, Folder) else []
        clash = overwritten([path, *targets], [source.name, *source.paths])
        if clash:
            raise DetectError(f"{clash} is the input, which would be overwritten. Give -o another path.")
        if isinstance(source, Folder):
            if os.path.isfile(path) or (not os.path.isdir(path) and _suffix(path) in (*IMAGE_SUFFIXES, *_CODECS)):
                raise DetectError(f"The input is a folder, so -o must be a folder too, not {path}.")
            ((commonest, count),) = Counter(targets).most_common(1)
            if count > 1:
                raise DetectError(f"Two images in {source.name} would both be written as {commonest}. Rename one.")
            return
        suffixes = IMAGE_SUFFIXES if isinstance(source, Image) else tuple(_CODECS)
        if _suffix(path) not in suffixes:
            raise DetectError(f"For this input, -o must end in one of {', '.join(suffixes)}; {path} does not.")

    def _target(self, image: Optional[str]) -> str:
        if not (image and isinstance(self._source, Folder)):
            return self._path
        path = os.path.join(self._path, os.path.basename(image))
        return path if _suffix(path) in IMAGE_SUFFIXES else f"{path}.jpg"

    def write(self, frame: Frame, detections: Sequence[Detection]) -> None:
        path = self._target(frame.path)
        picture = np.ascontiguousarray(frame.picture[..., :3])
        draw(picture, detections)
        try:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            if frame.path:
                _write_image(path, picture)
            else:
                self._video = self._video or _VideoFile(path, self._source.fps, picture)
                self._video.write(picture)
        except OSError as error:
            raise _unwritten(path, error) from error

    def __enter__(self) -> "Writer":
        # A service or `timeout` ends a recording with SIGTERM, which would leave it unfinished under the draft's name.
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            self._catches_termination = True
        return self

    def __exit__(self, ended_by: Optional[Type[BaseException]], *_: Any) -> None:
        if self._catches_termination:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._video is None:
            return
        # A live source has no other end than being stopped.
        is_whole = ended_by is None or (self._source.is_live and ended_by in (KeyboardInterrupt, SystemExit))
        try:
            self._finish(self._video, is_whole)
        except OSError as error:
            self._video.draft.discard()
            raise _unwritten(self._path, error) from error

    def _finish(self, video: "_VideoFile", is_whole: bool) -> None:
        video.close()
        if not video.frames:
            video.draft.discard()
        elif is_whole or not os.path.isfile(self._path):
            video.draft.commit()
        elif self._source.is_live:
            print(plain(f"note: {self._path} is as it was. This recording is in {video.draft.path}."), file=sys.stderr)
        else:
            video.draft.discard()
            print(plain(f"note: {self._path} is as it was, since the new video is incomplete."), file=sys.stderr)


class _VideoFile:
    def __init__(self, path: str, fps: float, first: Array) -> None:
        self.draft = Draft(path)
        self.frames = 0
        self._size = (first.shape[1], first.shape[0])
        codec = int.from_bytes(_CODECS[_suffix(path)].encode(), "little")
        self._encoder = cv2.VideoWriter(os.path.abspath(self.draft.path), codec, fps, self._size)
        if not self._encoder.isOpened():
            self.draft.discard()
            raise DetectError(f"{path} cannot be written. Check that its disk has room, or try .avi.")

    def write(self, picture: Array) -> None:
        disk = os.statvfs(self.draft.path)
        free_bytes = (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize
        if disk.f_blocks and free_bytes < _SPARE_BYTES + picture.nbytes + _INDEX_BYTES_A_FRAME * self.frames:
            raise OSError(errno.ENOSPC, f"the disk is full, so it ends after {self.frames:,} frames")
        self.frames += 1
        # A stream can change its size, and OpenCV would drop such frames in silence.
        fits = (picture.shape[1], picture.shape[0]) == self._size
        self._encoder.write(picture if fits else cv2.resize(picture, self._size))

    def close(self) -> None:
        self._encoder.release()
        if self.draft.is_direct:
            return
        # OpenCV does not tell of a write that failed. What stopped it, such as a quota, stops this one too.
        with open(self.draft.path, "ab", buffering=0) as file:
            size = file.tell()
            for _ in range(2):
                file.write(bytes(os.fstat(file.fileno()).st_blksize))
            file.truncate(size)


def _unwritten(path: str, error: OSError) -> BundleError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return BundleError(f"{path} cannot be written: {error.strerror}. Make room, or give -o another disk.", False)
    return DetectError(f"{path} cannot be written: {error.strerror}.")


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _write_image(path: str, picture: Array) -> None:
    if _suffix(path) == ".pgm":
        picture = cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY)
    try:
        encoded, data = cv2.imencode(_suffix(path), picture)
    except cv2.error:
        encoded = False
    if not encoded:
        raise DetectError(f"{path} cannot be written in that format by this OpenCV. Try .png.")
    with replacing(path) as draft, open(draft, "wb") as file:
        file.write(data.tobytes())
