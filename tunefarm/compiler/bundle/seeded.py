"""A model with the same layers and seeded weights, which a board may run without learning the user's."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import numpy_helper

from tunefarm.compiler.graph.check_inputs import model_inputs, seeded_values
from tunefarm.compiler.graph.definition import Node, definition_of
from tunefarm.compiler.graph.network import PRODUCTS, Network
from tunefarm.compiler.graph.plan import Plan
from tunefarm.compiler.rounding.emulation import Emulation
from tunefarm.core.arrays import Array, make
from tunefarm.core.model import Model
from tunefarm.core.tuning import Task

_SPANS = ((-1.0, 1.0), (0.5, 1.0))
"""The second is for a model that needs positive values, as under a root."""
_BIAS_SHARE = 0.1
"""Larger biases would drown the first layers' results, and a check would miss a fault there."""


def seeded_model(model: Model, network: Network, plan: Plan, tasks: Iterable[Task]) -> tuple[Model, Network]:
    """The same whichever merges the plan has taken. It says nothing of pictures, heads or the files it came from."""
    if not model.has_weights:
        return model, network
    proto = onnx.load_from_string(model.onnx)
    names = _weight_names(proto, network, plan, tasks)
    for span in _SPANS:
        weights = {name: make(operand) for name, operand in seeded_values(network, names, span).items()}
        seeded = Network(_with_weights(proto, weights), network.widened)
        is_finite = _level(seeded, weights)
        if is_finite:
            break
    serialised = _with_weights(proto, weights)
    return Model(model.name, serialised, has_weights=False), Network(serialised, network.widened)


def _weight_names(proto: onnx.ModelProto, network: Network, plan: Plan, tasks: Iterable[Task]) -> list[str]:
    """Every initializer but those that are part of the kernels' code, and the shapes and zeros that no kernel reads."""
    compiled = {(each.shape, each.values) for task in tasks for each in definition_of(task).constants}
    shapes = {shape for shape, _ in compiled}
    arguments = {plan.tensor(name) for call in plan.calls for name in call.inputs}

    def is_weight(name: str) -> bool:
        value = network.constants[name]
        if value.shape in shapes and (value.shape, tuple(value.ravel().tolist())) in compiled:
            return False
        return name in arguments or name in network.outputs or (value.dtype.kind == "f" and bool(value.any()))

    return [tensor.name for tensor in proto.graph.initializer if is_weight(tensor.name)]


def _with_weights(proto: onnx.ModelProto, weights: dict[str, Array]) -> bytes:
    for tensor in proto.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(weights[tensor.name]), tensor.name))
    serialised: bytes = proto.SerializeToString()
    return serialised


def _level(network: Network, weights: dict[str, Array]) -> bool:
    """Scales `weights` so that each layer's result has a size of one, and so no depth overflows or fades.

    Returns whether the outputs are then finite.
    """
    biases = {name for node in network.nodes if node.op in PRODUCTS for name in node.inputs[2:] if name in weights}
    for name in biases:
        weights[name] = weights[name] * weights[name].dtype.type(_BIAS_SHARE)
    network.constants.update(weights)
    levelled: set[str] = set()

    def level(node: Node, result: Array) -> Array:
        own = {name for name in node.inputs if name in weights}
        if node.op not in PRODUCTS or own <= biases or result.dtype.kind != "f" or own & levelled:
            return result
        size = float(np.sqrt(np.square(result, dtype=np.float64).mean()))
        if not 0 < size < np.inf:
            return result
        for name in own:
            weights[name] = network.constants[name] = weights[name] / size
        levelled.update(own)
        return result / size

    inputs = {name: make(operand) for name, operand in model_inputs(network).items()}
    outputs = Emulation(network).run(inputs, disturb=level)
    return all(np.isfinite(values).all() for values in outputs.values())
