"""An image's file as BGR bytes, the way up and as bright as it is meant to be seen. What cannot be, is refused."""

import os
import re
import struct
from typing import Dict

import numpy as np

from .answers import Array
from .detect_options import DetectError
from .opencv import MAX_PIXELS, MAX_SIDE, cv2
from .orientation import ORIENTATION_TAG, Tag, jpeg_segments, picture_orientation, tiff_tags

_MAX_IMAGE_BYTES = 1 << 29
_CONVERT = "Convert it to an 8-bit PNG or JPEG."
_SUBFILE_TAG, _BITS_TAG, _COLOURS_TAG, _NUMBER_FORMAT_TAG = 254, 258, 262, 339
_LAST_PLAIN_COLOURS = 6
"""TIFF's grey, RGB, palette, CMYK and YCbCr. After them come Lab, and a sensor's raw values."""
_BRIGHTEST_OF_14_BITS = 64
"""Sensors store 10 to 14 bits in 16 with no scale, and nothing in the file says how many."""
_PNM_HEADER = re.compile(rb"P([2356])" + 3 * rb"(?:\s|#[^\r\n]*[\r\n])+(\d{1,9})" + rb"(?:#[^\r\n]*)?\s")
_PAM_FIELDS = (b"WIDTH", b"HEIGHT", b"DEPTH", b"MAXVAL")


def read_image(path: str) -> Array:
    try:
        size = os.path.getsize(path)
        if size > _MAX_IMAGE_BYTES:
            raise DetectError(f"{path} has {size:,} bytes; the limit for an image is {_MAX_IMAGE_BYTES:,}.")
        with open(path, "rb") as file:
            data = file.read(size)
    except OSError as error:
        raise DetectError(f"{path} cannot be read: {error.strerror}.") from error
    if not data or _is_cut_jpeg(data):
        raise DetectError(f"{path} is cut short, after {size:,} bytes. Copy it again.")
    try:
        if re.match(rb"P[23567]\s", data):
            return _netpbm(path, data)
        return picture_orientation(data).apply(_decoded(path, data))
    except (struct.error, LookupError, OverflowError, ValueError) as error:
        raise DetectError(f"{path} is cut short, or its header is damaged. Copy or save it again.") from error


def _is_cut_jpeg(data: bytes) -> bool:
    """JetPack's OpenCV fills in the missing part of a JPEG without a word."""
    if not data.startswith(b"\xff\xd8"):
        return False
    # The segments before the pixels are stepped over, since a thumbnail among them has an end marker of its own.
    return data.find(b"\xff\xd9", max((end for _, end in jpeg_segments(data)), default=2)) < 0


def _check_size(path: str, rows: int, columns: int) -> None:
    if max(rows, columns) > MAX_SIDE or not 0 < rows * columns <= MAX_PIXELS:
        raise DetectError(f"{path} is {columns}x{rows}; the limits are {MAX_SIDE:,} a side and {MAX_PIXELS:,} pixels.")


def _decoded(path: str, data: bytes) -> Array:
    """As the pixels are stored."""
    tags = tiff_tags(data)
    _check_tiff(path, tags)
    if data.startswith((b"PF", b"Pf", b"#?", b"v/1\x01")):
        raise DetectError(f"{path} holds floats, which do not say what is white. {_CONVERT}")
    stored = np.frombuffer(data, np.uint8)
    if ORIENTATION_TAG in tags:
        # OpenCV turns a TIFF whatever the flags say, and a tiled one wrongly.
        stored = stored.copy()
        struct.pack_into(tags[ORIENTATION_TAG].form, stored.data, tags[ORIENTATION_TAG].offset, 1)
    try:
        picture = cv2.imdecode(stored, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    except cv2.error as error:
        raise DetectError(f"{path} is damaged, or has more than the limit of {MAX_PIXELS:,} pixels.") from error
    if picture is None:
        raise DetectError(f"{path} is not an image that this OpenCV reads, or is cut short or damaged. {_CONVERT}")
    _check_size(path, *picture.shape[:2])
    bits = data[24] if data.startswith(b"\x89PNG") else _value(tags, _BITS_TAG, 8)
    if bits == 16 and picture.max() < _BRIGHTEST_OF_14_BITS:
        raise DetectError(
            f"{path} has 16 bits a value but uses at most 14, as a sensor's raw data does, so it would be nearly "
            "black. Scale it to 8 bits, as the model's training pictures were."
        )
    return picture


def _value(tags: Dict[int, Tag], number: int, default: int) -> int:
    return tags[number].value if number in tags else default


def _check_tiff(path: str, tags: Dict[int, Tag]) -> None:
    if _value(tags, _NUMBER_FORMAT_TAG, 1) != 1 or _value(tags, _BITS_TAG, 8) > 16:
        raise DetectError(
            f"{path} holds floats, or signed or 32-bit values, which do not say what is white. {_CONVERT}"
        )
    if _value(tags, _SUBFILE_TAG, 0) & 1:
        raise DetectError(f"{path} begins with a preview, as a camera's raw file does. {_CONVERT}")
    if _value(tags, _COLOURS_TAG, 0) > _LAST_PLAIN_COLOURS:
        raise DetectError(f"{path} holds Lab colours or a sensor's raw values. {_CONVERT}")


def _netpbm(path: str, data: bytes) -> Array:
    """A PGM, PPM or PAM, whose header says which value is white. OpenCV mostly ignores that."""
    header = _PNM_HEADER.match(data)
    if header:
        kind, columns, rows, white = map(int, header.groups())
        channels = 3 if kind in (3, 6) else 1
        start = header.end()
    else:
        start = data.index(b"\nENDHDR\n") + len(b"\nENDHDR\n")
        fields = dict(re.findall(rb"(?m)^[ \t]*([A-Z]+)[ \t]+(\S+)", data[:start]))
        columns, rows, channels, white = (int(fields[name]) for name in _PAM_FIELDS)
        if not fields.get(b"TUPLTYPE", b"RGB").startswith((b"RGB", b"GRAYSCALE", b"BLACKANDWHITE")):
            raise DetectError(f"{path} is neither grey nor RGB. {_CONVERT}")
    _check_size(path, rows, columns)
    count = rows * columns * channels
    if data.startswith((b"P2", b"P3")):
        values = np.array(re.sub(rb"#[^\r\n]*", b"", data[start:]).split()[:count]).astype(np.int64)
    else:
        values = np.frombuffer(data, ">u2" if white > 255 else "u1", count, start)
    if not (0 < white < 1 << 16 and 0 <= values.min() <= values.max() <= white):
        raise DetectError(f"{path} has values from {values.min()} to {values.max()}, but says that white is {white}.")
    as_byte = np.rint(np.arange(white + 1) * 255 / white).astype(np.uint8)
    blue_green_red = [2, 1, 0] if channels > 2 else [0, 0, 0]
    return np.ascontiguousarray(as_byte[values.reshape(rows, columns, channels)[..., blue_green_red]])
