"""The tasks of a model."""

from tunefarm.compiler.graph.partition import partition
from tunefarm.core.model import Model
from tunefarm.core.tuning import Task


def find_tasks(model: Model) -> list[Task]:
    """Each distinct fused operator once, in the order in which the model first runs it. The same for every device."""
    return list(partition(model.onnx).tasks.values())
