"""Where each layer's numbers lie in a weights file, and the two sources of them: a file, and seeded stand-ins."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from tunefarm.core.arrays import Array
from tunefarm.core.errors import InputError
from tunefarm.models.limits import check_weight_bytes, file_bytes, read_file

Role = Literal["bias", "scale", "mean", "variance", "filter", "matrix"]

_HEADER_BYTES = (20, 16)
"""The count of images seen has 64 or 32 bits, and files do not always agree with their own version number."""


@dataclass(frozen=True)
class Slot:
    role: Role
    shape: tuple[int, ...]
    start: int
    """In float32 values after the header."""
    layer: str


Weights = Callable[[Slot], Array]


class Layout:
    def __init__(self, model: str) -> None:
        self.model = model
        self.count = 0

    def claim(self, role: Role, shape: tuple[int, ...], layer: str) -> Slot:
        slot = Slot(role, shape, self.count, layer)
        self.count += math.prod(shape)
        check_weight_bytes(4 * self.count, layer)
        return slot

    @property
    def file_bytes(self) -> int:
        return _HEADER_BYTES[0] + 4 * self.count

    def check_size(self, size: int, start: bytes, origin: str) -> None:
        """`start` is the file's first bytes, which tell what it is if it is not weights."""
        if size - 4 * self.count in _HEADER_BYTES:
            return
        if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
            cause = "It is a web page, not weights. Download the file itself."
        elif start.startswith(b"version https://git-lfs"):
            cause = "It is a Git LFS pointer. Run `git lfs pull`."
        elif size < self.file_bytes:
            cause = "The download may have been cut short, or the weights are for another network or class count."
        else:
            cause = "The weights may be for another network or class count."
        raise InputError(f"{origin} has {size:,} bytes, but {self.model} needs {self.file_bytes:,}. {cause}")


def read_weights(path: Path, layout: Layout) -> Weights:
    size = file_bytes(path)
    if size > layout.file_bytes + (1 << 20):
        layout.check_size(size, b"", str(path))
    data = read_file(path, size)
    layout.check_size(len(data), data[:256], str(path))
    values = np.frombuffer(data, "<f4", offset=len(data) - 4 * layout.count)
    # Darknet takes a version above 1000 to mean an early file, which stores a [connected] layer input-major.
    transposed = max(struct.unpack_from("<2i", data)) > 1000

    def lookup(slot: Slot) -> Array:
        found = values[slot.start : slot.start + math.prod(slot.shape)]
        if not np.isfinite(found).all():
            problem = "NaN or infinite values"
        elif slot.role == "variance" and found.min() < 0:
            problem = "negative values"
        else:
            flip = slot.role == "matrix" and transposed
            return found.reshape(slot.shape[::-1]).T if flip else found.reshape(slot.shape)
        raise InputError(
            f"{path} has {problem} in the {slot.role} of {slot.layer}. "
            "The file is damaged, or training diverged; use an earlier checkpoint."
        )

    return lookup


def stand_in(slot: Slot) -> Array:
    """Sized so that activations neither die out nor overflow on their way through a deep network."""
    spread = 2 * np.random.default_rng(slot.start).random(slot.shape, np.float32) - 1
    if slot.role in ("filter", "matrix"):
        spread *= math.sqrt(4.5 / math.prod(slot.shape[1:]))
        return spread
    return 0.1 * spread + int(slot.role in ("scale", "variance"))
