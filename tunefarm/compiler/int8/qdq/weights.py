"""The codes of quantised weights, found again in the floats that the model reader has made of them.

The reader computes all that is constant, so a file's weights arrive as whole multiples of one step for each filter,
however the file spelt them: as bytes, as floats behind a pair, transposed, or before a batch norm.
"""

from typing import NamedTuple

import numpy as np

from tunefarm.core.arrays import Array

_COUNTS = (127, *range(1, 127), *range(128, 256))
"""The steps that a filter's largest weight may have: the usual number, and then the fewest first."""
_SLACK = 2.5e-4
"""In steps. That is four times float32's rounding, and far less than a wrong count leaves."""
_NEGLIGIBLE = 1e-20
"""Training leaves dead filters with weights so small that float32 loses their digits."""
_FIRST_LOOK = 16


class Filters(NamedTuple):
    """Weights as `(codes + shifts) * steps * signs`. Each field has a row for each filter."""

    codes: Array
    steps: Array
    shifts: Array
    """Zero unless the weights have zero points."""
    signs: Array
    """One, but where a batch norm's negative gain has turned -128 into 128."""

    @property
    def totals(self) -> Array:
        """Each filter's sum, in steps."""
        return np.asarray((self.codes + self.shifts[:, None]).sum(axis=1))


def filters_of(weights: Array) -> Filters | None:
    """For a matrix with a row for each filter. None if bytes cannot hold it exactly."""
    largest = np.abs(weights).max(axis=1, keepdims=True).astype(np.float64)
    largest[largest < _NEGLIGIBLE] = 1
    shares = weights / largest
    counts = _step_counts(shares)
    if not counts.all():
        return None
    whole = np.rint(shares * counts[:, None]).astype(np.int16)
    lowest, highest = whole.min(axis=1), whole.max(axis=1)
    if (highest - lowest > 255).any():
        return None
    steps = largest.ravel() / counts
    if max(-lowest.min(), highest.max()) <= 128:
        signs = np.where(highest == 128, -1, 1).astype(np.int16)
        return Filters(whole * signs[:, None], steps, np.zeros_like(signs), signs)
    shifts = np.maximum(highest - 127, 0) + np.minimum(lowest + 128, 0)
    return Filters(whole - shifts[:, None], steps, shifts, np.ones_like(shifts))


def _step_counts(shares: Array) -> Array:
    """For each row, a number that makes all of it whole, or zero."""
    counts = np.zeros(len(shares), np.int64)
    for count in _COUNTS:
        rows = np.flatnonzero(counts == 0)
        if not rows.size:
            break
        rows = rows[_are_whole(shares[rows, :_FIRST_LOOK] * count)]
        counts[rows[_are_whole(shares[rows] * count)]] = count
    return counts


def _are_whole(rows: Array) -> Array:
    return np.asarray((np.abs(rows - np.rint(rows)) <= _SLACK).all(axis=1))
