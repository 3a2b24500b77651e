"""YOLO's label files: one for each picture, with a line for each object."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tunefarm.core.errors import InputError

_SLACK = 0.01
"""Labelling programs let a box stray a little past the picture's edge."""
_MOST_FAULTS_SHOWN = 10
_FORM = "A line is a class number and then the box's centre x, centre y, width and height, each from 0 to 1."


class Label(NamedTuple):
    class_id: int
    corners: tuple[float, ...]
    """x1, y1, x2, y2, as fractions of the picture."""
    is_crowd: bool = False
    """A region of many objects, in which a box is neither right nor wrong."""


def read_labels(folder: Path, pictures: Sequence[Path], classes: int) -> dict[Path, list[Label]]:
    """By picture, for those that have a file. Other files in the folder, such as classes.txt, are not read."""
    try:
        files = {path.stem: path for path in folder.iterdir() if path.suffix.lower() == ".txt"}
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}. Give --labels a folder of .txt files.") from error
    labels, faults = {}, []
    for picture in pictures:
        try:
            if picture.stem in files:
                labels[picture] = _read_file(files[picture.stem], classes)
        except InputError as error:
            faults.append(str(error))
    if faults:
        more = [f"In all, {len(faults)} are bad."] if len(faults) > _MOST_FAULTS_SHOWN else []
        raise InputError("\n".join([*faults[:_MOST_FAULTS_SHOWN], *more, _FORM]))
    if not any(labels.values()):
        raise InputError(
            f"{folder} labels no object in any of the pictures. "
            f"The labels of {pictures[0].name} belong in {folder / pictures[0].stem}.txt."
        )
    return labels


def _read_file(path: Path, classes: int) -> list[Label]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    lines = enumerate(map(str.split, text.split("\n")), 1)
    return [_label(words, classes, f"{path}, line {number}") for number, words in lines if words]


def _label(words: Sequence[str], classes: int, place: str) -> Label:
    try:
        class_id, x, y, width, height = map(float, words)
    except ValueError:
        raise InputError(f"{place}: {' '.join(words)[:80]!r} is not five numbers with spaces between them.") from None
    if not (class_id.is_integer() and 0 <= class_id < classes):
        raise InputError(f"{place}: there is no class {words[0]}. The model's are 0 to {classes - 1}.")
    if not all(-_SLACK <= value <= 1 + _SLACK for value in (x, y, width, height)) or min(width, height) < 0:
        raise InputError(f"{place}: {' '.join(words[1:])} is not a box in fractions of the picture's size.")
    corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return Label(int(class_id), tuple(min(max(value, 0.0), 1.0) for value in corners))
