"""The largest model that is read, and the checks that refuse a larger one before it takes memory."""

import math
import stat
from collections.abc import Sequence
from pathlib import Path

from tunefarm.core.errors import InputError

MAX_CFG_BYTES = 1 << 20
MAX_WEIGHT_BYTES = 3 << 29
"""1.5 GiB. An ONNX graph is one protobuf message, which ends at 2 GiB."""
MAX_LAYERS = 2_000
MAX_NODES = 50_000
MAX_TENSOR_ELEMENTS = 1 << 28


def file_bytes(path: Path) -> int:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a file.")
    return status.st_size


def read_file(path: Path, limit_bytes: int) -> bytes:
    if (size := file_bytes(path)) > limit_bytes:
        raise InputError(f"{path} has {size:,} bytes; the limit for such a file is {limit_bytes:,}.")
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def shape_text(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape))


def check_tensor(shape: Sequence[int], what: str) -> None:
    if math.prod(shape) > MAX_TENSOR_ELEMENTS:
        raise InputError(
            f"{what} has the shape {shape_text(shape)}; the limit for a tensor is {MAX_TENSOR_ELEMENTS:,} elements."
        )


def check_weight_bytes(size: int, what: str) -> None:
    if size > MAX_WEIGHT_BYTES:
        raise InputError(f"{what} brings the weights to {size:,} bytes; the limit is {MAX_WEIGHT_BYTES:,}.")
