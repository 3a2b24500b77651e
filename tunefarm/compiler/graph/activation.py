"""The part of a task's elementwise steps that is a costly function of one value, such as SiLU, GELU or Mish."""

from itertools import combinations
from typing import NamedTuple

from tunefarm.compiler.graph.definition import Conv, Definition, Node
from tunefarm.compiler.graph.sizes import is_planar

EXPONENTIAL = frozenset({"Elu", "Erf", "Exp", "Gelu", "Mish", "Sigmoid", "Softplus", "Tanh", "TanhOfSoftplus"})


class Steps(NamedTuple):
    """Consecutive steps. Of all that earlier ones made, they read only `source`."""

    source: str
    nodes: tuple[Node, ...]


def around_activation(definition: Definition) -> tuple[Steps, Steps, Steps] | None:
    """The steps before it, the activation, which reads nothing else but constants, and the steps after it.

    None also for a task that is no convolution whose results lie as its tiles hold them.
    """
    steps, conv = definition.steps, definition.operator
    if not isinstance(conv, Conv) or conv.pooled or is_planar(definition, definition.outputs[0].name):
        return None
    names = [definition.result, *(step.outputs[0] for step in steps)]
    cuts = [
        at for at in range(len(names)) if set(names[:at]).isdisjoint(name for one in steps[at:] for name in one.inputs)
    ]
    arguments = {argument.name for argument in definition.inputs} - {definition.result}
    for first, end in sorted(combinations(cuts, 2), key=lambda pair: pair[1] - pair[0]):
        own = steps[first:end]
        if any(step.op in EXPONENTIAL for step in own) and all(arguments.isdisjoint(step.inputs) for step in own):
            return Steps(names[0], steps[:first]), Steps(names[first], own), Steps(names[end], steps[end:])
    return None
