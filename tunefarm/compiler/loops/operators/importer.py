"""TVM's ONNX importer, with our definitions in place of some of its own."""

import io
import operator
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any

import onnx
import tvm
from tvm import relax, te, topi
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, _get_convert_map

from tunefarm.compiler.graph.definition import Definition, Node
from tunefarm.compiler.graph.integers import DEQUANTISE, QUANTISE
from tunefarm.compiler.graph.network import static_type
from tunefarm.compiler.graph.onnx_form import node_for_node
from tunefarm.compiler.graph.sizes import LONGEST_SUM
from tunefarm.compiler.loops.operators import arithmetic, movement, quantised, reductions, windows
from tunefarm.compiler.loops.operators.call import Call, Unsupported, shape_of
from tunefarm.compiler.loops.operators.regions import largest_in_regions
from tunefarm.compiler.loops.operators.resize import resize
from tunefarm.compiler.loops.operators.top_k import top_k

_Define = Callable[[Call], te.Tensor | Sequence[te.Tensor]]

_OWN: dict[str, _Define] = {
    "BitCast": arithmetic.bit_cast,
    "BitShift": arithmetic.bit_shift,
    "CastLike": arithmetic.cast_like,
    "Celu": arithmetic.celu,
    "CenterCropPad": movement.center_crop_pad,
    "Col2Im": windows.col2im,
    "ConvInteger": quantised.conv_integer,
    "CumProd": partial(reductions.running_total, combine=operator.mul, neutral=1),
    "CumSum": partial(reductions.running_total, combine=operator.add, neutral=0),
    "DeformConv": windows.deform_conv,
    "DequantizeLinear": quantised.dequantize_linear,
    "Det": arithmetic.determinant,
    "Dropout": movement.dropout,
    "DynamicQuantizeLinear": quantised.dynamic_quantize_linear,
    "EyeLike": movement.eye_like,
    "Gather": movement.gather,
    "IsInf": arithmetic.is_inf,
    "LayerNormalization": reductions.layer_normalization,
    "LpNormalization": reductions.lp_normalization,
    "LpPool": windows.lp_pool,
    "MaxUnpool": movement.max_unpool,
    "MeanVarianceNormalization": reductions.mean_variance_normalization,
    "Mish": arithmetic.mish,
    "Mod": arithmetic.mod,
    "OneHot": movement.one_hot,
    "Pad": movement.pad,
    "Pow": arithmetic.power,
    "QLinearConv": quantised.qlinear_conv,
    "QLinearMatMul": quantised.qlinear_matmul,
    "QuantizeLinear": quantised.quantize_linear,
    "RMSNormalization": reductions.rms_normalization,
    "Resize": resize,
    "ReverseSequence": movement.reverse_sequence,
    "ScatterElements": movement.scatter_elements,
    "SpaceToDepth": movement.space_to_depth,
    "TopK": top_k,
    DEQUANTISE: quantised.dequantise,
    QUANTISE: quantised.quantise,
}


def _own(node: Node, call: Call) -> _Define | None:
    if node.op == "MaxPool" and len(node.outputs) > 1:
        return windows.max_pool_with_indices
    if node.op == "RoiAlign" and node.attributes.get("mode") == "max":
        return largest_in_regions
    if node.op in ("ReduceMax", "ReduceMin") and call.results[0].dtype == "bool":
        return partial(reductions.any_or_all, reduction=topi.max if node.op == "ReduceMax" else topi.min)
    if node.op == "Softmax" and call.results[0].shape[node.attributes.get("axis", -1)] > LONGEST_SUM:
        return reductions.softmax
    return _OWN.get(node.op)


def import_task(definition: Definition) -> tvm.IRModule:
    model = onnx.shape_inference.infer_shapes(node_for_node(definition))
    importer = _Importer(definition, model.graph)
    try:
        # It prints what it fails on.
        with redirect_stdout(io.StringIO()):
            return importer.from_onnx(model.graph, definition.opset)
    except Exception:
        # Or the builder writes a warning as it is freed.
        importer.bb._end_block()
        raise


class _Importer(ONNXGraphImporter):  # type: ignore[misc]
    def __init__(self, definition: Definition, graph: onnx.GraphProto) -> None:
        super().__init__({}, "float32")
        self._waiting = iter(definition.nodes)
        self._types = {value.name: static_type(value) for value in (*graph.value_info, *graph.output)}

    def _check_for_unsupported_ops(self, graph: onnx.GraphProto) -> None:
        """It does not know ours, and an operator that nobody defines fails when its turn comes."""

    def _convert_operator(self, op: str, inputs: list[Any], attributes: dict[str, Any], opset: int) -> relax.Expr:
        node = next(self._waiting)
        call = Call((), node.attributes, [kind for name in node.outputs if (kind := self._types.get(name))])
        if define := _own(node, call):
            return self._emit(op, define, call, list(inputs))
        if op not in _get_convert_map():
            raise Unsupported("tunefarm has no kernel for this operator")
        if op == "ConvTranspose" and ("output_shape" in attributes or b"SAME" in attributes.get("auto_pad", b"")):
            image, kernel = (shape_of(each.ty)[2:] for each in list(inputs)[:2])
            attributes = {name: value for name, value in attributes.items() if name not in ("auto_pad", "output_shape")}
            attributes |= windows.transposed_padding(call, image, kernel)
        result = super()._convert_operator(op, inputs, attributes, opset)
        given = [each for each in inputs if each is not None]
        # A node that does nothing, such as a Clip with no bounds, must still write its result.
        return self.bb.emit_te(topi.identity, result) if any(map(result.same_as, given)) else result

    def _emit(self, op: str, define: _Define, call: Call, inputs: list[Any]) -> relax.Expr:
        varying = [each for each in inputs if each is not None and not isinstance(each, tvm.ir.GenericConst)]

        def on_tensors(*tensors: te.Tensor) -> Any:
            rest = iter(tensors)
            operands = [
                None if each is None else each.value.numpy() if isinstance(each, tvm.ir.GenericConst) else next(rest)
                for each in inputs
            ]
            return define(replace(call, inputs=operands))

        return self.bb.emit_te(on_tensors, *varying, primfunc_name_hint=op.lower())
