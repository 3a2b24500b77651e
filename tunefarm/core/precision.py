"""The number formats that a job can store its weights and tensors in, one row for each."""

from dataclasses import dataclass
from typing import Any, Literal

Precision = Literal["float32", "float16", "int8"]

WIDEST_ACCESS_BYTES = 16
"""The most that a GPU thread loads or stores with one instruction."""


@dataclass(frozen=True)
class Format:
    """How values are stored, and how a kernel computes with them."""

    dtype: Precision
    """The stored type."""
    bytes: int
    accumulator: Precision
    """The type that values are widened to when they are read, and in which a result is finished."""
    largest: float
    smallest_normal: float
    """Below this magnitude, values have fewer and fewer digits."""
    tolerance: float
    """A result matches when its largest error is at most this share of the reference's largest magnitude."""

    @property
    def lanes(self) -> int:
        """The values in a GPU thread's widest access."""
        return WIDEST_ACCESS_BYTES // self.bytes

    @property
    def is_narrow(self) -> bool:
        """Whether storing a result rounds it."""
        return self.dtype != self.accumulator

    def widen(self, stored: Any) -> Any:
        """A stored numpy array or TVM expression, in the accumulator's type."""
        return stored.astype(self.accumulator) if self.is_narrow else stored

    def narrow(self, result: Any) -> Any:
        """A numpy array or TVM expression of the accumulator's type, as it is stored."""
        return result.astype(self.dtype) if self.is_narrow else result


FLOAT32 = Format("float32", 4, "float32", largest=3.4028234663852886e38, smallest_normal=2.0**-126, tolerance=1e-3)
FLOAT16 = Format("float16", 2, "float32", largest=65504.0, smallest_normal=2.0**-14, tolerance=1e-2)
INT8 = Format("int8", 1, "float32", largest=128.0, smallest_normal=1.0, tolerance=0.0)
"""Of codes, which are whole numbers already when they are narrowed. Their scales are arguments of their own."""
FORMATS: dict[str, Format] = {each.dtype: each for each in (FLOAT32, FLOAT16, INT8)}
