"""Darknet, ONNX and built-in models, each read into one ONNX graph."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunefarm.models.loading import keep_model, load_model

__all__ = ["keep_model", "load_model"]


def __getattr__(name: str) -> object:
    # Deferred, because onnx is slow to import and the command line needs `options` at once.
    if name in __all__:
        return getattr(importlib.import_module("tunefarm.models.loading"), name)
    raise AttributeError(name)
