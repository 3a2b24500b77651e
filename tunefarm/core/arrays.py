"""The numpy side of operands: making them, packing them, and comparing results."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefarm.core.operands import Operand, Packing
from tunefarm.core.precision import FLOAT16, FLOAT32

Array = NDArray[Any]

TOLERANCES = {each.dtype: each.tolerance for each in (FLOAT32, FLOAT16)} | {"float64": 1e-6}
_VECTORS_IN_CACHE = 8192


def tolerance_of(dtypes: Iterable[str]) -> float:
    """That of the coarsest type in a computation. Integers and booleans alone must be exact."""
    return max((TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)


def unit_values(seed: int, count: int) -> Array:
    """Uniform in [0, 1), each a hash of the seed and its index in 32-bit arithmetic."""
    bits = np.arange(count, dtype=np.uint32) + np.uint32(seed * 0x9E3779B9 & 0xFFFFFFFF)
    bits ^= bits >> 16
    bits *= np.uint32(0x85EBCA6B)
    bits ^= bits >> 13
    bits *= np.uint32(0xC2B2AE35)
    bits ^= bits >> 16
    return (bits >> 8).astype(np.float32) * np.float32(2.0**-24)


def _mixed(source: Array, mix: Array) -> Array:
    """`source @ mix.T`, summed in float64 in a fixed order. BLAS's order, and so its last bits, vary by host."""
    vectors = source.reshape(-1, source.shape[-1])
    result = np.empty((len(vectors), len(mix)), source.dtype)
    for start in range(0, len(vectors), _VECTORS_IN_CACHE):
        block = slice(start, start + _VECTORS_IN_CACHE)
        columns = vectors[block].T.astype(np.float64, order="C")
        sums = np.zeros((len(mix), columns.shape[1]))
        for row, column in zip(*np.nonzero(mix), strict=True):
            sums[row] += mix[row, column] * columns[column]
        result[block] = sums.T
    return result.reshape(*source.shape[:-1], len(mix))


def pack(weight: Array, packing: Packing) -> Array:
    source = weight.reshape(packing.source_shape)
    if packing.mix:
        source = _mixed(source, np.array(packing.mix, dtype=source.dtype))
    reach = [1] * source.ndim
    for axis in packing.axes:
        reach[axis.source_axis] += (axis.size - 1) * axis.step
    padded = np.pad(source, [(0, max(0, need - have)) for need, have in zip(reach, source.shape, strict=True)])
    strides = [padded.strides[axis.source_axis] * axis.step for axis in packing.axes]
    return np.array(np.lib.stride_tricks.as_strided(padded, [axis.size for axis in packing.axes], strides), order="C")


def make(operand: Operand) -> Array:
    shape = operand.packing.source_shape if operand.packing else operand.shape
    units = unit_values(operand.seed, math.prod(shape))
    if operand.dtype == "float32" or operand.packing:
        values = (units + np.float32(operand.offset)) * np.float32(operand.scale)
    else:
        above = units.astype(np.float64) * operand.spread
        values = (operand.offset + (above if operand.dtype in TOLERANCES else np.floor(above))).astype(operand.dtype)
    return (pack(values, operand.packing) if operand.packing else values).astype(operand.dtype).reshape(operand.shape)


def typical_magnitude(reference: Array) -> float:
    """The median, zeros apart."""
    sizes = np.abs(reference.astype(np.float64))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes)) if sizes.size else 1.0


def mean_error(result: Array, reference: Array, typical: float, unordered: bool = False, part_values: int = 0) -> float:
    """The RMS of each value's error as a share of its own size, for which `typical` is a floor.

    So scores count beside coordinates, and a few wild values do not decide. A bundle's run.py has the same measure.
    With `part_values`, it is that of the worst run of about so many values.
    """
    got, wanted = result.astype(np.float64).ravel(), reference.astype(np.float64).ravel()
    if unordered:
        got, wanted = np.sort(got), np.sort(wanted)
    finite = np.isfinite(wanted)
    if not (np.isfinite(got[finite]).all() and np.array_equal(got[~finite], wanted[~finite], equal_nan=True)):
        return math.inf
    got, wanted = np.where(finite, got, 0), np.where(finite, wanted, 0)
    shares = (got - wanted) / np.maximum(np.maximum(np.abs(got), np.abs(wanted)), typical)
    count = max(shares.size // part_values, 1) if part_values else 1
    parts = np.split(shares, [place * shares.size // count for place in range(1, count)])
    return max(math.sqrt(float(np.square(part).sum()) / max(part.size, 1)) for part in parts)


def relative_error(result: Array, reference: Array) -> float:
    """The largest error over the reference's largest finite magnitude. NaN and infinity match only themselves."""
    got, wanted = result.astype(np.float64).ravel(), reference.astype(np.float64).ravel()
    finite = np.isfinite(wanted)
    if not (np.isfinite(got[finite]).all() and np.array_equal(got[~finite], wanted[~finite], equal_nan=True)):
        return math.inf
    error = float(np.abs(got[finite] - wanted[finite]).max(initial=0))
    return error / (float(np.abs(wanted[finite]).max(initial=0)) or 1.0)
