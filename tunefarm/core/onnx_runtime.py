"""The only way into ONNX Runtime, which by default makes a device id and reports to its makers."""

import logging
import os
import tempfile
from collections.abc import Iterable, Mapping
from types import SimpleNamespace

import onnx

from tunefarm.core.arrays import Array
from tunefarm.core.byte_products import with_factors_of_one_type

# It reads this as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

_ONLY_FATAL = 4
# Some operators write warnings to this logger, whatever their session's level.
onnxruntime.set_default_logger_severity(_ONLY_FATAL)


def plain_session(serialised: bytes, keep_memory: bool = True) -> onnxruntime.InferenceSession:
    """Runs the nodes as they are written, on one thread: idle ones spin, which would disturb timings here."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = _ONLY_FATAL
    options.enable_cpu_mem_arena = keep_memory
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    exact = with_factors_of_one_type(serialised)
    return onnxruntime.InferenceSession(exact, options, providers=["CPUExecutionProvider"])


def in_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    """With inputs and outputs of their own types."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    converted: onnx.ModelProto = convert_float_to_float16(model, keep_io_types=True)
    return converted


def in_int8(model: onnx.ModelProto, samples: Iterable[Mapping[str, Array]], for_tensorrt: bool) -> onnx.ModelProto:
    """By its own quantiser, with a scale for each channel of a weight, calibrated on these samples."""
    from onnxruntime import quantization

    recipe: dict[str, object] = {"activation_type": quantization.QuantType.QUInt8}
    if for_tensorrt:
        # It takes no zero points and no quantised bias, and wants the scales before a layer only.
        products = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
        extra = {"ActivationSymmetric": True, "QuantizeBias": False, "AddQDQPairToWeight": True}
        recipe = {
            "activation_type": quantization.QuantType.QInt8,
            "op_types_to_quantize": products,
            "extra_options": {**extra, "OpTypesToExcludeOutputQuantization": products},
        }
    feeds = map(dict, samples)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    with tempfile.TemporaryDirectory(prefix="tunefarm-") as scratch:
        folded, quantised = f"{scratch}/folded.onnx", f"{scratch}/quantised.onnx"
        _save_folded(model, folded)
        # It gives its advice to the root logger.
        level = logging.root.manager.disable
        logging.disable(logging.WARNING)
        try:
            quantization.quantize_static(folded, quantised, reader, per_channel=True, **recipe)
        finally:
            logging.disable(level)
        result = onnx.load(quantised)
    # Folding states the latest version of every domain, which a board's older release would refuse.
    result.ClearField("opset_import")
    result.opset_import.extend(model.opset_import)
    return result


def _save_folded(model: onnx.ModelProto, path: str) -> None:
    """With constants and batch norms folded, as the quantiser asks."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = _ONLY_FATAL
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = path
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
