"""A quantised file's nodes in one spelling, whichever tool wrote them.

A *pair* is a `QuantizeLinear` and the `DequantizeLinear` that reads it.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tunefarm.compiler.graph.definition import Node
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.operators import moved_inputs, only_moves
from tunefarm.compiler.graph.respell import Respeller
from tunefarm.compiler.int8.focus import folded_focus
from tunefarm.compiler.int8.writer import channel_axis
from tunefarm.core.arrays import Array
from tunefarm.core.operands import TensorType

TO_BYTES, FROM_BYTES = "QuantizeLinear", "DequantizeLinear"

_SMALLEST_SCALE = 1e-30
"""Its inverse must be a float32 too."""


class Scaling(NamedTuple):
    """Codes stand for `(codes - zero) * scale`. Both have one entry, or one for each channel."""

    scale: tuple[float, ...]
    zero: tuple[int, ...]

    @property
    def is_uniform(self) -> bool:
        return len(self.scale) == 1

    @classmethod
    def of(cls, scale: Array, zero: Array) -> "Scaling":
        entries = list(zip(scale.ravel().tolist(), zero.ravel().tolist(), strict=True))
        return cls(*zip(*(entries[:1] if len(set(entries)) == 1 else entries), strict=True))


BYTES = {"int8": Scaling((1.0,), (0,)), "uint8": Scaling((1.0,), (-128,))}
"""How codes stand for a file's bytes."""


def scaling_of(node: Node, network: Network) -> Scaling | None:
    """Of either node of a pair. None for any other, and for one that our operators cannot express."""
    if node.op not in (TO_BYTES, FROM_BYTES) or node.attributes.get("block_size"):
        return None
    sides = [network.types[name] for name in (node.inputs[0], node.outputs[0])]
    values, stored = sides if node.op == TO_BYTES else sides[::-1]
    if values.dtype != "float32" or stored.dtype not in BYTES or not values.shape:
        return None
    if node.inputs[0] in network.constants or not all(name in network.constants for name in node.inputs[1:]):
        return None
    scale, *zeros = (network.constants[name].ravel() for name in node.inputs[1:])
    if scale.dtype != np.float32 or not (np.isfinite(scale) & (scale > _SMALLEST_SCALE)).all():
        return None
    zero = (zeros[0].astype(int) if zeros else 0) + np.full(scale.shape, BYTES[stored.dtype].zero)
    scaling = Scaling.of(*np.broadcast_arrays(scale, zero))
    on_channels = node.attributes.get("axis", 1) % len(values.shape) == channel_axis(values.shape)
    return scaling if scaling.is_uniform or on_channels else None


def moved_by(node: Node, network: Network) -> tuple[str, ...]:
    """The tensors among whose values a node only chooses, so that it can work on their codes. Empty for any other."""
    if not only_moves(node) or node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return ()
    moved = moved_inputs(node)
    return () if any(name in network.constants for name in moved) else moved


def simplify_pairs(network: Network) -> None:
    """Leaves pairs around float operators, with none twice, needless or with a node inside it. No value changes."""
    tidying = _without_twins, _clipped_first, _without_needless
    for rewrite in (
        _products_spelt_out,
        _gains_folded,
        *tidying,
        _slices_joined_first,
        _folded_through_pairs,
        *tidying,
    ):
        network.set_nodes(list(rewrite(network)))


def _constant(network: Network, name: str, value: Array) -> str:
    network.constants[name] = value
    network.types[name] = TensorType(value.shape, str(value.dtype))
    return name


def _tensor(network: Network, node: Node, label: str, shape: tuple[int, ...], dtype: str = "float32") -> str:
    """A new value on the way to a node's result."""
    name = f"{node.outputs[0]}.tunefarm.{label}"
    network.types[name] = TensorType(shape, dtype)
    network.labels[name] = network.labels[node.outputs[0]]
    return name


def _products_spelt_out(network: Network) -> Iterator[Node]:
    for node in network.nodes:
        is_product = node.op in ("QLinearConv", "QLinearMatMul")
        if is_product and all(name in network.constants for name in node.inputs[1:]):
            yield from _spelt_out(network, node)
        else:
            yield node


def _spelt_out(network: Network, node: Node) -> list[Node]:
    x_scale, _, codes, scale, zero, y_scale, _, *bias = (network.constants[name] for name in node.inputs[1:])
    is_conv = node.op == "QLinearConv"
    if codes.ndim != (4 if is_conv else 2) or x_scale.size > 1 or y_scale.size > 1 or scale.dtype != np.float32:
        return [node]
    column = (-1, 1, 1, 1) if is_conv else (-1,)
    weights = (codes.astype(np.float32) - zero.astype(np.float32).reshape(column)) * scale.reshape(column)
    values = _tensor(network, node, "input", network.shape(node.inputs[0]))
    result = _tensor(network, node, "result", network.shape(node.outputs[0]))
    inputs = [values, _constant(network, f"{result}.weights", weights)]
    for sums in bias:
        inputs.append(_constant(network, f"{result}.bias", (sums * scale.ravel() * x_scale).astype(np.float32)))
    return [
        Node(FROM_BYTES, node.inputs[:3], (values,)),
        Node(node.op.removeprefix("QLinear"), tuple(inputs), (result,), node.attributes),
        Node(TO_BYTES, (result, *node.inputs[6:8]), node.outputs),
    ]


def _gains_folded(network: Network) -> Iterator[Node]:
    """In training, PyTorch divides a convolution's result by its batch norm's gains, and then applies the norm."""
    convs: dict[str, Node] = {}
    for index, node in enumerate(network.nodes):
        conv = convs.get(node.inputs[0]) if node.op in ("Add", "Div", "Mul") else None
        written = (conv and _with_step(network, conv, node)) or node
        is_conv = written.op == "Conv" and all(name in network.constants for name in written.inputs[1:])
        if is_conv and network.is_image(node.outputs[0]) and network.only_consumer(index) is not None:
            convs[node.outputs[0]] = written
        yield written


def _with_step(network: Network, conv: Node, step: Node) -> Node | None:
    """None unless the step's operand is a constant for each channel."""
    weights, *biases = (network.constants[name] for name in conv.inputs[1:])
    operand = network.constants.get(step.inputs[1])
    if operand is None or operand.shape not in ((len(weights), 1, 1), (1, len(weights), 1, 1)):
        return None
    if not np.isfinite(operand).all() or (step.op == "Div" and not operand.all()):
        return None
    apply = {"Add": np.add, "Div": np.divide, "Mul": np.multiply}[step.op]
    bias = apply(biases[0] if biases else np.float32(0), operand.ravel())
    if step.op != "Add":
        weights = apply(weights, operand.reshape(-1, 1, 1, 1))
    (result,) = step.outputs
    network.labels[result] = network.labels[conv.outputs[0]]
    folded = (
        _constant(network, f"{result}.tunefarm.filters", weights),
        _constant(network, f"{result}.tunefarm.bias", bias),
    )
    return replace(conv, inputs=(conv.inputs[0], *folded), outputs=step.outputs)


def _reading(node: Node, same: dict[str, str]) -> Node:
    return replace(node, inputs=tuple(same.get(name, name) for name in node.inputs))


def _byte_bounds(node: Node, network: Network) -> tuple[int, int] | None:
    """Of a Clip of bytes, as codes."""
    dtype = network.types[node.inputs[0]].dtype if node.op == "Clip" else ""
    if dtype not in BYTES or not all(name in network.constants for name in node.inputs[1:] if name):
        return None
    low, high = (*node.inputs[1:], "", "")[:2]
    (zero,) = BYTES[dtype].zero
    return (
        network.constants[low].item() + zero if low else -128,
        network.constants[high].item() + zero if high else 127,
    )


def _without_twins(network: Network) -> Iterator[Node]:
    """TensorRT's tools give each reader of a tensor a pair of its own."""
    first: dict[Hashable, str] = {}
    same: dict[str, str] = {}
    for node in (_reading(node, same) for node in network.nodes):
        result = node.outputs[0]
        if (settings := scaling_of(node, network) or _byte_bounds(node, network)) and result not in network.outputs:
            same[result] = first.setdefault((node.op, node.inputs[0], settings, network.types[result].dtype), result)
        yield node


def _clipped_first(network: Network) -> Iterator[Node]:
    """PyTorch spells a range of 7 bits as a Clip of the bytes. A Clip of the values gives the same."""
    for node in network.nodes:
        bounds = _byte_bounds(node, network)
        maker = network.maker(node.inputs[0]) if bounds else None
        scaling = scaling_of(maker, network) if maker else None
        if not (bounds and maker and scaling and scaling.is_uniform):
            yield node
            continue
        clipped = _tensor(network, node, "clipped", network.shape(node.outputs[0]))
        limits = (np.array((code - scaling.zero[0]) * scaling.scale[0], np.float32) for code in bounds)
        names = (_constant(network, f"{clipped}.{at}", limit) for at, limit in enumerate(limits))
        yield Node("Clip", (maker.inputs[0], *names), (clipped,))
        yield replace(maker, inputs=(clipped, *maker.inputs[1:]), outputs=node.outputs)


def _pair_ending_in(node: Node, network: Network) -> tuple[Node, Scaling] | None:
    """The first node of the pair, and the one scaling of both."""
    scaling = scaling_of(node, network) if node.op == FROM_BYTES else None
    first = network.maker(node.inputs[0]) if scaling else None
    return (first, scaling) if scaling and first and scaling_of(first, network) == scaling else None


def _slices_joined_first(network: Network) -> Iterator[Node]:
    """Equal pairs on the slices that a concat joins become one after it, which leaves a Focus stem in one piece."""
    for node in network.nodes:
        lasts = [last for name in node.inputs if node.op == "Concat" and (last := network.maker(name))]
        pairs = [pair for last in lasts if (pair := _pair_ending_in(last, network)) and pair[1].is_uniform]
        sources = tuple(first.inputs[0] for first, _ in pairs)
        slices = [maker for name in sources if (maker := network.maker(name, "Slice"))]
        if len(slices) < len(node.inputs) or len({scaling for _, scaling in pairs}) != 1:
            yield node
            continue
        joined = _tensor(network, node, "joined", network.shape(node.outputs[0]))
        yield replace(node, inputs=sources, outputs=(joined,))
        yield from _paired(network, pairs[0][0], lasts[0], joined, node.outputs[0])


def _paired(network: Network, first: Node, last: Node, source: str, result: str) -> list[Node]:
    """A pair like that of `first` and `last`, between other tensors."""
    last = replace(last, outputs=(result,))
    stored = _tensor(network, last, "bytes", network.shape(source), network.types[first.outputs[0]].dtype)
    return [replace(_with_source(first, source), outputs=(stored,)), _with_source(last, stored)]


def _folded_through_pairs(network: Network) -> Iterator[Node]:
    """A convolution takes in a zero Pad or a Focus stem. A pair between them can as well come before both."""
    respeller = Respeller(network.constants, network.types)
    for node in network.nodes:
        if node.op == "Pad":
            respeller.respell(node)
        if node.op != "Conv":
            yield node
            continue
        last = network.maker(node.inputs[0])
        pair = _pair_ending_in(last, network) if last else None
        first = pair[0] if pair and pair[1].is_uniform else None
        direct = _with_source(node, first.inputs[0]) if first else node
        folded = folded_focus(direct, network) or respeller.respell(direct)[0]
        if folded == direct:
            yield node
        elif first and last:
            values = _tensor(network, node, "source", network.shape(folded.inputs[0]))
            yield from _paired(network, first, last, folded.inputs[0], values)
            yield _with_source(folded, values)
        else:
            yield folded


def _with_source(node: Node, source: str) -> Node:
    return replace(node, inputs=(source, *node.inputs[1:]))


def _without_needless(network: Network) -> Iterator[Node]:
    """A pair changes nothing if its input already has its scaling, as after a max pool."""
    scalings: dict[str, Scaling] = {}
    same: dict[str, str] = {}
    for node in network.nodes:
        result = node.outputs[0]
        if node.op == FROM_BYTES and (scaling := scaling_of(node, network)):
            scalings[result] = scaling
        moved = [scalings.get(name) for name in moved_by(node, network)]
        if len(set(moved)) == 1 and moved[0] and moved[0].is_uniform:
            scalings[result] = moved[0]
        if (pair := _pair_ending_in(node, network)) and scalings.get(source := pair[0].inputs[0]) == pair[1]:
            same[result] = same.get(source, source)
        yield _reading(node, same)
