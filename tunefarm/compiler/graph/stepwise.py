"""A network's nodes, each of which runs by itself in ONNX Runtime."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from tunefarm.compiler.graph.definition import Node
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.onnx_form import model_proto, node_proto, value_info
from tunefarm.core.arrays import Array
from tunefarm.core.onnx_runtime import plain_session


class NodeSessions:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._shared: dict[bytes, Any] = {}
        self._sessions = [self._session(node) for node in network.nodes]

    def run(self, index: int, read: Sequence[Array | None]) -> list[Array]:
        """The results of that node. `read` has its inputs, with None for those that it leaves out."""
        feeds = {f"x{at}": np.asarray(value) for at, value in enumerate(read) if value is not None}
        return list(self._sessions[index].run(None, feeds))

    def _session(self, node: Node) -> Any:
        """With no shapes and no weights in it, so that most nodes share one."""
        inputs = tuple(name and f"x{at}" for at, name in enumerate(node.inputs))
        outputs = tuple(name and f"y{at}" for at, name in enumerate(node.outputs))
        types = self._network.types
        typed = [value_info(own, types[name].dtype) for own, name in zip(inputs, node.inputs, strict=True) if own]
        untyped = [helper.make_empty_tensor_value_info(name) for name in outputs if name]
        graph = helper.make_graph([node_proto(Node(node.op, inputs, outputs, node.attributes))], "node", typed, untyped)
        model = model_proto(graph, self._network.opset)
        if (serialised := model.SerializeToString()) not in self._shared:
            self._shared[serialised] = plain_session(serialised, keep_memory=False)
        return self._shared[serialised]
