"""Small quantised files in the spellings of their makers, and a comparison with ONNX Runtime on the file itself."""

import numpy as np
import onnx
from onnx.numpy_helper import to_array

from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.integers import QUANTISE
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.onnx_form import value_info
from tunefarm.core.arrays import relative_error
from tunefarm.core.model import ModelSpec
from tunefarm.core.onnx_runtime import plain_session
from tunefarm.models import load_model


class QdqGraph(Graph):
    def pair(self, x, scale=0.031, zero=0, dtype="int8", **attributes):
        settings = np.float32(scale), np.full(np.shape(scale), zero, dtype)
        stored = self.op("QuantizeLinear", x, *settings, **attributes)
        return self.op("DequantizeLinear", stored, *settings, **attributes)

    def faked(self, *shape, axis=0):
        """Float weights behind a pair, whose scales let them reach -128, as PyTorch's do."""
        weights = self.random.normal(size=shape) / np.sqrt(np.prod(shape) / shape[axis])
        others = tuple(each for each in range(len(shape)) if each != axis)
        return self.pair(self.constant(weights), np.abs(weights).max(axis=others) / 127.7, axis=axis)

    def layer(self, x, channels, filters, kernel=3, group=1, **attributes):
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [kernel // 2] * 4)
        weights = self.faked(filters, channels // group, kernel, kernel)
        return self.op("Conv", x, weights, self.weight(filters), group=group, **attributes)

    def save(self, folder, *outputs):
        path = folder / "quantised.onnx"
        proto = onnx.load_from_string(self.model(*outputs).onnx)
        proto.ir_version = 10
        onnx.save(proto, path)
        return path


def quantised_by_onnx_runtime(model, folder, **recipe):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([inputs_of(model, seed) for seed in (1, 2, 3)])

        def get_next(self):
            return next(self.feeds, None)

    path = folder / "quantised.onnx"
    names = {"activation_type": quantization.QuantType, "weight_type": quantization.QuantType}
    names["quant_format"] = quantization.QuantFormat
    recipe = {key: names[key][value] if key in names else value for key, value in recipe.items()}
    quantization.quantize_static(onnx.load_from_string(model.onnx), path, Samples(), **recipe)
    return path


def loaded(path):
    return load_model(ModelSpec(str(path)))


def inputs_of(model, seed=0):
    network, random = Network(model.onnx, widen=False), np.random.default_rng(seed)
    return {
        name: random.uniform(*(0, 256) if kind.dtype == "uint8" else (-1, 2), kind.shape).astype(kind.dtype)
        for name, kind in ((name, network.types[name]) for name in network.inputs)
    }


def _run(proto, names, feeds):
    known = {value.name for value in proto.graph.output}
    proto.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in names if name not in known)
    session = plain_session(proto.SerializeToString())
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feeds), strict=True))


def assert_agrees_by_layer(original, lowered, feeds):
    """Each rounding of the lowered model is compared with the file's, and its readers then get the file's codes."""
    network, proto = Network(lowered.onnx, widen=False), onnx.load_from_string(lowered.onnx)
    graph = original.graph
    known = {name for node in graph.node for name in node.output} | set(feeds)
    rounded = {
        node.output[0]: (name, node)
        for node in proto.graph.node
        if node.op_type == QUANTISE and (name := node.output[0].rpartition(".codes")[0]) in known
    }
    assert rounded
    outputs = [value.name for value in graph.output]
    right = feeds | _run(original, {name for name, _ in rounded.values()} - set(feeds), feeds)
    stated = {node.input[1] for node in graph.node if node.op_type == "QuantizeLinear"}
    scales = np.hstack([1, *(to_array(each) for each in graph.initializer if each.name in stated)], dtype="float32")
    forced = {}
    for codes, (name, node) in rounded.items():
        factor, zero = (network.constants[each] for each in node.input[1:])
        scale = scales[np.abs(scales * factor[..., None] - 1).argmin(axis=-1)]
        forced[codes] = np.clip(np.rint(right[name] / scale) + zero, -128, 127).astype("float32")
        proto.graph.input.append(value_info(codes, "float32", network.shape(codes)))
        node.output[0] = f"{codes}.ours"
    ours = _run(proto, [f"{codes}.ours" for codes in forced], feeds | forced)
    for codes, expected in forced.items():
        differences = np.abs(ours[f"{codes}.ours"] - expected)
        assert differences.max() <= 1, codes
        assert differences.sum() <= 1 + 0.02 * differences.size, codes
    for name in outputs:
        assert ours[name].dtype == right[name].dtype
        assert relative_error(ours[name], right[name]) < 1e-4, name
