"""Rewrites quantised products so that ONNX Runtime computes them exactly on any CPU.

On x86 without VNNI, it multiplies signed by unsigned bytes with an instruction whose sums saturate at 16 bits. Factors
of one type take an exact path, and moving a factor and its zero point by 128 changes its type but not the product.
"""

from collections.abc import Iterator, Mapping

import onnx
from onnx import NodeProto, TensorProto, helper

_SECOND_FACTOR = {"ConvInteger": (1, 3), "MatMulInteger": (1, 3), "QLinearConv": (3, 5), "QLinearMatMul": (3, 5)}
"""Its place among the inputs, and its zero point's."""
_SHIFTS: Mapping[tuple[int, int], int] = {
    (TensorProto.UINT8, TensorProto.INT8): 128,
    (TensorProto.INT8, TensorProto.UINT8): -128,
}
"""By the types of the two factors, what takes the second to the type of the first."""


def with_factors_of_one_type(serialised: bytes) -> bytes:
    model = onnx.load_from_string(serialised)
    if not any(node.op_type in _SECOND_FACTOR for node in model.graph.node):
        return serialised
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    types |= {constant.name: constant.data_type for constant in graph.initializer}
    del model.graph.node[:]
    for node in graph.node:
        model.graph.node.extend([*_shift_second_factor(node, types), node])
    rewritten: bytes = model.SerializeToString()
    return rewritten


def _shift_second_factor(node: NodeProto, types: Mapping[str, int]) -> Iterator[NodeProto]:
    """Yields the nodes that do it, and makes `node` read their results."""
    if node.op_type not in _SECOND_FACTOR:
        return
    factor, zero = _SECOND_FACTOR[node.op_type]
    first, second = (types.get(node.input[place], TensorProto.UNDEFINED) for place in (0, factor))
    if (first, second) not in _SHIFTS:
        return
    shift = f"{node.output[0]}/shift"
    value = helper.make_tensor(shift, TensorProto.INT32, [], [_SHIFTS[first, second]])
    yield helper.make_node("Constant", [], [shift], value=value)
    node.input.extend([""] * (zero + 1 - len(node.input)))
    for place in (factor, zero):
        wide, moved, narrow = (f"{shift}/{place}/{step}" for step in ("wide", "moved", "narrow"))
        if node.input[place]:
            yield helper.make_node("Cast", [node.input[place]], [wide], to=TensorProto.INT32)
            yield helper.make_node("Add", [wide, shift], [moved])
        yield helper.make_node("Cast", [moved if node.input[place] else shift], [narrow], to=first)
        node.input[place] = narrow
