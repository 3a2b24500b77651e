"""Arithmetic on which a space and its kernels must agree."""

from tunefarm.compiler.graph.definition import Conv, Definition
from tunefarm.target.limits import ceil_div

FLOAT_BYTES = 4
FLOAT4 = 4
"""The floats in a GPU's widest load."""
WIDEST_UNROLLED_WINDOW = 9
SHORTEST_VECTOR_LOOP = 8


def band_rows(conv: Conv, pixels: int) -> int:
    """The most rows of the padded image that so many consecutive stored pixels read."""
    height, width = conv.stored
    rows = min(height, ceil_div(pixels - 1, width) + 1)
    return conv.window.reach(0, rows * (2 if conv.pooled else 1))


def is_planar(definition: Definition, name: str) -> bool:
    """Whether a pixel's channels lie apart in memory."""
    argument, operator = definition.argument(name), definition.operator
    if argument.channels_last or (isinstance(operator, Conv) and operator.matrix):
        return False
    return len(argument.shape) == 4 and argument.shape[1] > 1 and argument.shape[2:] != (1, 1)


def load_width(definition: Definition, conv: Conv) -> int:
    """How many input channels a GPU thread can take in one aligned load."""
    aligned = conv.channels // conv.groups % FLOAT4 == 0
    return FLOAT4 if aligned and not is_planar(definition, conv.source) else 1


def suits_winograd(conv: Conv) -> bool:
    window = conv.window
    plain = (window.kernel, window.stride, window.dilation, conv.groups) == ((3, 3), (1, 1), (1, 1), 1)
    return plain and conv.channels % FLOAT4 == 0 and min(conv.channels, conv.filters) >= 8
