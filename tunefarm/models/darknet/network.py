"""A network under construction. Its weights come last, so its structure cannot depend on them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from tunefarm.core.arrays import Array
from tunefarm.core.errors import InputError
from tunefarm.core.model import Head, Model
from tunefarm.models import graph
from tunefarm.models.darknet.cfg import Section
from tunefarm.models.darknet.weights import Layout, Role, Slot, Weights, stand_in
from tunefarm.models.limits import MAX_NODES, check_tensor

INPUT = "input"
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape


class Network:
    def __init__(self, name: str, net: Section, input_shape: Shape) -> None:
        check_tensor(input_shape, f"{net.place()} input")
        self.name = name
        self.section = net
        """The section being read."""
        self.letterbox = net.flag("letter_box")
        self.layout = Layout(net.origin)
        self.layers: list[Tensor | None] = []
        """Each layer's output; None for a detection head, whose decoding is not part of the graph."""
        self.outputs: dict[str, Tensor] = {}
        self.heads: list[Head] = []
        self.input = Tensor(INPUT, input_shape)
        self._nodes: list[NodeProto] = []
        self._places: dict[str, str] = {}
        self._shapes = {INPUT: input_shape}
        self._constants: dict[str, Callable[[Weights], Array]] = {}

    def previous(self) -> Tensor:
        return self.earlier(-1) if self.layers else self.input

    def earlier(self, index: int, key: str = "") -> Tensor:
        """A layer's output, by its number or, if that is negative, by its distance."""
        here = len(self.layers)
        number = here + index if index < 0 else index
        if not 0 <= number < here:
            raise self.section.error(f"names layer {number}, which does not come before this one, layer {here}.", key)
        if (tensor := self.layers[number]) is None:
            raise self.section.error(f"reads layer {number}, a detection head. Route from a layer before it.", key)
        return tensor

    def _fresh(self, label: str) -> str:
        name = f"layer{len(self.layers)}_{label}"
        taken = name in self._shapes or name in self._constants
        return f"{name}_{len(self._shapes) + len(self._constants)}" if taken else name

    def node(self, op: str, first: Tensor, *others: str, shape: Shape | None = None, **attributes: Any) -> Tensor:
        """The result has the shape of `first` unless `shape` says otherwise."""
        result = Tensor(self._fresh(op.lower()), shape or first.shape)
        if min(result.shape) < 1:
            raise self.section.error(f"does not fit in its input of {first.shape[-1]}x{first.shape[-2]} pixels.")
        check_tensor(result.shape, f"{self.section.place()} output")
        if len(self._nodes) >= MAX_NODES:
            raise self.section.error(f"takes the network past the limit of {MAX_NODES:,} operators.")
        self._nodes.append(helper.make_node(op, [first.name, *others], [result.name], result.name, **attributes))
        self._shapes[result.name] = result.shape
        where = f"line {self.section.line}" if self.section.line else f"layer {len(self.layers)}"
        self._places[result.name] = f"{where} [{self.section.kind}]"
        return result

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        return x if shape == x.shape else self.node("Reshape", x, self.integers(*shape), shape=shape)

    def window(self, x: Tensor, starts: Shape, sizes: Shape, step: int = 1) -> Tensor:
        """The part of `x` with these channels, rows and columns; `step` is for rows and columns."""
        steps = (1, step, step)
        axes = [axis for axis in range(3) if sizes[axis] != x.shape[axis + 1]]
        if not axes:
            return x
        bounds = [(starts[a], starts[a] + (sizes[a] - 1) * steps[a] + 1, a + 1, steps[a]) for a in axes]
        operands = [self.integers(*column) for column in zip(*bounds, strict=True)]
        return self.node("Slice", x, *operands, shape=(x.shape[0], *sizes))

    def claim(self, role: Role, *shape: int) -> Slot:
        """The next numbers in the weights file."""
        return self.layout.claim(role, shape, self.section.place())

    def parameter(self, label: str, make: Callable[[Weights], Array]) -> str:
        name = self._fresh(label)
        self._constants[name] = make
        return name

    def floats(self, values: float | Sequence[float]) -> str:
        return self.parameter("constant", lambda _: np.array(values, np.float32))

    def integers(self, *values: int) -> str:
        return self.parameter("constant", lambda _: np.array(values, np.int64))

    def add_output(self, x: Tensor) -> str:
        name = f"output{len(self.outputs)}"
        shared = x == self.input or x in self.outputs.values()
        self.outputs[name] = self.node("Identity", x) if shared else x
        return name

    def model(self, weights: Weights | None, output_names: Sequence[str] = ()) -> Model:
        names = {tensor.name: name for name, tensor in self.outputs.items()}
        nodes = [NodeProto.FromString(node.SerializeToString()) for node in self._nodes]
        graph.rename(nodes, names)
        tensors = {names.get(name, name): (TensorProto.FLOAT, shape) for name, shape in self._shapes.items()}
        graph.check_output_names(output_names, tensors.keys() - {INPUT}, self.outputs, self.layout.model)
        outputs = list(output_names or self.outputs)
        nodes = graph.needed_nodes(nodes, outputs)
        data = graph.serialize(self.name, nodes, tensors, self._values(nodes, weights or stand_in), [INPUT], outputs)
        heads = tuple(head for head in self.heads if head.output in outputs)
        return Model(self.name, data, weights is not None, heads, self.letterbox, self._places)

    def _values(self, nodes: Sequence[NodeProto], weights: Weights) -> Iterator[tuple[str, Array]]:
        for name in dict.fromkeys(name for node in nodes for name in node.input if name in self._constants):
            with np.errstate(all="ignore"):
                value = self._constants[name](weights)
            if not np.isfinite(value).all():
                raise InputError(f"The weights for {self.layout.model} are damaged: {name} overflows float32.")
            yield name, value
