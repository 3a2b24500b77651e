"""Which of a quantised file's tensors are held as codes, and where codes and values turn into each other."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from tunefarm.compiler.graph.definition import Node
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.operators import ELEMENTWISE
from tunefarm.compiler.int8.qdq.pairs import BYTES, FROM_BYTES, TO_BYTES, Scaling, moved_by, scaling_of
from tunefarm.compiler.int8.writer import Writer

_TAKE_STEPS = frozenset({"GlobalMaxPool", "MaxPool", "Resize"})
"""Of the nodes that move values, those that run a kernel in any case."""


class Coded(NamedTuple):
    codes: str
    scaling: Scaling


class Tensors:
    """Gives each tensor of the file in the form that a reader asks for, and writes the nodes that this takes."""

    def __init__(self, network: Network, writer: Writer) -> None:
        self._network, self._writer = network, writer
        self.coded: dict[str, Coded] = {}
        """The tensors that have been written only as codes."""
        self._wanted = _wanted_scalings(network)
        self._quantised: dict[tuple[str, Scaling], str] = {}
        self._shared: dict[str, str] = {}

    def as_in_file(self, name: str, result: str = "") -> str:
        """In its own type. What is computed for that is named `result`, if given."""
        if name not in self.coded:
            return name
        writer, kind = self._writer, self._network.types[name]
        if kind.dtype not in BYTES:
            return self._dequantised(name, result) if result else self._values(name)
        result = result or writer.fresh(f"{name}.bytes")
        to = helper.np_dtype_to_tensor_dtype(np.dtype(kind.dtype))
        writer.types[result] = kind
        writer.keep(Node("Cast", (self._values(name),), (result,), {"to": to}))
        return result

    def codes(self, name: str, scaling: Scaling) -> str:
        if self._has(name, scaling):
            return self._quantised.get((name, scaling)) or self.coded[name].codes
        maker = self._network.maker(name)
        if maker and self._wanted.get(name) == scaling and self._quantises_first(maker, scaling):
            made = self._moved(maker, [self.codes(each, scaling) for each in moved_by(maker, self._network)])
        else:
            made = self._quantise(self._values(name), scaling, name)
        self._quantised[name, scaling] = made
        return made

    def move(self, node: Node) -> bool:
        """Writes a node that only moves values as one on codes, if its inputs allow that."""
        names = moved_by(node, self._network)
        if not names or not all(name in self.coded for name in names):
            return False
        scalings = [self.coded[name].scaling for name in names]
        if len(set(scalings)) == 1 and scalings[0].is_uniform:
            scaling = scalings[0]
        elif self._joins_channels(node):
            widths = [self._network.shape(name)[1] for name in names]
            by_field = zip(*scalings, strict=True)
            scaling = Scaling.of(*(np.concatenate(list(map(np.broadcast_to, each, widths))) for each in by_field))
        else:
            return False
        self.coded[node.outputs[0]] = Coded(self._moved(node, [self.coded[name].codes for name in names]), scaling)
        return True

    def rectify(self, node: Node) -> bool:
        """Keeps a Relu of codes as codes, unless the file quantises it anew. Zero has a code, so that is exact."""
        source, result = node.inputs[0], node.outputs[0]
        if (
            node.op != "Relu"
            or source not in self.coded
            or not self._network.is_image(source)
            or result in self._wanted
        ):
            return False
        writer, scaling = self._writer, self.coded[source].scaling
        name, shape = writer.fresh(f"{result}.rectified"), self._network.shape(result)
        writer.add(node.op, (self._values(source),), name, shape, like=result)
        self.coded[result] = Coded(self._quantise(name, scaling, result), scaling)
        return True

    def scale_back(self, source: str, scaling: Scaling, result: str) -> str:
        scale = np.array(scaling.scale)
        return self._writer.dequantise(source, scale, -scale * scaling.zero, result)

    def _quantise(self, values: str, scaling: Scaling, name: str) -> str:
        factor = 1 / np.array(scaling.scale)
        return self._writer.quantise(values, factor, scaling.zero, self._writer.fresh(f"{name}.codes"))

    def _dequantised(self, name: str, result: str) -> str:
        return self.scale_back(*self.coded[name], result)

    def _values(self, name: str) -> str:
        """In float32. Each reader gets them anew, so that they are never stored."""
        if name in self._shared:
            return self._shared[name]
        result, kind = self._writer.fresh(f"{name}.values"), self._network.types[name]
        if name not in self.coded:
            is_float = kind.dtype == "float32"
            return name if is_float else self._writer.add("Cast", (name,), result, kind.shape, to=TensorProto.FLOAT)
        if _gates_itself(name, self._network):
            self._shared[name] = result
        return self._dequantised(name, result)

    def _moved(self, node: Node, codes: list[str]) -> str:
        (name,) = node.outputs
        inputs = (*codes, *node.inputs[len(codes) :])
        result = self._writer.fresh(f"{name}.codes")
        return self._writer.add(node.op, inputs, result, self._network.shape(name), like=name, **node.attributes)

    def _has(self, name: str, scaling: Scaling) -> bool:
        return (name, scaling) in self._quantised or (name in self.coded and self.coded[name].scaling == scaling)

    def _joins_channels(self, node: Node) -> bool:
        is_image = len(self._network.shape(node.outputs[0])) == 4
        return node.op == "Concat" and is_image and node.attributes["axis"] % 4 == 1

    def _quantises_first(self, node: Node, scaling: Scaling) -> bool:
        """Whether a node's inputs should get the scaling that is wanted of its result.

        A concat of codes that cannot get it for nothing rescales them as it copies: one kernel, and not one for each.
        """
        names = moved_by(node, self._network)
        if not names or not scaling.is_uniform:
            return False
        if node.op == "Concat" and node.outputs[0] not in self.coded:
            return True
        return all(self._is_free(name, scaling) for name in names)

    def _is_free(self, name: str, scaling: Scaling) -> bool:
        """Whether its codes in this scaling take no kernel of their own, since the one that makes it can give them."""
        network = self._network
        if self._has(name, scaling):
            return True
        if self._wanted.get(name) != scaling:
            return False
        maker = network.maker(name)
        if maker is None or maker.op in _TAKE_STEPS:
            return True
        if maker.op == FROM_BYTES:
            return len(network.consumers[maker.inputs[0]]) == 1 and maker.inputs[0] not in network.outputs
        return all(self._is_free(each, scaling) for each in moved_by(maker, network))


def _wanted_scalings(network: Network) -> dict[str, Scaling]:
    """For each tensor that is read only to be moved and quantised, and all in one way."""
    wanted: dict[str, Scaling] = {}

    def wish(reader: Node) -> Scaling | None:
        if moved_by(reader, network):
            return scaling if (scaling := wanted.get(reader.outputs[0])) and scaling.is_uniform else None
        scaling = scaling_of(reader, network)
        return scaling if reader.op == TO_BYTES else scaling and BYTES[network.types[reader.inputs[0]].dtype]

    for name in (*(node.outputs[0] for node in reversed(network.nodes)), *network.inputs):
        wishes = {wish(network.nodes[index]) for index in network.consumers[name]}
        if len(wishes) == 1 and name not in network.outputs and (only := wishes.pop()):
            wanted[name] = only
    return wanted


def _gates_itself(name: str, network: Network) -> bool:
    """Whether it has two readers, and steps lead from the one to the other, as in a SiLU. They share a kernel."""
    if len(network.consumers[name]) != 2:
        return False
    at: int | None
    at, last = network.consumers[name]
    while at is not None and at < last and network.nodes[at].op in ELEMENTWISE | {TO_BYTES, FROM_BYTES}:
        at = network.only_consumer(at)
    return at == last and network.nodes[last].op in ELEMENTWISE
