"""The knobs of a 1×1 convolution of pieces on a CPU, which are those of a direct one, and what it saves."""

import math
from typing import NamedTuple

from tunefarm.compiler.graph.forms.images import Conv, Piece
from tunefarm.compiler.variants.cpu.direct.space import Direct
from tunefarm.compiler.variants.cpu.integer_direct.space import IntegerDirect
from tunefarm.compiler.variants.variant import Knobs, Traits
from tunefarm.target.limits import ceil_div


class FirstPass(NamedTuple):
    """How an upsampled piece's own small image is divided."""

    pixels: int
    rows: int
    strips: int
    block: int


def first_pass(piece: Piece, pixels: int, rows: int, blocks: int) -> FirstPass:
    """From the second pass's pixels, tile and number of blocks."""
    own_pixels = pixels // math.prod(piece.scale)
    own_rows = min(rows, own_pixels)
    strips = ceil_div(own_pixels, own_rows)
    return FirstPass(own_pixels, own_rows, strips, ceil_div(strips, blocks))


def _work(conv: Conv) -> float:
    """The share of the plain algorithm's multiplications that are made."""
    return sum(piece.channels / math.prod(piece.scale) for piece in conv.pieces) / conv.channels


class _Saving(Direct):
    def tile_cycles(self, knobs: Knobs) -> float:
        """With its share of the first pass."""
        return super().tile_cycles(knobs) * _work(self.operator)

    def estimate(self, knobs: Knobs) -> Traits:
        traits = super().estimate(knobs)
        return traits._replace(work=traits.work * _work(self.operator))


class InPieces(_Saving):
    def gains_by_prefetch(self, block: int) -> bool:
        """Each pass reads only a part of a panel."""
        return False

    def is_legal(self, knobs: Knobs) -> bool:
        whole_turns = all(piece.channels % knobs["unroll"] == 0 for piece in self.operator.pieces)
        return whole_turns and super().is_legal(knobs)


class IntegerInPieces(_Saving, IntegerDirect):
    pass
