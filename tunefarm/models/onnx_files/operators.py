"""The operators that no kernel with fixed shapes can compute, and how one is reported."""

from collections.abc import Iterable

from onnx import GraphProto, NodeProto, defs

from tunefarm.core.errors import InputError
from tunefarm.models.graph import reads

_REASONS = {
    "it is control flow, and a bundle is a fixed list of kernels": "If Loop Scan SequenceMap",
    "the size of its result depends on the data": "Compress NonMaxSuppression NonZero Unique",
    "its result is random": "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
}
NOT_STANDARD = "it is not a standard ONNX operator"
UNCOMPILABLE = {op: reason for reason, ops in _REASONS.items() for op in ops.split()}


def node_text(node: NodeProto) -> str:
    return f"the node {node.name or next(iter(node.output), '')!r} ({node.op_type})"


def refusal(origin: str, node: NodeProto, reason: str, cut_at: Iterable[str]) -> InputError:
    names = ",".join(dict.fromkeys(cut_at))
    remedy = (
        f"Cut the graph before it with --output-names {names}, and do the rest in your own code."
        if names
        else "Export the model without it; nothing is computed before it for --output-names to keep."
    )
    return InputError(f"{origin}: {node_text(node)} cannot be compiled: {reason}. {remedy}")


def check_standard(graph: GraphProto, origin: str) -> None:
    varying = {value.name for value in graph.input}
    computed: set[str] = set()
    for node in graph.node:
        foreign = node.domain not in ("", "ai.onnx")
        if foreign or not defs.has(node.op_type):
            reason = f"it belongs to {node.domain}, not to standard ONNX" if foreign else NOT_STANDARD
            raise refusal(origin, node, reason, (name for name in reads(node) if name in computed))
        node.domain = ""
        if node.op_type != "Shape" and any(name in varying or name in computed for name in reads(node)):
            computed.update(node.output)
