"""What every bundle carries, as the package `tunefarm_board`. It runs on Python 3.6 with nothing installed."""

from .executor import Box, Bundle
from .tensors import BundleError, Port, Tensor

__all__ = ["Box", "Bundle", "BundleError", "Port", "Tensor"]
