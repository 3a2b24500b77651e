"""Ultralytics' data.yaml: where a data set's validation pictures are, and what its classes are called."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, NonNegativeInt, ValidationError

from tunefarm.core.errors import InputError
from tunefarm.device.onboard.detect_options import is_image
from tunefarm.farm.accuracy.labels import read_text
from tunefarm.farm.accuracy.listings import pictures_listed_in, pictures_under

SUFFIXES = (".yaml", ".yml")
_NULLS = ("", "~", "null", "Null", "NULL")
_FORMS = {
    "path": "a folder",
    "val": "a folder or a .txt file of pictures, or a list of those",
    "names": "a list of names, or a map from class numbers to names",
    "nc": "the number of classes",
    "kpt_shape": "two numbers, such as [17, 3]",
}


class _Fields(BaseModel):
    """Those that are read. Others, such as the script in `download`, are not."""

    path: str = ""
    val: Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)] = Field(
        default=[], validation_alias=AliasChoices("val", "validation", "valid")
    )
    names: Annotated[
        dict[NonNegativeInt, str],
        BeforeValidator(lambda given: dict(enumerate(given)) if isinstance(given, list) else given),
    ] = {}
    nc: NonNegativeInt = 0
    kpt_shape: tuple[NonNegativeInt, NonNegativeInt] = (0, 0)


class DataYaml:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._fields = _read(file)
        self.names = self._fields.names
        self.classes = self._fields.nc
        """0 if it does not say."""
        self.keypoint_numbers = math.prod(self._fields.kpt_shape)
        if self.names and self.classes not in (0, len(self.names)):
            raise InputError(f"{file} has {len(self.names)} `names`, but its `nc` is {self.classes}. Make them agree.")

    def pictures(self) -> list[Path]:
        if not self._fields.val:
            raise InputError(f"{self.file} has no `val`. It should be {_FORMS['val']}.")
        pictures = []
        for entry in self._fields.val:
            root, place = self._find(entry.replace("\\", "/"))
            if place.is_dir():
                pictures += pictures_under(place)
            else:
                pictures += [place] if is_image(place.name) else pictures_listed_in(place, [root])
        return list(dict.fromkeys(pictures))

    def _find(self, entry: str) -> tuple[Path, Path]:
        """The data set's root, and the folder or file there."""
        # Roboflow writes `../valid/images` for a folder that is beside the file.
        spellings = dict.fromkeys([entry, entry.removeprefix("../")])
        tried = []
        for roots in self._roots():
            places = [(root, Path(os.path.normpath(root / each))) for root in roots for each in spellings]
            found = {os.path.realpath(place): (root, place) for root, place in places[::-1] if os.path.exists(place)}
            if len(found) > 1:
                raise InputError(
                    f"{self.file}: `val` could be {' or '.join(sorted(found))}. Write it as an absolute path."
                )
            if found:
                return found.popitem()[1]
            tried += [str(place) for _, place in places]
        raise InputError(
            f"{self.file}: `val` is {entry!r}, but there is nothing at {' or '.join(dict.fromkeys(tried))}. "
            "Set `path` to the data set's folder. tunefarm downloads nothing."
        )

    def _roots(self) -> list[Sequence[Path]]:
        """Where `val` may start, in groups of which the first with a find counts."""
        beside, stated = self.file.parent, Path(self._fields.path.replace("\\", "/"))
        if not self._fields.path:
            return [[beside], [Path()]]
        stated = Path(os.path.expanduser(stated))
        # Ultralytics downloads into `datasets`. A data set that was moved keeps its old `path`.
        return [[beside / stated, stated], ["datasets" / stated], [beside]]


def _read(file: Path) -> _Fields:
    try:
        # Every value stays text, so that the classes `no` and `007` keep their names, and no tag is acted on.
        document = yaml.load(read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(document, dict):
        raise InputError(f"{file} is not a data set's YAML, which has the keys `val` and `names`.")
    try:
        return _Fields.model_validate({key: value for key, value in document.items() if value not in _NULLS})
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise InputError(f"{file}: `{key}` should be {_FORMS.get(key, _FORMS['val'])}.") from None
