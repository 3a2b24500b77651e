"""Which of a model's classes each of a data set's classes is."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tunefarm.core.errors import InputError

_MOST_NAMES_SHOWN = 100
_AS_COCO_HAS_IT = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}
"""Darknet's list of COCO's classes keeps Pascal VOC's words."""


class ModelClasses(NamedTuple):
    number: int
    """0 for an end-to-end head with no names, which does not say how many it has."""
    names: Sequence[str] = ()
    keypoint_numbers: int = 0
    """How many numbers a box's keypoints take."""


class Matching(NamedTuple):
    model_ids: Mapping[int, int]
    """By the data set's id."""
    notes: tuple[str, ...] = ()


def match_classes(source: Path, names: Mapping[int, str], labelled: Collection[int], model: ModelClasses) -> Matching:
    """By name, or by order if the model has no names. Only the classes that are `labelled` need a match."""
    if model.names:
        return Matching(_by_name(source, names, labelled, model.names))
    ids = sorted(names)
    if model.number == ids[-1] + 1:
        model_ids = {each: each for each in ids}
    elif model.number in (0, len(ids)):
        model_ids = {each: rank for rank, each in enumerate(ids)}
    else:
        raise InputError(
            f"The model has {model.number} classes, with no names, but {source} has {len(ids)}: "
            f"{_listed(names.values())}.\nExport the bundle with --names, so that classes can be matched by name."
        )
    note = f"The bundle has no class names, so the classes of {source} were taken to be the model's, in their order."
    return Matching(model_ids, (note,))


def _by_name(source: Path, names: Mapping[int, str], labelled: Collection[int], own: Sequence[str]) -> dict[int, int]:
    plain = [_plain(name) for name in own]
    model_ids = {}
    for class_id in labelled:
        name = names[class_id]
        alike = [index for index, each in enumerate(own) if each == name]
        alike = alike or [index for index, each in enumerate(plain) if each == _plain(name)]
        if class_id in alike:
            model_ids[class_id] = class_id
        elif len(alike) == 1:
            model_ids[class_id] = alike[0]
    if unmatched := [names[each] for each in sorted(labelled) if each not in model_ids]:
        raise InputError(
            f"{source} labels classes that match none of the model's, or several: {_listed(unmatched)}.\n"
            f"The data set has {len(names)}: {_listed(names.values())}.\n"
            f"The model has {len(own)}: {_listed(own)}.\n"
            "Use the model's own data set. If only the names differ, change them there, or export with --names."
        )
    return model_ids


def _plain(name: str) -> str:
    joined = re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())
    return _AS_COCO_HAS_IT.get(joined, joined)


def _listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - _MOST_NAMES_SHOWN:,} more" if len(every) > _MOST_NAMES_SHOWN else ""
    return ", ".join(every[:_MOST_NAMES_SHOWN]) + more
