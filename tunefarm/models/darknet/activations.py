"""Darknet's activation functions, as ONNX operators."""

from collections.abc import Callable

from tunefarm.models.darknet.network import Network, Tensor


def _gelu(net: Network, x: Tensor) -> Tensor:
    square = net.node("Mul", x, x.name)
    slope = net.node("Add", net.node("Mul", square, net.floats(0.035677)), net.floats(0.797885))
    gate = net.node("Add", net.node("Tanh", net.node("Mul", x, slope.name)), net.floats(1))
    return net.node("Mul", net.node("Mul", x, net.floats(0.5)), gate.name)


_ACTIVATIONS: dict[str, Callable[[Network, Tensor], Tensor]] = {
    "elu": lambda net, x: net.node("Elu", x, alpha=1.0),
    "gelu": _gelu,
    "hard_mish": lambda net, x: net.node("Mul", x, net.node("HardSigmoid", x, alpha=0.5, beta=1.0).name),
    "hardtan": lambda net, x: net.node("Clip", x, net.floats(-1), net.floats(1)),
    "leaky": lambda net, x: net.node("LeakyRelu", x, alpha=0.1),
    "linear": lambda net, x: x,
    "loggy": lambda net, x: net.node("Tanh", net.node("Mul", x, net.floats(0.5))),
    "logistic": lambda net, x: net.node("Sigmoid", x),
    "mish": lambda net, x: net.node("Mul", x, net.node("Tanh", net.node("Softplus", x)).name),
    "ramp": lambda net, x: net.node("Mul", net.node("LeakyRelu", x, alpha=1 / 11), net.floats(1.1)),
    "relie": lambda net, x: net.node("LeakyRelu", x, alpha=0.01),
    "relu": lambda net, x: net.node("Relu", x),
    "relu6": lambda net, x: net.node("Clip", x, net.floats(0), net.floats(6)),
    "selu": lambda net, x: net.node("Selu", x, alpha=1.6732, gamma=1.0507),
    "swish": lambda net, x: net.node("Mul", x, net.node("Sigmoid", x).name),
    "tanh": lambda net, x: net.node("Tanh", x),
}


def activate(net: Network, x: Tensor, default: str) -> Tensor:
    """Applies the activation of the section being read."""
    name = net.section.text("activation", default)
    if name not in _ACTIVATIONS:
        raise net.section.error(f"is not supported. The activations are {', '.join(_ACTIVATIONS)}.", "activation")
    return _ACTIVATIONS[name](net, x)
