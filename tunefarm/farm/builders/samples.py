"""The inputs on which a float16 job's ranges are checked: built-in pictures, and the samples kept in its folder."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tunefarm.compiler.graph.check_inputs import model_inputs
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.rounding.policies import SurveyInputs
from tunefarm.core.arrays import Array, make
from tunefarm.core.model import Model
from tunefarm.device.onboard import Port
from tunefarm.device.onboard.ends import input_size
from tunefarm.models.scenes import as_input, scenes

_FILE = "samples.npz"
_FLAT = (0.99, 1.0)


def keep_samples(folder: Path, pictures: Sequence[Array]) -> None:
    """They are BGR bytes of the input's size, so that another preprocessing can be applied to them later."""
    if pictures:
        np.savez_compressed(folder / _FILE, *pictures)


def kept_samples(folder: Path) -> list[Array]:
    if not (folder / _FILE).exists():
        return []
    with np.load(folder / _FILE) as stored:
        return list(stored.values())


def survey_inputs(model: Model, network: Network, samples: Sequence[Array]) -> SurveyInputs:
    """Pictures go through the model's own preprocessing. A model that takes none gets seeded values."""
    noise = {name: make(operand) for name, operand in model_inputs(network).items()}
    picture = model.ends.picture
    if picture is None:
        flat = {name: make(operand) for name, operand in model_inputs(network, _FLAT).items()}
        return SurveyInputs(usual=[noise], extreme=[flat])
    kind = network.port(picture.input)
    port = Port(kind.shape, kind.dtype)
    drawn = scenes(*input_size(picture.layout, port.shape))
    built_in = {name: {picture.input: as_input(pixels, picture, port)} for name, pixels in drawn.items()}
    photos = [built_in.pop(name) for name in list(built_in) if name.startswith("photo")]
    # Release 0.2 kept its samples as the model's inputs, which have four axes.
    tensors = [sample if sample.ndim == 4 else as_input(sample, picture, port) for sample in samples]
    # The self-test runs on the noise, so that must stay in range too.
    return SurveyInputs(photos, [*built_in.values(), noise], [{picture.input: tensor} for tensor in tensors])
