"""The operators of a quantised graph. docs/int8.md says how a model becomes one.

A *code* is a whole number from -128 to 127. In the graph it is a float32 value, so ONNX Runtime computes each sum of
codes exactly, and any kernel can read one by widening it. In memory it is one byte.
"""

from collections.abc import Iterable

import onnx
import onnx.parser

DOMAIN = "tunefarm"

QUANTISE = "Quantise"
"""Takes values, and a factor and a zero point for each channel. Gives codes."""
DEQUANTISE = "Dequantise"
"""Takes codes or their sums, and a positive scale and an offset for each channel. Gives values."""
INTEGER_CONV = "IntegerConv"
"""A 2-D Conv of codes with no bias. If it pads, a third input has the code that stands for zero in each channel."""
INTEGER_MATMUL = "IntegerMatMul"
"""A MatMul of codes by a constant matrix of codes."""

MOST_DEPTH = (1 << 31) // 128**2 - 1
"""So many products of codes cannot overflow a sum of 32 bits. A deeper layer stays in float."""

INTEGER_PRODUCTS = frozenset({INTEGER_CONV, INTEGER_MATMUL})
INTEGER_OPERATORS = frozenset({QUANTISE, DEQUANTISE, *INTEGER_PRODUCTS})

_PADDED_CONV = "PaddedIntegerConv"
_WINDOW = "<dilations: ints = @dilations, group: int = @group, pads: ints = @pads, strides: ints = @strides>"
_DEFINITIONS = {
    QUANTISE: """(x, factor, zero) => (codes) {
        lowest = Constant <value_float = -128.0> ()
        highest = Constant <value_float = 127.0> ()
        scaled = Mul(x, factor)
        moved = Add(scaled, zero)
        clipped = Clip(moved, lowest, highest)
        codes = Round(clipped)
    }""",
    DEQUANTISE: """(x, scale, offset) => (y) {
        scaled = Mul(x, scale)
        y = Add(scaled, offset)
    }""",
    INTEGER_CONV: f"<dilations, group, pads, strides> (x, w) => (sums) {{ sums = Conv {_WINDOW} (x, w) }}",
    INTEGER_MATMUL: "(x, w) => (sums) { sums = MatMul(x, w) }",
    # ONNX pads with zeros. So the padding is taken from every pixel, and its share of each sum is added again.
    _PADDED_CONV: f"""<dilations, group, pads, strides> (x, w, padding) => (sums) {{
        batch_axis = Constant <value_ints = [0]> ()
        taps = Constant <value_ints = [2, 3]> ()
        centred = Sub(x, padding)
        rest = Conv {_WINDOW} (centred, w)
        pixel = Unsqueeze(padding, batch_axis)
        totals = ReduceSum(w, taps)
        share = Conv <group: int = @group> (pixel, totals)
        sums = Add(rest, share)
    }}""",
}


def in_our_domain(proto: onnx.NodeProto) -> None:
    """Makes a node that is one of these operators call its function."""
    if proto.op_type in INTEGER_OPERATORS:
        proto.domain = DOMAIN
    if proto.op_type == INTEGER_CONV and len(proto.input) == 3:
        proto.op_type = _PADDED_CONV


def operator_of(proto: onnx.NodeProto) -> str:
    return INTEGER_CONV if (proto.domain, proto.op_type) == (DOMAIN, _PADDED_CONV) else proto.op_type


def functions_for(nodes: Iterable[onnx.NodeProto], opset: int) -> list[onnx.FunctionProto]:
    """The definitions that these nodes call, in ONNX's own operators."""
    called = sorted({node.op_type for node in nodes if node.domain == DOMAIN})
    header = f'<domain: "{DOMAIN}", opset_import: ["": {opset}]>'
    return [onnx.parser.parse_function(f"{header} {name} {_DEFINITIONS[name]}") for name in called]
