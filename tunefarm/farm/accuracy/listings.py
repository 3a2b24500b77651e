"""The pictures that a tree of folders holds, or that a text file lists."""

import os
from collections.abc import Sequence
from pathlib import Path

from tunefarm.core.errors import InputError
from tunefarm.device.onboard.detect_options import is_image
from tunefarm.farm.accuracy.labels import read_text


def pictures_under(folder: Path) -> list[Path]:
    """At any depth, and through links. Hidden files and folders are left out."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error

    pictures: list[Path] = []
    seen = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(parent))
        shown = sorted(name for name in folders if name[0] != ".")
        folders[:] = [name for name in shown if os.path.realpath(os.path.join(parent, name)) not in seen]
        pictures += [Path(parent, name) for name in files if name[0] != "." and is_image(name)]
    if not pictures:
        raise InputError(f"{folder} holds no images, nor do the folders in it.")
    return sorted(pictures)


def pictures_listed_in(file: Path, roots: Sequence[Path] = ()) -> list[Path]:
    """A path a line. Relative ones start at the file's folder, one of `roots` or the current folder."""
    lines = [line.strip().strip('"').replace("\\", "/") for line in read_text(file).split("\n")]
    lines = [line for line in lines if line and not line.startswith("#")]
    if not lines:
        raise InputError(f"{file} lists no pictures. Write a picture's path on each line.")
    starts = (file.parent, *roots, Path())
    found = {start: sum(os.path.isfile(start / line) for line in lines) for start in starts}
    start = max(starts, key=found.__getitem__)
    if not found[start]:
        raise InputError(
            f"{file} lists no picture that is there; its first is {lines[0][:200]!r}. "
            "Write a picture's path on each line, absolute or from that file's folder."
        )
    return list(dict.fromkeys(start / line for line in lines))
