"""Where tunefarm keeps a user's own files, outside any results folder, and how it names files."""

import os
import re
from pathlib import Path

METASCHEDULE_WORKLOADS, METASCHEDULE_RECORDS = "database_workload.json", "database_tuning_record.json"


def _folder(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / fallback).absolute() / "tunefarm"


def config_folder() -> Path:
    """The token and the farm config."""
    return _folder("XDG_CONFIG_HOME", ".config")


def cache_folder() -> Path:
    """What can be made or downloaded again: compiled runtimes, weights, CUDA toolchains."""
    return _folder("XDG_CACHE_HOME", ".cache")


def file_stem(name: str) -> str:
    """A job's or a board's name, which may be any text, as part of a file's."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)
