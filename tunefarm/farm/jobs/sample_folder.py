"""The folder that `--samples` names: which of its pictures a job takes, and reading them into the job's folder."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tunefarm.core.ends import Preprocessing
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.model import Model
from tunefarm.core.precision import Precision
from tunefarm.core.steps import Steps
from tunefarm.device.onboard import Port
from tunefarm.device.onboard.ends import input_size, takes_no_picture

if TYPE_CHECKING:
    from tunefarm.compiler.graph.network import Network
    from tunefarm.core.arrays import Array

_FIRST_FOR_FLOAT16 = 16
_MOST_SAMPLES = 1000
"""More would fill the disk, and hardly move a range."""
_MOST_NAMED = 16


def _pictures() -> ModuleType:
    try:
        from tunefarm.models import pictures
    except ImportError as error:
        raise TunefarmError(f"--samples needs OpenCV ({error}). Install tunefarm's `detect` extra.") from error
    return pictures


def _listed(samples: str) -> list[Path]:
    return list(_pictures().picture_paths(Path(samples).expanduser()))


def _spread(paths: list[Path]) -> list[Path]:
    """A folder is often sorted by scene or by class."""
    count = min(len(paths), _MOST_SAMPLES)
    return [paths[place * len(paths) // count] for place in range(count)]


def sample_files(samples: str, precision: Precision) -> list[Path]:
    """Those that a daemon needs."""
    paths = _listed(samples)
    return paths[:_FIRST_FOR_FLOAT16] if precision == "float16" else _spread(paths)


def _fit_only(model: Model, network: "Network", precision: Precision) -> tuple[Preprocessing, Port]:
    """What makes a picture BGR bytes of the input's size."""
    if not model.has_weights:
        raise InputError(f"--samples needs the trained weights of {model.name}. Give them with --weights.")
    inputs = {name: Port(network.port(name).shape, network.port(name).dtype) for name in network.inputs}
    if not (picture := model.ends.picture):
        remedy = "Use --precision float16, or quantise it to a QDQ file." if precision == "int8" else ""
        raise InputError(f"{takes_no_picture(inputs)} {remedy or 'Leave out --samples.'}")
    fit_only = Preprocessing(
        picture.input, picture.fit, picture.resize, picture.crop, picture.pad, channels="bgr", scale=1.0, layout="nhwc"
    )
    return fit_only, Port((1, *input_size(picture.layout, inputs[picture.input].shape), 3), "uint8")


def read_samples(
    samples: str, model: Model, network: "Network", precision: Precision, folder: Path, steps: Steps
) -> list[str]:
    """Keeps them in the job's `folder`. Gives notes on those that were left out."""
    from tunefarm.farm.builders.samples import keep_samples

    fit_only, port = _fit_only(model, network, precision)
    listed = _listed(samples)
    chosen = listed if precision == "float16" else _spread(listed)
    most = min(len(chosen), _FIRST_FOR_FLOAT16 if precision == "float16" else _MOST_SAMPLES)
    source = _pictures().PictureFiles(Path(samples).expanduser(), chosen, fit_only, port)

    def pictures() -> Iterator["Array"]:
        for done, picture in enumerate(islice(source, most), 1):
            steps("Reading samples", done, most)
            yield picture.tensor[0]

    keep_samples(folder, pictures())
    notes = [f"A sample is left out: {reason}" for reason in source.skipped[:_MOST_NAMED]]
    if len(source.skipped) > _MOST_NAMED:
        notes.append(f"In all, {len(source.skipped)} samples are left out.")
    if len(chosen) < len(listed):
        notes.append(f"Of the {len(listed):,} samples, {len(chosen):,} are taken, evenly spread.")
    return notes
