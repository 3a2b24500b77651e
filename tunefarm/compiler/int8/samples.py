"""Which samples calibrate, which judge, and which are of no use."""

import hashlib
import math
import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from tunefarm.compiler.int8.running import Tensors
from tunefarm.core.ends import Preprocessing
from tunefarm.core.errors import HostFault, InputError

FEWEST_SAMPLES = 8
_ONE_JUDGE_IN = 3
_JUDGES_OF_MANY = 48
_FAINT_BYTES = 8
"""A covered lens gives noise of up to about this size."""
_EDGES_OF_PADDING = 4
"""Along one axis: the two sides of the picture, each of which resizing may have blurred."""


class Shelf:
    """Sets of tensors that wait in a file, so that their number costs no memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._entries: list[tuple[int, list[str]]] = []
        """Where each set starts, and its names."""

    def append(self, tensors: Tensors) -> None:
        start = self._file.seek(0, os.SEEK_END)
        try:
            for values in tensors.values():
                np.save(self._file, values)
        except OSError as error:
            remedy = "Free some space there, or set TMPDIR to another folder."
            raise HostFault(f"Calibration cannot write in {tempfile.gettempdir()} ({error}). {remedy}") from error
        self._entries.append((start, list(tensors)))

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, at: int) -> Tensors:
        start, names = self._entries[at]
        self._file.seek(start)
        return {name: np.load(self._file) for name in names}

    def __iter__(self) -> Iterator[Tensors]:
        return (self[at] for at in range(len(self)))


@contextmanager
def temporary_shelf() -> Iterator[Shelf]:
    """Its file has no name, so a killed process leaves none of the user's pictures behind."""
    with tempfile.TemporaryFile(buffering=0) as file:
        yield Shelf(file)


class Sorter:
    """Takes the samples in turn. Those that judge are spread evenly among them, and never calibrate."""

    def __init__(self, samples: Collection[Tensors], picture: Preprocessing | None, judges: Shelf) -> None:
        self._total = len(samples)
        self._picture = picture
        self._judges = judges
        self._apart = max(_ONE_JUDGE_IN, math.ceil(self._total / _JUDGES_OF_MANY))
        self._digests: set[bytes] = set()
        self._blank = 0
        self._repeated = 0
        if self._total < FEWEST_SAMPLES:
            raise InputError(
                f"int8 needs at least {FEWEST_SAMPLES} samples, some to calibrate and some to judge the result, but "
                f"got {self._total}. Give --samples 32 or more pictures like those that the model will see."
            )

    @property
    def calibrating(self) -> int:
        return len(self._digests) - len(self._judges)

    def calibrates(self, sample: Tensors) -> bool:
        digest = _digest(sample)
        if _is_blank(sample, self._picture):
            self._blank += 1
        elif digest in self._digests:
            self._repeated += 1
        else:
            self._digests.add(digest)
            useful = len(self._digests)
            # The samples still to come may all be of no use.
            apart = _ONE_JUDGE_IN if useful <= FEWEST_SAMPLES else self._apart
            if useful % apart != 2:
                return True
            self._judges.append(sample)
        return False

    def notes(self) -> list[str]:
        """On those that were left out. It refuses if too few are left."""
        counts = {"blank": self._blank, "the same as another": self._repeated}
        faults = " and ".join(f"{n} {'is' if n == 1 else 'are'} {fault}" for fault, n in counts.items() if n)
        if len(self._digests) < FEWEST_SAMPLES:
            raise InputError(
                f"These samples can neither calibrate nor judge the model: of {self._total}, {faults}, and int8 needs "
                f"{FEWEST_SAMPLES} useful ones. Give --samples different pictures like those that the model will see."
            )
        return [f"Of the {self._total} samples, {faults}. They cannot judge, and were left out."] if faults else []


def _digest(sample: Tensors) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(sample):
        digest.update(np.ascontiguousarray(sample[name]).data)
    return digest.digest()


def _is_blank(sample: Tensors, picture: Preprocessing | None) -> bool:
    if picture is None:
        return all((values == values.flat[0]).all() for values in sample.values() if values.size)
    values = sample[picture.input].astype(np.float32)
    planes = values if picture.layout == "nchw" else np.moveaxis(values, 3, 1)
    faint = _FAINT_BYTES * picture.scale / min(map(abs, picture.std))
    # A smooth ramp has no edge either, so a line counts as new once it is far from the last new one.
    for axis in (2, 3):
        lines = np.moveaxis(planes, axis, 0)
        last = lines[0]
        edges = 0
        for line in lines:
            if not np.abs(line - last).max() <= faint:
                last = line
                edges += 1
            if edges > min(_EDGES_OF_PADDING, len(lines) // 4):
                return False
    return True
