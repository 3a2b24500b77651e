"""--head, --mean, --std and --names, which `submit`, `export`, job files and the daemon all take."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tunefarm.core.config import Strict, check
from tunefarm.core.ends import HeadKind
from tunefarm.core.errors import InputError
from tunefarm.core.model import Model
from tunefarm.core.records import Job
from tunefarm.device.onboard.detect_options import DetectError
from tunefarm.device.onboard.labels import read_labels
from tunefarm.models.metadata import describe
from tunefarm.models.options import parse_channel_values

_SAME_HEAD = {"yolo11": "yolov8", "yolov11": "yolov8", "yolo26": "yolov8", "yolov6": "yolov5"}


def _kind(value: Any) -> Any:
    return _SAME_HEAD.get(value, value) if isinstance(value, str) else value


def _numbers(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, int | float) else value


Numbers = Annotated[str | None, BeforeValidator(_numbers)]


class EndsOptions(Strict):
    head: Annotated[HeadKind | None, BeforeValidator(_kind)] = None
    mean: Numbers = None
    std: Numbers = None
    names: str | list[str] | None = Field(default=None, min_length=1)
    """A file, `coco`, or the names themselves."""

    def ends(self) -> dict[str, Any]:
        """Those that are given, as fields of a ModelSpec. They name no file, so a daemon can take them."""
        names = self.names
        if isinstance(names, str):
            try:
                names = read_labels(str(Path(names).expanduser()))
            except DetectError as error:
                raise InputError(str(error)) from None
        given = {
            "head": self.head,
            "mean": parse_channel_values("--mean", self.mean),
            "std": parse_channel_values("--std", self.std),
            "names": tuple(names or ()),
        }
        return {name: value for name, value in given.items() if value}


def stated_ends(**options: Any) -> dict[str, Any]:
    return check(EndsOptions, options, "The options cannot be used").ends()


def model_to_export(job: Job, weights: str | None, ends: Mapping[str, Any]) -> tuple[Model, list[str]]:
    """The job's model with an export's own weights and ends, and warnings. It refuses those that spoil the head."""
    # Deferred, because every command reads these options, and onnx is slow to import.
    from tunefarm.models import load_model
    from tunefarm.models.ends import check_head

    spec = replace(job.model, weights=weights or job.model.weights, **ends)
    model = load_model(spec, base=job.folder)
    if ends.keys() & {"head", "names"}:
        check_head(model, spec)
    has_old_names = weights and model.metadata and job.model.names and "names" not in ends
    if has_old_names or (model.ends.no_head and (weights or ends)):
        own = load_model(job.model, base=job.folder)
        if own.ends.head and model.ends.no_head:
            raise InputError(f"Job {job.name} would lose its head. {model.ends.no_head}")
        if has_old_names and describe(model.metadata).names not in (describe(own.metadata).names, job.model.names):
            raise InputError(
                f"{Path(str(weights)).name} names other classes than job {job.name} was given. "
                "Say which are right with --names."
            )
    is_left_out = model.ends.no_head and (spec.head or describe(model.metadata).kinds)
    return model, [f"The bundle has no head. {model.ends.no_head}"] if is_left_out else []
