"""The few weights and tensors whose rounding does most of the harm to a model's results on real pictures."""

import heapq
from collections.abc import Mapping, Sequence

from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.storage import Formats
from tunefarm.compiler.rounding.emulation import Emulation
from tunefarm.compiler.rounding.ranges import Finding
from tunefarm.core.arrays import Array, mean_error, typical_magnitude

MOST_LOSS = 0.02
"""In `mean_error`'s terms. Rounding moves the results of most trained models by a tenth of it."""
_MOST_RUNS = 64
_CHOICES = frozenset({"ArgMax", "ArgMin", "Hardmax", "TopK"})


def _judged(network: Network) -> list[str]:
    """The outputs; but what a choice is made from in place of what is chosen, which the least change can reorder."""
    chosen = network.downstream(lambda node: node.op in _CHOICES)
    judged = [node.inputs[0] for node in network.nodes if node.op in _CHOICES and chosen.isdisjoint(node.inputs)]
    return [name for name in (*judged, *network.outputs) if name not in chosen and name in network.producer]


class Loss:
    """How far rounding moves a model's results on one input."""

    def __init__(self, emulation: Emulation, inputs: Mapping[str, Array]) -> None:
        self._emulation, self._inputs, self._judged = emulation, inputs, _judged(emulation.network)
        self._exact = emulation.run(inputs, wanted=self._judged)
        self._typical = {name: typical_magnitude(values) for name, values in self._exact.items()}

    def of(self, formats: Formats) -> float:
        results = self._emulation.run(self._inputs, formats, wanted=self._judged)
        return max(mean_error(results[name], exact, self._typical[name]) for name, exact in self._exact.items())

    def culprits(self, formats: Formats) -> list[Finding]:
        """Those that each lose too much alone, found by halving the worst run of layers."""
        network = self._emulation.network
        layers = {
            name: network.labels[node.outputs[0]]
            for node in network.nodes
            for name in (*node.inputs, *node.outputs)
            if name in formats and (name in network.constants or name in node.outputs)
        }

        def loss_of(names: Sequence[str]) -> float:
            return self.of({name: formats[name] for name in names})

        suspects = [(-loss_of(list(layers)), list(layers))]
        found, runs = [], 0
        while suspects:
            loss, names = heapq.heappop(suspects)
            if len(names) == 1:
                what = "weights" if names[0] in network.constants else "results"
                reason = f"rounding its {what} moves the outputs by {-loss:.0%}"
                found.append(Finding(names[0], layers[names[0]], reason))
            elif runs < _MOST_RUNS:
                runs += 2
                for part in (names[: len(names) // 2], names[len(names) // 2 :]):
                    if (moved := loss_of(part)) > MOST_LOSS:
                        heapq.heappush(suspects, (-moved, part))
        return found
