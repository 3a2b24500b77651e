"""A bundle as a board receives it: its files by digest, and inputs that fit it."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from tunefarm.bundle import our_errors, read_graph, read_inputs
from tunefarm.core.arrays import Array
from tunefarm.core.errors import InputError
from tunefarm.device.onboard import members
from tunefarm.device.onboard.ends import input_ports
from tunefarm.device.onboard.tensors import check_ports, ports_of

_NAMES = (*members.LOADED, members.SUMS)


class BundleFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._graph = read_graph(folder)
        self._stamps = _stamps(folder)
        self.on_gpu = self._graph["target"]["gpu"] is not None
        self.digests = {name: hashlib.sha256(self._read(name)).hexdigest() for name in _NAMES}

    def is_current(self) -> bool:
        return _stamps(self._folder) == self._stamps

    def read(self, digest: str) -> bytes:
        data = self._read(next(name for name, known in self.digests.items() if known == digest))
        if hashlib.sha256(data).hexdigest() != digest:
            raise InputError(f"{self._folder} changed while it was being sent. Run it again.")
        return data

    def input_bytes(self, inputs: Mapping[str, Array]) -> dict[str, bytes]:
        with our_errors():
            check_ports(ports_of(inputs), input_ports(self._graph))
        return {name: array.tobytes() for name, array in inputs.items()}

    def is_seeded(self, tensors: Mapping[str, bytes]) -> bool:
        """Whether neither the weights nor these inputs are the user's."""
        return bool(self._graph["random_weights"]) and tensors == self.input_bytes(read_inputs(self._graph, None))

    def _read(self, name: str) -> bytes:
        try:
            return (self._folder / name).read_bytes()
        except OSError as error:
            raise InputError(f"{self._folder / name} cannot be read: {error.strerror}. {members.REMEDY}") from error


def _stamps(folder: Path) -> list[tuple[int, int, int]]:
    found = [(folder / name).stat() for name in _NAMES if (folder / name).exists()]
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in found]
