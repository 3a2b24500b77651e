"""Inputs to check kernels and models on: varied for every number type, and valid for the operators that read them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from onnx import helper

from tunefarm.compiler.graph.definition import Argument, Constant, Definition, Node
from tunefarm.compiler.graph.integers import DEQUANTISE, INTEGER_CONV, INTEGER_PRODUCTS, QUANTISE
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.onnx_form import kernel_shape
from tunefarm.compiler.graph.operators import RESHAPES
from tunefarm.core.operands import Operand, TensorType
from tunefarm.core.precision import INT8


class _Range(NamedTuple):
    """Without its upper end."""

    low: float
    high: float


_SIGNED, _PICTURE, _POSITIVE = _Range(-1, 1), _Range(0, 1), _Range(1, 2)
_DIVISOR, _EXPONENT, _WHOLE = _Range(1, 8), _Range(0, 4), _Range(0, 100)
_VARIED = {"bool": _Range(0, 2), "uint8": _Range(0, 256), "int8": _Range(-128, 128)}
_FLAT_FLOATS, _FLAT_INTEGERS = _Range(0.797, 0.803), _Range(100, 103)

_NEED_POSITIVE = frozenset(
    {"Acosh", "BatchNormalization", "Div", "Log", "Mod", "Pow", "Reciprocal", "ReduceLogSum", "Sqrt"}
)
_KEEP_VALUES = frozenset({*RESHAPES, "Cast", "Concat", "Expand", "Identity", "Slice", "Split", "Tile", "Transpose"})
_STEP = _Range(0.01, 0.02)
_PRODUCT_SCALES = {1: _STEP, 4: _STEP, 6: _POSITIVE}
_SMALL_FLOATS = {
    "Dropout": {1: _STEP},
    "QLinearConv": _PRODUCT_SCALES,
    "QLinearMatMul": _PRODUCT_SCALES,
    "QuantizeLinear": {1: _STEP},
}
"""Ratios and scales, by input. With these, few quantised results are saturated."""

_CODES = _Range(-128, 128)
_CODE_SIZE = 74
"""The root mean square of varied codes."""
_FACTORS, _ZERO_POINTS, _OFFSETS = _Range(20, 40), _Range(-40, 40), _Range(-0.5, 0.5)
_GATE_SCALING = _Range(120, 180), _Range(-80, -50)
"""The factors and zero points of values from 0 to 1."""

_TypeOf = Callable[[str], TensorType | None]


def _is_float(kind: TensorType | None) -> bool:
    return kind is None or kind.dtype.startswith("float")


def _is_whole(onnx_type: int) -> bool:
    return helper.tensor_dtype_to_np_dtype(onnx_type).kind in "iu"


def _demands(node: Node, type_of: _TypeOf) -> Iterator[tuple[str, _Range]]:
    """What a node needs of its own inputs."""
    if node.op.startswith(("Gather", "Scatter")):
        data, indices = (kind.shape if (kind := type_of(name)) else (1,) for name in node.inputs[:2])
        if node.op.endswith("ND"):
            sizes = data[node.attributes.get("batch_dims", 0) :][: indices[-1]]
        else:
            sizes = data[node.attributes.get("axis", 0) :][:1]
        yield node.inputs[1], _Range(0, min(sizes, default=1))
    elif node.op in ("CumProd", "CumSum", "MaxUnpool", "OneHot", "ReverseSequence", "RoiAlign"):
        yield from _places(node, type_of)
    elif wanted := _SMALL_FLOATS.get(node.op):
        yield from ((name, wanted[index]) for index, name in enumerate(node.inputs) if index in wanted)
    elif node.op in ("Div", "Mod"):
        yield node.inputs[1], _POSITIVE if _is_float(type_of(node.inputs[1])) else _DIVISOR
    elif node.op in ("Pow", "BitShift") and not _is_float(type_of(node.inputs[1])):
        yield node.inputs[1], _EXPONENT
    elif node.op == "Cast" and _is_float(type_of(node.inputs[0])) and _is_whole(node.attributes["to"]):
        yield node.inputs[0], _WHOLE


def _places(node: Node, type_of: _TypeOf) -> Iterator[tuple[str, _Range]]:
    """For an input that is an axis, a length, an index or a box."""
    data, result = (kind.shape if (kind := type_of(name)) else (1,) for name in (node.inputs[0], node.outputs[0]))
    if node.op == "OneHot":
        yield node.inputs[0], _Range(0, result[node.attributes.get("axis", -1)])
    elif node.op == "MaxUnpool":
        yield node.inputs[1], _Range(0, math.prod(result))
    elif node.op == "RoiAlign":
        # Where a box's size sets its samples, ONNX Runtime fails if its corners are swapped by a pixel for each bin.
        sizes = data[2:] if node.attributes.get("sampling_ratio") else (*data[2:], *result[2:])
        yield node.inputs[1], _Range(0, min(sizes, default=1) / node.attributes.get("spatial_scale", 1))
        yield node.inputs[2], _Range(0, data[0])
    elif node.op == "ReverseSequence":
        yield node.inputs[1], _Range(1, data[node.attributes.get("time_axis", 0)] + 1)
    else:
        yield node.inputs[1], _Range(0, len(data))


def _scalings(nodes: Sequence[Node], type_of: _TypeOf) -> Iterator[tuple[str, _Range]]:
    """For a quantised graph. Dequantised values then have a size near one, and few codes are saturated."""
    sizes: dict[str, float] = {}
    gates = {node.outputs[0] for node in nodes if node.op in ("HardSigmoid", "Sigmoid")}
    for node in nodes:
        if node.op in INTEGER_PRODUCTS and (weights := type_of(node.inputs[1])):
            depth = math.prod(weights.shape[1:]) if node.op == INTEGER_CONV else weights.shape[0]
            sizes[node.outputs[0]] = _CODE_SIZE**2 * math.sqrt(depth)
        elif node.op == DEQUANTISE:
            size = sizes.get(node.inputs[0], _CODE_SIZE)
            yield from zip(node.inputs[1:], (_Range(0.75 / size, 1.5 / size), _OFFSETS), strict=True)
        elif node.op == QUANTISE:
            factors, zeros = _GATE_SCALING if node.inputs[0] in gates else (_FACTORS, _ZERO_POINTS)
            # A Dequantise of these codes undoes the factor, or an earlier step's mistake would fade at each pair.
            sizes[node.outputs[0]] = factors.high
            yield from zip(node.inputs[1:], (factors, zeros), strict=True)


def _valid_ranges(nodes: Sequence[Node], type_of: _TypeOf) -> dict[str, _Range]:
    """For each value that must be an index, a divisor or the like, or that one is made from."""
    ranges = dict(_scalings(nodes, type_of))

    def narrow(name: str, wanted: _Range) -> None:
        low, high = ranges.get(name, wanted)
        low = max(low, wanted.low)
        ranges[name] = _Range(low, high if (high := min(high, wanted.high)) > low else low + 1)

    for node in reversed(nodes):
        for name, wanted in _demands(node, type_of):
            narrow(name, wanted)
        for wanted in [ranges[name] for name in node.outputs if name in ranges]:
            for name in filter(None, node.inputs):
                if node.op in _KEEP_VALUES:
                    narrow(name, wanted)
                elif not _is_float(type_of(name)):
                    # Arithmetic can take an index anywhere, so only the lowest is safe. A divisor stays positive.
                    narrow(name, wanted if wanted.low else _Range(0, 1))
    return ranges


def _operand(kind: TensorType, seed: int, values: _Range) -> Operand:
    width = values.high - values.low
    if kind.dtype == "float32":
        return Operand(kind.shape, seed, offset=values.low / width, scale=width)
    return Operand(kind.shape, seed, offset=values.low, dtype=kind.dtype, spread=width)


def _varied(kind: TensorType, floats: _Range) -> _Range:
    if _is_float(kind):
        return floats
    return _VARIED.get(kind.dtype, _Range(-100, 100) if kind.dtype.startswith("int") else _WHOLE)


def _scalar_range(nodes: Sequence[Node], name: str, positive: bool) -> _Range:
    """One value must serve the whole check, so it is neither a factor near zero nor a bound that hides the rest."""
    for node in (node for node in nodes if name in node.inputs):
        if node.op == "Max" or (node.op, node.inputs.index(name)) == ("Clip", 1):
            return _STEP
        if node.op in ("Clip", "Min") and positive:
            return _Range(1.5, 2)
    return _Range(0.25, 0.75)


def task_inputs(definition: Definition, flat: bool = False) -> dict[str, Operand]:
    """By argument, before any packing, in ranges that keep every result finite and of a size near one.

    With `flat`, what is not a weight, an index or a divisor is bright and nearly constant.
    """
    operator = definition.operator
    read: list[Argument | Constant] = [*definition.inputs, *definition.constants, *definition.outputs]
    types = {each.name: TensorType(each.shape, each.dtype) for each in read}
    valid = _valid_ranges(definition.nodes, types.get)
    positive = operator is None and any(node.op in _NEED_POSITIVE for node in definition.nodes)
    operands = {}
    for seed, argument in enumerate(definition.inputs, 1):
        kind = TensorType(kernel_shape(definition, argument), argument.stored_as)
        if conv := definition.convolutions.get(argument.name):
            # As at export, narrow weights are rounded only when they have been packed.
            kind = TensorType(kind.shape)
            values = _CODES if argument.format == INT8 else _Range(-2 / conv.depth**0.5, 2 / conv.depth**0.5)
        elif argument.name in valid:
            values = valid[argument.name]
        elif argument.weight and argument.size == 1 and _is_float(kind):
            values = _scalar_range(definition.nodes, argument.name, positive)
        elif flat and not argument.weight and argument.dtype != "bool":
            values = _FLAT_FLOATS if _is_float(kind) else _FLAT_INTEGERS
        else:
            values = _varied(kind, _POSITIVE if positive else _SIGNED)
        operands[argument.name] = _operand(kind, seed, values)
    return operands


def model_inputs(network: Network, floats: tuple[float, float] = _PICTURE) -> dict[str, Operand]:
    return seeded_values(network, network.inputs, floats)


def seeded_values(network: Network, names: Iterable[str], floats: tuple[float, float]) -> dict[str, Operand]:
    """Values for inputs or constants, each valid for the operators that read it."""
    valid = _valid_ranges(network.nodes, network.types.get)
    return {
        name: _operand(network.port(name), seed, valid.get(name) or _varied(network.types[name], _Range(*floats)))
        for seed, name in enumerate(names, 1)
    }
