"""The known-answer task: one that always works, so that a failure on it is the board's or the builder's."""

from functools import cache

import numpy as np
from onnx import TensorProto, helper, numpy_helper, shape_inference

from tunefarm.compiler.graph.partition import find_tasks
from tunefarm.core.model import Model
from tunefarm.core.tuning import Task


@cache
def known_answer_task() -> Task:
    """A convolution that is large enough to feel the clock, and small enough to time in a few milliseconds."""
    shape = [1, 64, 32, 32]
    weight = numpy_helper.from_array(np.ones((64, 64, 3, 3), np.float32), "weight")
    node = helper.make_node("Conv", ["input", "weight"], ["output"], kernel_shape=[3, 3], pads=[1, 1, 1, 1])
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in ("input", "output")]
    graph = helper.make_graph([node], "reference", ports[0], ports[1], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (task,) = find_tasks(Model("reference", shape_inference.infer_shapes(model).SerializeToString(), False))
    return task
