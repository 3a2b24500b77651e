"""The instructions that multiply, as data. The estimate and the loops both read it."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tunefarm.core.precision import FLOAT16, FLOAT32, INT8, Format
from tunefarm.target.instructions import Instruction

FRAGMENT = 16
"""A warp's tensor cores are fed fragments of so many rows and columns."""


class Layout(NamedTuple):
    """A map from an index to a coordinate. The index is unravelled by `sizes`, and each part counts its step."""

    sizes: tuple[int, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True)
class WarpLayout:
    """Which lane of a warp reads and holds what, of one fragment.

    A lane reads 16 bytes of each side, or two words if `by_words`, and holds 2 rows of 4 columns of the results.
    """

    chunks: int
    """A fragment's depth, in chunks of 16 bytes."""
    by_ldmatrix: bool
    """Whether what a lane reads is dealt out among the warp. Otherwise the lane keeps it."""
    left_row: Layout
    left_chunk: Layout
    right_column: Layout
    right_chunk: Layout
    down: Layout
    across: Layout
    """A lane's place among the 8 that share the results' rows, and the 4 that share their columns."""
    row_band: Layout
    row_down: Layout
    """From a row of the fragment: which of a lane's two rows it is, and that lane's `down`."""
    by_words: bool = False
    """A lane reads word `across` of its row's chunk, and the same of the row 8 further on."""


@dataclass(frozen=True)
class Atom:
    """An instruction that multiplies `rows × depth` values by `depth × columns`, and adds to its accumulators."""

    instruction: Instruction | None
    inputs: Format
    accumulator: Literal["float16", "float32", "int32"]
    rows: int = 1
    columns: int = 1
    depth: int = 1
    warp: WarpLayout | None = None
    """None where each thread works alone. Otherwise the sizes are a whole warp's."""
    per_cycle: int = 0
    """The tensor cores' multiply-adds on one SM of a Jetson."""

    @property
    def sums_in_half(self) -> bool:
        return self.accumulator == "float16"

    @property
    def total(self) -> str:
        """The type of a finished sum."""
        return "float32" if self.sums_in_half else self.accumulator

    @property
    def chunk_columns(self) -> int:
        """Where each thread works alone, the columns that one chunk of the right tile has."""
        return self.inputs.lanes // self.depth

    @property
    def least_step(self) -> int:
        """The depth that is read from shared memory at a time."""
        return self.inputs.lanes * (self.warp.chunks if self.warp else 1)


_VOLTA = WarpLayout(
    chunks=1,
    by_ldmatrix=False,
    left_row=Layout((2, 2, 2, 4), (4, 8, 0, 1)),
    left_chunk=Layout((32,), (0,)),
    right_column=Layout((2, 2, 2, 4), (8, 0, 4, 1)),
    right_chunk=Layout((32,), (0,)),
    down=Layout((2, 2, 2, 2, 2), (2, 4, 0, 0, 1)),
    across=Layout((2, 2, 2, 2, 2), (0, 0, 2, 1, 0)),
    row_band=Layout((1, 4, 2, 2), (2, 0, 1, 0)),
    row_down=Layout((1, 4, 2, 2), (0, 2, 0, 1)),
)
_AMPERE = WarpLayout(
    chunks=2,
    by_ldmatrix=True,
    left_row=Layout((2, 2, 8), (0, 8, 1)),
    left_chunk=Layout((2, 2, 8), (1, 0, 0)),
    right_column=Layout((2, 2, 8), (8, 0, 1)),
    right_chunk=Layout((2, 2, 8), (0, 1, 0)),
    down=Layout((8, 4), (1, 0)),
    across=Layout((8, 4), (0, 1)),
    row_band=Layout((2, 8), (1, 0)),
    row_down=Layout((2, 8), (0, 1)),
)
_BY_EIGHT_ROWS = Layout((8, 4), (1, 0))
_XAVIER = replace(
    _AMPERE,
    chunks=1,
    by_ldmatrix=False,
    by_words=True,
    left_row=_BY_EIGHT_ROWS,
    left_chunk=_VOLTA.left_chunk,
    right_column=_BY_EIGHT_ROWS,
    right_chunk=_VOLTA.right_chunk,
)
"""NVIDIA does not publish `wmma`'s. This is how ptxas lowers `wmma.load` and `wmma.store` of signed bytes."""

FLOATS = Atom(None, FLOAT32, "float32")
HALF2 = Atom(Instruction.HALF2, FLOAT16, "float16", columns=2)
M8N8K4 = Atom(Instruction.MMA_M8N8K4, FLOAT16, "float32", rows=16, columns=16, depth=4, warp=_VOLTA, per_cycle=512)
"""Four groups of 8 lanes each make an 8×8 quarter of the results."""
M16N8K16 = Atom(
    Instruction.MMA_M16N8K16, FLOAT16, "float32", rows=16, columns=8, depth=16, warp=_AMPERE, per_cycle=1024
)
DP4A = Atom(Instruction.DP4A, INT8, "int32", depth=4)
WMMA_S8 = Atom(Instruction.WMMA_S8, INT8, "int32", rows=16, columns=16, depth=16, warp=_XAVIER, per_cycle=1024)
M16N8K32 = Atom(Instruction.MMA_M16N8K32, INT8, "int32", rows=16, columns=8, depth=32, warp=_AMPERE, per_cycle=2048)
