"""The only way into ONNX Runtime, which by default makes a device id and reports to its makers."""

import os

import onnx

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
