"""Imports OpenCV with the settings that it reads only at that moment."""

import os

MAX_PIXELS = 1 << 27
MAX_SIDE = 32766
"""OpenCV warps with 16-bit coordinates."""

os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(MAX_PIXELS))
# FFmpeg would bury our one message about a damaged video under hundreds of its own.
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")

import cv2  # noqa: E402

__all__ = ["MAX_PIXELS", "MAX_SIDE", "cv2"]
