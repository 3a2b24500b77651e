"""Where tunefarm keeps a user's own files, outside any results folder."""

import os
from pathlib import Path


def _folder(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / fallback) / "tunefarm"


def config_folder() -> Path:
    """The token and the farm config."""
    return _folder("XDG_CONFIG_HOME", ".config")


def cache_folder() -> Path:
    """What can be made or downloaded again: compiled runtimes, weights, CUDA toolchains."""
    return _folder("XDG_CACHE_HOME", ".cache")
