"""The schedules of a task on a device, as integer decisions. Nothing here imports TVM."""

from tunefarm.compiler.spaces.features import FEATURE_VERSION
from tunefarm.compiler.spaces.space import space_for

__all__ = ["FEATURE_VERSION", "space_for"]
