"""A value as a strided view of an earlier tensor, so that a kernel reads it where it lies."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tunefarm.compiler.graph.definition import Node
from tunefarm.compiler.graph.forms.products import Factor, Matrices
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.operators import RESHAPES, TO_LAST, turns_image


class Scale(NamedTuple):
    """A number that is compiled in, times the factors that are arguments."""

    number: float = 1
    factors: tuple[Factor, ...] = ()

    def times(self, other: "Scale") -> "Scale":
        return Scale(self.number * other.number, self.factors + other.factors)


UNSCALED = Scale()


@dataclass(frozen=True)
class Strided:
    """Its element at `index` is `scale` times that of the flat `source` at `first + index · steps`."""

    source: str
    shape: tuple[int, ...]
    steps: tuple[int, ...]
    first: int = 0
    scale: Scale = UNSCALED
    nodes: tuple[int, ...] = ()
    """The indices of those that it stands for."""

    def permuted(self, order: list[int]) -> "Strided":
        return replace(self, shape=tuple(self.shape[at] for at in order), steps=tuple(self.steps[at] for at in order))

    def unpermuted(self, order: list[int]) -> "Strided":
        """What a transpose by that order would turn into this."""
        return self.permuted(inverse_order(order))

    def sliced(self, axis: int, kept: range) -> "Strided":
        shape, steps = list(self.shape), list(self.steps)
        shape[axis], steps[axis] = len(kept), steps[axis] * kept.step
        return replace(self, shape=tuple(shape), steps=tuple(steps), first=self.first + kept.start * self.steps[axis])

    def reshaped(self, shape: tuple[int, ...]) -> "Strided | None":
        """None if that would take a copy."""
        axes = [(size, step) for size, step in zip(self.shape, self.steps, strict=True) if size > 1]
        steps, left, step = [], 1, 1
        for size in reversed(shape):
            while left % size:
                if left > 1 and axes[-1][1] != left * step:
                    return None
                more, its_step = axes.pop()
                left, step = left * more, its_step if left == 1 else step
            steps.append(step)
            left, step = left // size, step * size
        return replace(self, shape=shape, steps=tuple(reversed(steps)))

    def as_matrices(self, rank: int = 0) -> Matrices:
        """With leading axes that are broadcast, up to that rank."""
        steps = [step if size > 1 else 0 for size, step in zip(self.shape, self.steps, strict=True)]
        return Matrices(self.source, self.first, (*[0] * (rank - len(steps)), *steps))


def inverse_order(order: list[int]) -> list[int]:
    """The order of the transpose that undoes one by this order."""
    return [order.index(axis) for axis in range(len(order))]


def dense(name: str, shape: tuple[int, ...]) -> Strided:
    return Strided(name, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def order_of(transpose: Node, network: Network) -> list[int]:
    return list(transpose.attributes.get("perm", reversed(range(len(network.shape(transpose.inputs[0]))))))


def number_of(name: str, network: Network) -> float | None:
    """The value of a constant with one element that is compiled in."""
    value = network.constants.get(name)
    return None if value is None or value.size != 1 or name in network.scalars else float(value.item())


def scaling(node: Node, network: Network) -> tuple[str, Scale] | None:
    """If the node multiplies a value by a number: that value, and the number."""
    sides = {"Mul": (node.inputs, node.inputs[::-1]), "Div": (node.inputs,)}.get(node.op, ())
    for value, factor in sides:
        number = network.constants.get(factor)
        if number is None or number.size != 1 or network.shape(value) != network.shape(node.outputs[0]):
            continue
        if factor in network.scalars:
            return value, Scale(factors=(Factor(factor, divides=node.op == "Div"),))
        amount = float(number.item())
        if 0 < abs(amount) < math.inf:
            return value, Scale(amount if node.op == "Mul" else 1 / amount)
    return None


def seen_through(name: str, network: Network) -> Strided:
    """From as far back as nodes only move or scale the values. A change of an image's layout is free already."""
    plain, index = dense(name, network.shape(name)), network.producer.get(name)
    if index is None:
        return plain
    node = network.nodes[index]
    if scaled := scaling(node, network):
        inner = seen_through(scaled[0], network)
        return replace(inner, scale=inner.scale.times(scaled[1]), nodes=(*inner.nodes, index))
    if not may_be_a_view(node, network) or _may_be_free(node, network):
        return plain
    moved = moved_by(seen_through(node.inputs[0], network), node, name, network)
    return replace(moved, nodes=(*moved.nodes, index)) if moved else plain


def may_be_a_view(node: Node, network: Network) -> bool:
    """Whether it only picks or moves the values of its first input, in a way that is known before it runs."""
    moves = node.op in RESHAPES or node.op in ("Gather", "Slice", "Split", "Transpose")
    return moves and all(name in network.constants for name in node.inputs[1:] if name)


def _may_be_free(node: Node, network: Network) -> bool:
    """Whether it turns what a layer may have written channels-last. Attention's heads have four axes too."""
    maker = network.maker(node.inputs[0])
    return (
        turns_image(node, network, [TO_LAST]) and maker is not None and maker.op not in (*RESHAPES, "Gather", "Split")
    )


def split_range(split: Node, name: str, network: Network) -> range | None:
    """The positions along its axis that one of its results takes. None if an earlier one's size is not known."""
    before, axis = split.outputs[: split.outputs.index(name)], split.attributes.get("axis", 0)
    if not all(each in network.types for each in before):
        return None
    start = sum(network.shape(each)[axis] for each in before)
    return range(start, start + network.shape(name)[axis])


def moved_by(view: Strided, node: Node, name: str, network: Network) -> Strided | None:
    """The node's result `name` as a view, given one of its input. None if that would take a copy."""
    shape, axis = network.shape(name), node.attributes.get("axis", 0)
    if node.op == "Transpose":
        return view.permuted(order_of(node, network))
    if node.op == "Split":
        part = split_range(node, name, network)
        return None if part is None else view.sliced(axis, part)
    if node.op == "Gather":
        if (chosen := network.constants[node.inputs[1]]).size != 1:
            return None
        start = int(chosen.item()) % view.shape[axis]
        view = view.sliced(axis, range(start, start + 1))
    if node.op == "Slice":
        starts, ends, axes, steps = (network.constants.get(each) for each in (*node.inputs[1:], "", "")[:4])
        assert starts is not None and ends is not None
        if steps is not None and steps.min() < 1:
            return None
        for at, bounds in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            axis, step = at if axes is None else int(axes[at]), 1 if steps is None else int(steps[at])
            view = view.sliced(axis, range(view.shape[axis])[slice(*bounds, step)])
    return view.reshaped(shape)
