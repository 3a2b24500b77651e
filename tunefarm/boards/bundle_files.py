"""A bundle as a board receives it: its files by digest, and inputs that fit it."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tunefarm.core.arrays import Array
from tunefarm.core.errors import InputError

_NAMES = ("graph.json", "lib.so", "params.safetensors", "SHA256SUMS")


class BundleFiles:
    def __init__(self, folder: Path) -> None:
        from tunefarm.device.bundle import read_graph

        self._folder = folder
        graph = read_graph(folder)
        self._stamps = _stamps(folder)
        self._inputs = {port["name"]: (tuple(port["shape"]), port["dtype"]) for port in graph["inputs"]}
        self.on_gpu = graph["target"]["gpu"] is not None
        self.digests = {name: hashlib.sha256(self._read(name)).hexdigest() for name in _NAMES}

    def is_current(self, folder: Path) -> bool:
        return folder == self._folder and _stamps(folder) == self._stamps

    def read(self, digest: str) -> bytes:
        data = self._read(next(name for name, known in self.digests.items() if known == digest))
        if hashlib.sha256(data).hexdigest() != digest:
            raise InputError(f"{self._folder} changed while it was being sent. Run it again.")
        return data

    def input_bytes(self, inputs: Mapping[str, Array]) -> dict[str, bytes]:
        if set(inputs) != set(self._inputs):
            given = ", ".join(inputs) or "none"
            raise InputError(f"The inputs of {self._folder} are {', '.join(self._inputs)}, but it was given {given}.")
        for name, (shape, dtype) in self._inputs.items():
            if inputs[name].shape != shape or inputs[name].dtype.name != dtype:
                given = f"{inputs[name].dtype.name} of shape {inputs[name].shape}"
                raise InputError(f"The input {name} must be {dtype} of shape {shape}, not {given}.")
        return {name: np.asarray(inputs[name], dtype).tobytes() for name, (_, dtype) in self._inputs.items()}

    def _read(self, name: str) -> bytes:
        try:
            return (self._folder / name).read_bytes()
        except OSError as error:
            raise InputError(f"{self._folder / name} cannot be read: {error.strerror}. Export it again.") from error


def _stamps(folder: Path) -> list[tuple[int, int, int]]:
    found = [(folder / name).stat() for name in _NAMES if (folder / name).exists()]
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in found]
