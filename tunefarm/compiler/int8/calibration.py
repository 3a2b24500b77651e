"""What calibration decides for one set of weights, and its file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from tunefarm.compiler.int8.structure import Structure
from tunefarm.core.arrays import Array
from tunefarm.core.errors import InputError

FORMAT_VERSION = 1
_AGAIN = "Calibrate again, with --samples FOLDER."


class Grid(NamedTuple):
    """What a tensor's codes mean, with an entry for each channel. A value is (code - zero) × step."""

    step: Array
    zero: Array


class IntegerWeights(NamedTuple):
    """A filter's result is `scale` times the sum of its codes times the input's codes less their zero, plus `bias`."""

    codes: Array
    """(filters, channels of a group, height, width); for a matrix too, whose height and width are 1."""
    scale: Array
    bias: Array


@dataclass(frozen=True)
class Calibration:
    """It serves whichever layers are kept in float32. Of the samples it holds only what their statistics led to."""

    grids: Mapping[str, Grid]
    """For each tensor that may hold codes."""
    weights: Mapping[str, IntegerWeights]
    """For each layer."""
    fingerprint: Array
    """Tells the float weights that it was made for from any others."""

    def check_fits(self, structure: Structure) -> None:
        same_parts = set(self.weights) == set(structure.layers) and structure.forms().coded.issubset(self.grids)
        # The last bits of folded weights may depend on the host.
        if not same_parts or not np.allclose(self.fingerprint, fingerprint_of(structure), rtol=1e-5, atol=0):
            raise InputError(f"The int8 calibration was made for other weights than this model's. {_AGAIN}")

    def to_bytes(self) -> bytes:
        """A safetensors file."""
        tensors = {"format": np.array([FORMAT_VERSION], np.int32), "fingerprint": self.fingerprint}
        records: list[tuple[str, Grid | IntegerWeights]] = [*self.grids.items(), *self.weights.items()]
        for name, record in records:
            tensors |= {f"{field}/{name}": np.ascontiguousarray(values) for field, values in record._asdict().items()}
        return safetensors.numpy.save(tensors)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Calibration":
        try:
            tensors = safetensors.numpy.load(data)
            if (version := int(tensors["format"][0])) != FORMAT_VERSION:
                raise InputError(f"The int8 calibration has format {version}, which is newer. Upgrade tunefarm.")
            grids = {name: Grid(*values) for name, values in _records(tensors, Grid._fields).items()}
            layers = _records(tensors, IntegerWeights._fields)
            weights = {name: IntegerWeights(*values) for name, values in layers.items()}
            return cls(grids, weights, tensors["fingerprint"])
        except (SafetensorError, KeyError) as error:
            raise InputError(f"The int8 calibration's file is damaged ({error}). {_AGAIN}") from error


def _records(tensors: Mapping[str, Array], fields: tuple[str, ...]) -> dict[str, list[Array]]:
    names = [key.partition("/")[2] for key in tensors if key.startswith(f"{fields[0]}/")]
    return {name: [tensors[f"{field}/{name}"] for field in fields] for name in names}


def fingerprint_of(structure: Structure) -> Array:
    """The summed magnitudes of each layer's weights, and of its bias."""
    network = structure.network
    names = [name for conv in structure.layers.values() for name in (conv.weights, conv.bias) if name]
    return np.array([np.abs(network.constants[name]).sum(dtype=np.float64) for name in names])
