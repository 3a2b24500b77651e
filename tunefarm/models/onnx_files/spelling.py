"""Writing one node as several simpler ones."""

from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import NodeProto, helper

from tunefarm.core.arrays import Array

if TYPE_CHECKING:
    from tunefarm.models.onnx_files.folding import Folding


class Spelling:
    """Adds the nodes that stand for `node`. Each has its shape at once, and is computed if its inputs are constant."""

    def __init__(self, graph: "Folding", node: NodeProto) -> None:
        self.node = node
        self._graph = graph
        self._count = 0

    def input(self, position: int) -> str:
        """The node's own, or an empty name for one that it leaves out."""
        return self.node.input[position] if position < len(self.node.input) else ""

    def shape(self, name: str) -> tuple[int, ...]:
        return self._graph.tensors[name][1]

    def dtype(self, name: str) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self._graph.tensors[name][0])

    def value(self, name: str) -> Array | None:
        return self._graph.constants.get(name)

    def floats(self, values: Any) -> Array:
        """In the type of the node's first input."""
        return np.array(values, self.dtype(self.input(0)))

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is not a name becomes a constant. Gives the result's name."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        result = self._fresh_name()
        label = f"{self.node.name or self.node.output[0]}/{op_type}_{self._count}"
        self._graph.add_node(helper.make_node(op_type, names, [result], label, **attributes))
        return self._graph.resolved(result)

    def give(self, position: int, result: str) -> None:
        """Makes `result` that output of the node, if it has one."""
        if position < len(self.node.output) and self.node.output[position]:
            self._graph.add_node(helper.make_node("Identity", [result], [self.node.output[position]]))

    def _constant(self, value: Any) -> str:
        return self._graph.add_constant(self._fresh_name(), np.asarray(value))

    def _fresh_name(self) -> str:
        self._count += 1
        return self._graph.fresh_name(f"{self.node.output[0]}_{self.node.op_type.lower()}{self._count}")
