"""A new job's precision: its sample pictures, what it must keep in float32, and what the user is told."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tunefarm.core.ends import Preprocessing
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.model import Model
from tunefarm.core.precision import Precision
from tunefarm.device.onboard import Port
from tunefarm.device.onboard.ends import input_size, takes_no_picture

if TYPE_CHECKING:
    from tunefarm.compiler.graph.network import Network
    from tunefarm.core.arrays import Array

MOST_SAMPLES = 16


@dataclass(frozen=True)
class PrecisionChoice:
    kept: frozenset[str]
    notes: tuple[str, ...]
    samples: tuple["Array", ...]


def _pictures() -> ModuleType:
    try:
        from tunefarm.models import pictures
    except ImportError as error:
        raise TunefarmError(f"--samples needs OpenCV ({error}). Install tunefarm's `detect` extra.") from error
    return pictures


def sample_files(folder: str) -> list[Path]:
    return list(_pictures().picture_paths(Path(folder).expanduser())[:MOST_SAMPLES])


def _read(samples: str, model: Model, network: "Network") -> tuple[list["Array"], list[str]]:
    """Each picture as BGR bytes, fitted to the input's size, and a note on each that was left out."""
    if not model.has_weights:
        raise InputError(f"--samples needs the trained weights of {model.name}. Give them with --weights.")
    inputs = {name: Port(network.port(name).shape, network.port(name).dtype) for name in network.inputs}
    if not (picture := model.ends.picture):
        raise InputError(f"{takes_no_picture(inputs)} Leave out --samples.")
    fit_only = Preprocessing(
        picture.input, picture.fit, picture.resize, picture.crop, picture.pad, channels="bgr", scale=1.0, layout="nhwc"
    )
    port = Port((1, *input_size(picture.layout, inputs[picture.input].shape), 3), "uint8")
    folder = _pictures().PictureFolder(Path(samples).expanduser(), fit_only, port)
    pictures = [each.tensor[0] for each in islice(folder, MOST_SAMPLES)]
    return pictures, [f"A sample is left out: {reason}" for reason in folder.skipped[:MOST_SAMPLES]]


def choose_kept(
    model: Model, network: "Network", precision: Precision, samples: str | None, shared: Collection[str]
) -> PrecisionChoice:
    """`shared` is what the job behind a shared history kept in float32."""
    from tunefarm.compiler.rounding.policies import POLICIES
    from tunefarm.farm.builders.samples import survey_inputs

    policy = POLICIES[precision]
    pictures, notes = _read(samples, model, network) if samples and policy.format.is_narrow else ([], [])
    found = policy.survey(model, network, partial(survey_inputs, model, network, pictures), shared)
    if found.kept.intersection(shared):
        notes.append("What the history's own job kept in float32 is kept here too.")
    return PrecisionChoice(found.kept, (*notes, *found.kept_notes, *filter(None, [found.verdict])), tuple(pictures))
