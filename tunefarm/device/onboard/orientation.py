"""Which way up a picture or a video is shown. What OpenCV makes of that differs from one release to the next."""

import mmap
import struct
from typing import Dict, Iterator, List, NamedTuple, Optional, Tuple, Union

import numpy as np

from .answers import Array

Data = Union[bytes, mmap.mmap]


class Orientation(NamedTuple):
    """The stored pixels are turned anticlockwise, and then mirrored from left to right."""

    quarter_turns: int = 0
    mirrored: bool = False

    def apply(self, picture: Array) -> Array:
        turned = np.rot90(picture, self.quarter_turns)
        return np.ascontiguousarray(turned[:, ::-1] if self.mirrored else turned)


ORIENTATION_TAG = 274
_BY_EXIF_VALUE = {
    2: Orientation(0, True),
    3: Orientation(2),
    4: Orientation(2, True),
    5: Orientation(3, True),
    6: Orientation(3),
    7: Orientation(1, True),
    8: Orientation(1),
}
_TURNS_BY_MATRIX = {(1, 0, 0, 1): 0, (0, -1, 1, 0): 1, (-1, 0, 0, -1): 2, (0, 1, -1, 0): 3}
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_WHOLE_NUMBER_CODES = {1: "B", 3: "H", 4: "I", 16: "Q"}
_BIG_TIFF = 43
_MATROSKA = b"\x1a\x45\xdf\xa3"
_TO_PROJECTION = (b"\x18\x53\x80\x67", b"\x16\x54\xae\x6b", b"\xae", b"\xe0", b"\x76\x70")
"""Matroska's Segment, Tracks, TrackEntry, Video and Projection, each inside the last."""
_YAW = b"\x76\x73"
_ROLL = b"\x76\x75"


class Tag(NamedTuple):
    """The first value of a TIFF tag, where it lies, and its form for `struct`."""

    value: int
    offset: int
    form: str


def tiff_tags(data: bytes) -> Dict[int, Tag]:
    """The first image's tags that hold whole numbers. EXIF has the same form. Raises struct.error if it is damaged."""
    order = _BYTE_ORDERS.get(data[:2])
    if order is None:
        return {}
    is_big = struct.unpack_from(order + "H", data, 2)[0] == _BIG_TIFF
    word = "Q" if is_big else "I"
    entry = struct.Struct(order + "HH" + 2 * word)
    counter = struct.Struct(order + ("Q" if is_big else "H"))
    word_bytes = struct.calcsize(order + word)
    (directory,) = struct.unpack_from(order + word, data, word_bytes)
    tags = {}
    for index in range(counter.unpack_from(data, directory)[0]):
        at = directory + counter.size + index * entry.size
        number, kind, count, pointer = entry.unpack_from(data, at)
        if kind in _WHOLE_NUMBER_CODES:
            form = order + _WHOLE_NUMBER_CODES[kind]
            offset = pointer if count * struct.calcsize(form) > word_bytes else at + entry.size - word_bytes
            tags[number] = Tag(struct.unpack_from(form, data, offset)[0], offset, form)
    return tags


def jpeg_segments(data: bytes) -> Iterator[Tuple[int, int]]:
    """Where each segment before the pixels starts and ends."""
    at = 2
    while data[at : at + 1] == b"\xff" and data[at + 1 : at + 2] != b"\xda":
        is_padding = data[at + 1 : at + 2] == b"\xff"
        end = at + 1 if is_padding else at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        yield at, end
        at = end


def _png_exif(data: bytes) -> bytes:
    at = 8
    while at + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"eXIf":
            return data[at + 8 : at + 8 + size]
        at += 12 + size
    return b""


def _webp_exif(data: bytes) -> bytes:
    at = 12
    while at + 8 <= len(data):
        kind, size = struct.unpack_from("<4sI", data, at)
        if kind == b"EXIF":
            return data[at + 8 : at + 8 + size]
        at += 8 + size + size % 2
    return b""


def _exif(data: bytes) -> bytes:
    if data.startswith(b"\xff\xd8"):
        bodies = (data[start + 4 : end] for start, end in jpeg_segments(data))
        return next((body for body in bodies if body.startswith(b"Exif\0")), b"")
    if data.startswith(b"\x89PNG"):
        return _png_exif(data)
    return _webp_exif(data) if data.startswith(b"RIFF") else data


class _Box(NamedTuple):
    """A part of an MP4, QuickTime, Matroska, AVIF or HEIC file, without its header."""

    kind: bytes
    start: int
    end: int


def _boxes(data: Data, start: int, end: int) -> Iterator[_Box]:
    while start + 8 <= end:
        size, kind = struct.unpack_from(">I4s", data, start)
        header = 8
        if size == 1:
            header = 16
            (size,) = struct.unpack_from(">Q", data, start + 8)
        size = size or end - start
        if size < header:
            return
        yield _Box(kind, start + header, min(start + size, end))
        start += size


def _find(data: Data, path: bytes, within: Optional[_Box] = None) -> List[_Box]:
    found = [within or _Box(b"", 0, len(data))]
    for kind in path.split(b"/"):
        # In `meta`, a version and flags come before the boxes.
        inside = (_boxes(data, box.start + 4 * (box.kind == b"meta"), box.end) for box in found)
        found = [box for boxes in inside for box in boxes if box.kind == kind]
    return found


def _primary_properties(data: bytes) -> Iterator[_Box]:
    """Those of the main picture in an AVIF or HEIC file. A thumbnail has its own."""
    primary = [int.from_bytes(data[box.start + 4 : box.end], "big") for box in _find(data, b"meta/pitm")]
    properties = [each for box in _find(data, b"meta/iprp/ipco") for each in _boxes(data, box.start, box.end)]
    for box in _find(data, b"meta/iprp/ipma"):
        version, flags, items = struct.unpack_from(">B2xBI", data, box.start)
        heading = struct.Struct(">IB" if version else ">HB")
        code, mask = ("H", 0x7FFF) if flags & 1 else ("B", 0x7F)
        at = box.start + 8
        for _ in range(items):
            item, count = heading.unpack_from(data, at)
            numbers = struct.Struct(f">{count}{code}")
            if item in primary:
                listed = numbers.unpack_from(data, at + heading.size)
                yield from (properties[(number & mask) - 1] for number in listed if number & mask)
            at += heading.size + numbers.size


def picture_orientation(data: bytes) -> Orientation:
    """Raises struct.error, IndexError or OverflowError if the record of it is damaged."""
    if data[4:8] == b"ftyp":
        # These formats' own properties count, and their EXIF does not.
        values = {box.kind: data[box.start] for box in _primary_properties(data) if box.kind in (b"irot", b"imir")}
        swaps_top_and_bottom = b"imir" in values and not values[b"imir"] & 1
        return Orientation((values.get(b"irot", 0) + 2 * swaps_top_and_bottom) % 4, b"imir" in values)
    exif = _exif(data)
    tag = tiff_tags(exif[6:] if exif.startswith(b"Exif\0") else exif).get(ORIENTATION_TAG)
    return _BY_EXIF_VALUE.get(tag.value if tag else 1, Orientation())


def _matroska_elements(data: Data, start: int, end: int) -> Iterator[_Box]:
    """An id and a size each say, by their leading zero bits, how many more bytes they have."""
    while start < end:
        size_at = start + 9 - data[start].bit_length()
        size_bytes = 9 - data[size_at].bit_length()
        body = size_at + size_bytes
        size = int.from_bytes(data[size_at:body], "big") % (1 << 7 * size_bytes)
        yield _Box(data[start:size_at], body, min(body + size, end))
        start = body + size


def _matroska_orientation(data: Data) -> Optional[Orientation]:
    found = _Box(b"", 0, len(data))
    for kind in _TO_PROJECTION:
        inside = _matroska_elements(data, found.start, found.end)
        inner = next((each for each in inside if each.kind == kind), None)
        if inner is None:
            return None
        found = inner
    degrees = {_YAW: 0.0, _ROLL: 0.0}
    for each in _matroska_elements(data, found.start, found.end):
        if each.kind in degrees:
            (degrees[each.kind],) = struct.unpack_from(">f" if each.end - each.start == 4 else ">d", data, each.start)
    if degrees[_YAW] % 180 or degrees[_ROLL] % 90:
        return None
    mirrored = bool(degrees[_YAW] % 360)
    return Orientation(int(degrees[_ROLL] // 90) * (-1 if mirrored else 1) % 4, mirrored)


def video_orientation(data: Data) -> Optional[Orientation]:
    """Of an MP4, QuickTime or Matroska file. None if it states none, or an angle that is not a right one."""
    if data[:4] == _MATROSKA:
        return _matroska_orientation(data)
    for track in _find(data, b"moov/trak"):
        handlers = [data[box.start + 8 : box.start + 12] for box in _find(data, b"mdia/hdlr", track)]
        for header in _find(data, b"tkhd", track) if b"vide" in handlers else ():
            # The matrix is followed only by the width and the height.
            a, b, c, d = np.sign(struct.unpack_from(">ii4xii", data, header.end - 44)).tolist()
            mirrored = a * d < b * c
            turns = _TURNS_BY_MATRIX.get((-a, b, -c, d) if mirrored else (a, b, c, d))
            return None if turns is None else Orientation(turns, mirrored)
    return None
