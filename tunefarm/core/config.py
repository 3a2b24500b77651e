"""The farm config, and the order of precedence: flag, environment, job file, farm config, default."""

import os
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tunefarm.core.address import DEFAULT_TRACKER, Address
from tunefarm.core.errors import InputError
from tunefarm.core.folders import config_folder

FORMAT = 1
Checked = TypeVar("Checked", bound=BaseModel)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ProfileConfig(Strict):
    """A `[boards.NAME]` table: a board of the user's own, for `--board NAME`."""

    triple: str
    mcpu: str
    cores: int = Field(gt=0)
    mattr: tuple[str, ...] = ()
    cross_compiler: str | None = None
    arch: str | None = None
    sms: int = Field(default=1, gt=0)
    cuda_version: str | None = None


class FarmConfig(Strict):
    format: int = FORMAT
    results: str | None = None
    tracker: str | None = None
    builders: int | None = Field(default=None, gt=0, le=256)
    """How many builds all of a results folder's jobs may run at once. Default: this machine's cores."""
    boards: dict[str, ProfileConfig] = Field(default_factory=dict)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    if table.get("format", FORMAT) != FORMAT:
        raise InputError(f"{path} has format {table['format']!r}; this release reads {FORMAT}. Upgrade tunefarm.")
    return table


def check(kind: type[Checked], values: dict[str, Any], origin: object) -> Checked:
    """Validates `values`, with one message that names each wrong field and, for an unknown one, the valid ones."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            where = ".".join(map(str, problem["loc"]))
            if problem["type"] != "extra_forbidden":
                problems.append(f"{where}: {problem['msg'].removeprefix('Value error, ')}".removeprefix(": "))
            elif len(problem["loc"]) == 1:
                problems.append(f"{where} is not a setting (the settings are {', '.join(kind.model_fields)})")
            else:
                problems.append(f"{where} is not a setting")
        raise InputError(f"{origin}: {'; '.join(problems).rstrip('.')}.") from error


def farm_config() -> FarmConfig:
    """From TUNEFARM_CONFIG, else ./tunefarm.toml, else config.toml in the user's config folder."""
    named = os.environ.get("TUNEFARM_CONFIG")
    places = [Path("tunefarm.toml"), config_folder() / "config.toml"]
    path = Path(named) if named else next((place for place in places if place.is_file()), None)
    return check(FarmConfig, read_toml(path), path) if path else FarmConfig()


def results_folder(flag: Path | str | None = None) -> Path:
    return Path(flag or os.environ.get("TUNEFARM_RESULTS") or farm_config().results or "results").expanduser()


def stated_tracker(flag: str | None = None, job_file: str | None = None) -> Address | None:
    if flag:
        return Address.parse(flag)
    stored = job_file or farm_config().tracker
    below = Address.parse(stored) if stored else None
    host, port = os.environ.get("TVM_TRACKER_HOST"), os.environ.get("TVM_TRACKER_PORT")
    if not (host or port):
        return below
    below = below or DEFAULT_TRACKER
    return Address.parse(f"{host or below.host}:{port or below.port}")


def tracker_address(flag: str | None = None, job_file: str | None = None) -> Address:
    return stated_tracker(flag, job_file) or DEFAULT_TRACKER
