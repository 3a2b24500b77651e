"""Right answers from ONNX Runtime, which shares no code with our kernels."""

from collections.abc import Mapping

import numpy as np
import onnxruntime

from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.onnx_form import kernel_shape, plain_operands, to_onnx
from tunefarm.core.arrays import Array, make
from tunefarm.core.model import Model
from tunefarm.core.tuning import Task


def _run(serialised: bytes, inputs: Mapping[str, Array]) -> dict[str, Array]:
    options = onnxruntime.SessionOptions()
    # Idle threads of a larger pool spin, which would disturb a board that is this machine.
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(serialised, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(inputs)), strict=True))


def expected_outputs(task: Task) -> tuple[Array, ...]:
    """What every candidate of the task must write, given its `Build.inputs`."""
    definition = definition_of(task)
    inputs = {}
    for argument, operand in zip(definition.inputs, plain_operands(definition), strict=True):
        values, shape = make(operand), argument.shape
        if argument.channels_last:
            values = values.reshape(shape[0], *shape[2:], shape[1]).transpose(0, 3, 1, 2)
        inputs[argument.name] = np.array(values.reshape(shape), order="C")
    results = _run(to_onnx(definition).SerializeToString(), inputs)
    outputs = []
    for argument in definition.outputs:
        values = results[argument.name].transpose(0, 2, 3, 1) if argument.channels_last else results[argument.name]
        outputs.append(np.array(values, order="C").reshape(kernel_shape(definition, argument)))
    return tuple(outputs)


def model_outputs(model: Model, inputs: Mapping[str, Array]) -> dict[str, Array]:
    return _run(model.onnx, inputs)
