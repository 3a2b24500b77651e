"""The float model, run node by node, so that its tensors can be looked at or changed."""

from collections.abc import Iterator, Mapping

import numpy as np

from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.stepwise import NodeSessions
from tunefarm.core.arrays import Array

Tensors = Mapping[str, Array]


def feeds(network: Network, sample: Tensors) -> dict[str, Array]:
    return {name: np.asarray(sample[name], network.types[name].dtype) for name in network.inputs}


class FloatRun:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._sessions = NodeSessions(network)

    def step(self, index: int, values: dict[str, Array], instead: Tensors | None = None) -> list[str]:
        """Adds the node's results to `values`, and gives their names. It reads `instead` before anything else."""
        network = self._network
        node = network.nodes[index]
        tables = (instead or {}, values, network.constants)
        read = [next((table[name] for table in tables if name in table), None) for name in node.inputs]
        names = list(filter(None, node.outputs))
        values.update(zip(names, self._sessions.run(index, read), strict=True))
        return names

    def drop_unread(self, index: int, values: dict[str, Array]) -> None:
        """Frees what no node after this one needs."""
        network = self._network
        for name in network.nodes[index].inputs:
            if network.consumers[name][-1] == index and name not in network.outputs:
                values.pop(name, None)

    def tensors(self, sample: Tensors) -> Iterator[tuple[str, Array]]:
        """Each with its name, as it is computed."""
        values = feeds(self._network, sample)
        yield from list(values.items())
        for index in range(len(self._network.nodes)):
            for name in self.step(index, values):
                yield name, values[name]
            self.drop_unread(index, values)
