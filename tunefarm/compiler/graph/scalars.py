"""Which constants with one element are compiled into kernels, and which are their arguments.

A file does not say which of its numbers were trained. So a scalar is an argument, like any weight, unless it is part
of a known formula. Layers with such formulas keep the hashes that they have always had.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tunefarm.compiler.graph.definition import Node
from tunefarm.compiler.graph.network import PRODUCTS, Network
from tunefarm.compiler.graph.operators import ELEMENTWISE, NORMS, recognise
from tunefarm.compiler.graph.plan import Plan
from tunefarm.compiler.graph.products import find_products


class Use(NamedTuple):
    """One input of one node. An exporter shares a constant among uses whose values happen to be equal."""

    node: int
    position: int


_QUANTISED = frozenset({"DequantizeLinear", "QLinearConv", "QLinearMatMul", "QuantizeLinear"})
_COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_TAKE_TRAINED_VALUES = frozenset(
    {*ELEMENTWISE, *NORMS, *PRODUCTS, *_QUANTISED, *_COMPARISONS}
    | {"Concat", "DeformConv", "Einsum", "Mean", "Pow", "RMSNormalization", "Where"}
)
"""Any other operator's scalars are settings, such as a Resize's scale."""

_Step = tuple[str, *tuple[float, ...]]
"""An operator and the values of its scalars. With no values, it is any node of that operator."""

_RELU6: _Step = ("Clip", 0, 6)
_FORMULAS: tuple[tuple[_Step, ...], ...] = (
    *((("Clip", *bounds),) for bounds in ((0, 6), (0, 1), (-1, 1))),
    *(((op, 0),) for op in ("Clip", "Max", "Min", *sorted(_COMPARISONS))),
    *((("Pow", exponent),) for exponent in (2, 3, 0.5, -0.5, -1)),
    # The epsilon of a norm.
    *(((op, 10.0**-digits),) for op in ("Add", "Clip", "Max") for digits in range(3, 13)),
    # Hard sigmoid and hard swish.
    *((("Add", 3), _RELU6, *gate, sixth) for gate in ((), (("Mul",),)) for sixth in (("Div", 6), ("Mul", 1 / 6))),
    # GELU and its two approximations.
    (("Div", math.sqrt(2)), ("Erf",)),
    (("Mul", math.sqrt(0.5)), ("Erf",)),
    (("Mul", 0.044715), ("Add",), ("Mul", math.sqrt(2 / math.pi)), ("Tanh",)),
    (("Mul", 1.702), ("Sigmoid",)),
    *(((op,), ("Add", 1), *gate, ("Mul", 0.5)) for op in ("Erf", "Tanh") for gate in ((), (("Mul",),))),
    # The decoding of boxes: a centre between two corners, corners around a centre, and SSD's variances.
    (("Add",), ("Div", 2), ("Concat",)),
    *((("Slice",), ("Div", 2), (op,)) for op in ("Add", "Sub")),
    (("Slice",), ("Mul", 0.1), ("Mul",)),
    (("Slice",), ("Mul", 0.2), ("Exp",)),
    # YOLOv5's offsets and sizes, and Ultralytics' keypoints and angles.
    *(((part,), ("Mul", 2), (op,)) for part in ("Slice", "Split") for op in ("Add", "Pow", "Sub")),
    (("Mul", 2), ("Sub", 0.5), ("Add",)),
    *((("Add",), ("Mul", stride), ("Concat",)) for stride in (8, 16, 32, 64)),
    (("Sigmoid",), ("Sub", 0.25), ("Mul", math.pi)),
    (("Sub",), ("Div", 2), ("Split",)),
)
"""Each is a path through the graph."""

_BOUNDLESS = 1e30
"""A mask's fill, or a bound that does not bind."""


def trained_scalars(network: Network) -> frozenset[Use]:
    """The scalars that a new job takes as arguments."""
    fixed = _formula_nodes(network) | _attention_scales(network)
    return frozenset(
        use for use in _scalar_uses(network) if use.node not in fixed and abs(_value(network, use)) < _BOUNDLESS
    )


def scalars_of(plan: Plan, network: Network) -> frozenset[Use]:
    """The scalars that a plan of this network takes as arguments."""
    return frozenset(use for use in _scalar_uses(network) if _argument_name(network, use) in plan.aliases)


def changed_scalars(network: Network, retrained: Network) -> frozenset[Use]:
    """The scalars that differ between two files of one network."""
    uses = set(_scalar_uses(network)).intersection(_scalar_uses(retrained))
    return frozenset(use for use in uses if _value(network, use) != _value(retrained, use))


def with_arguments(network: Network, uses: Collection[Use]) -> Network:
    """A copy in which each of these uses reads a constant of its own, which is listed in its `scalars`."""
    changed = copy.copy(network)
    changed.nodes = list(network.nodes)
    changed.constants = dict(network.constants)
    changed.types = dict(network.types)
    changed.scalars = {}
    for use in sorted(set(uses).intersection(_scalar_uses(network))):
        node = changed.nodes[use.node]
        name = _argument_name(network, use)
        source = node.inputs[use.position]
        changed.scalars[name] = source
        changed.constants[name] = network.constants[source]
        changed.types[name] = network.types[source]
        inputs = (*node.inputs[: use.position], name, *node.inputs[use.position + 1 :])
        changed.nodes[use.node] = replace(node, inputs=inputs)
    return changed


def _argument_name(network: Network, use: Use) -> str:
    return f"{network.nodes[use.node].outputs[0]}.tunefarm.scalar{use.position}"


def _value(network: Network, use: Use) -> float:
    return float(network.constants[network.nodes[use.node].inputs[use.position]].item())


def _scalar_positions(network: Network, node: Node) -> list[int]:
    """Of its inputs that are one float, or one quantised byte."""
    kinds = ("float32", "float64", "int8", "uint8") if node.op in _QUANTISED else ("float32", "float64")
    constants = ((position, network.constants.get(name)) for position, name in enumerate(node.inputs))
    return [position for position, value in constants if value is not None and value.size == 1 and value.dtype in kinds]


def _scalar_uses(network: Network) -> Iterator[Use]:
    """All that could have been trained, but for the weights of our own layers, which have always been arguments."""
    for index, node in enumerate(network.nodes):
        positions = _scalar_positions(network, node) if node.op in _TAKE_TRAINED_VALUES else []
        if positions and not (node.op in PRODUCTS | NORMS and recognise(node, network)):
            yield from (Use(index, position) for position in positions)


def _are_close(values: Sequence[float], wanted: Sequence[float]) -> bool:
    """As near as a constant that went through float16."""
    return len(values) == len(wanted) and np.allclose(values, wanted, rtol=1e-3, atol=0)


def _formula_nodes(network: Network) -> set[int]:
    """The nodes whose scalars a formula states."""
    values = defaultdict(list)
    for use in _scalar_uses(network):
        values[use.node].append(_value(network, use))

    def paths(index: int, formula: tuple[_Step, ...]) -> Iterator[set[int]]:
        op, *wanted = formula[0]
        node = network.nodes[index]
        if node.op != op or (wanted and not _are_close(values[index], wanted)):
            return
        stated = {index} if wanted else set()
        if len(formula) == 1:
            yield stated
            return
        for reader in (reader for name in node.outputs for reader in network.consumers.get(name, ())):
            yield from (stated | rest for rest in paths(reader, formula[1:]))

    found = (path for index in range(len(network.nodes)) for formula in _FORMULAS for path in paths(index, formula))
    return set().union(*found)


def _attention_scales(network: Network) -> set[int]:
    """The nodes that divide a product by the root of its depth, at once or in two equal steps."""
    found = set()
    for product in find_products(network):
        depth = product.operator.products[0].depth
        for index in (*product.own, *product.views):
            node = network.nodes[index]
            values = [_value(network, Use(index, position)) for position in _scalar_positions(network, node)]
            powers = {"Mul": (-0.5, -0.25), "Div": (0.5, 0.25)}.get(node.op, ())
            if any(_are_close(values, [depth**power]) for power in powers):
                found.add(index)
    return found
