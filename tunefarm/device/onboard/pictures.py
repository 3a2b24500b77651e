"""Darknet's way to fit a picture to a network's input, and the way back for boxes."""

from typing import TYPE_CHECKING, Sequence

import numpy as np

from .opencv import cv2

if TYPE_CHECKING:
    from .boxes import Array

_BORDER = 0.5


class Fit:
    """Where a picture of one size lies in the input: over all of it, or letterboxed in the middle."""

    def __init__(self, picture_shape: Sequence[int], input_shape: Sequence[int], letterbox: bool) -> None:
        self._rows, self._columns = picture_shape[:2]
        self.picture_shape = tuple(picture_shape)
        self._input_shape = tuple(input_shape)
        height, width = input_shape[2:]
        self._width, self._height = width, height
        if letterbox and width * self._rows < height * self._columns:
            self._height = max(self._rows * width // self._columns, 1)
        elif letterbox:
            self._width = max(self._columns * height // self._rows, 1)
        self._left, self._top = (width - self._width) // 2, (height - self._height) // 2
        # Kept from frame to frame, because fresh memory of this size costs more than the arithmetic.
        self._floats = np.empty((self._rows, self._columns, 3), np.float32)
        self._resized = np.empty((self._height, self._width, 3), np.float32)
        self._tensor = np.full(self._input_shape, _BORDER, np.float32)

    def prepare(self, picture: "Array") -> "Array":
        """From OpenCV's BGR bytes to RGB (or grey) planes in [0, 1]. The next call overwrites the result."""
        np.copyto(self._floats, picture)
        # Darknet's bilinear resize puts corner on corner, unlike cv2.resize, and does not round. Both move scores.
        steps = (self._columns - 1) / max(self._width - 1, 1), (self._rows - 1) / max(self._height - 1, 1)
        resized = cv2.warpAffine(
            self._floats,
            np.array([[steps[0], 0, 0], [0, steps[1], 0]]),
            (self._width, self._height),
            self._resized,
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        if self._input_shape[1] == 1:
            planes = cv2.cvtColor(resized, cv2.COLOR_BGR2GRAY)[None]
        else:
            planes = resized.transpose(2, 0, 1)[::-1]
        inside = self._tensor[0, :, self._top : self._top + self._height, self._left : self._left + self._width]
        np.multiply(planes, 1 / 255, out=inside)
        return self._tensor

    def to_pixels(self, corners: "Array") -> "Array":
        """From fractions of the input to the picture's pixels, cut at its edges."""
        height, width = self._input_shape[2:]
        points = corners.reshape(-1, 2) * (width, height) - (self._left, self._top)
        points *= (self._columns / self._width, self._rows / self._height)
        result: Array = np.clip(points, 0, (self._columns, self._rows)).reshape(-1, 4)
        return result
