"""A whole model as kernel calls, with its weights laid out for the chosen schedules."""

from collections.abc import Mapping

import numpy as np

from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.onnx_form import kernel_shape
from tunefarm.compiler.graph.partition import Plan, partition
from tunefarm.compiler.kernels.variants import kernel_for
from tunefarm.core.arrays import Array, pack
from tunefarm.core.device import Device
from tunefarm.core.model import Model
from tunefarm.core.operands import Packing
from tunefarm.core.program import Call, Program, View
from tunefarm.core.tuning import Schedule


class _Parameters:
    """Each weight once for each layout in which a kernel wants it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._names: dict[tuple[str, Packing | None], str] = {}
        self.arrays: dict[str, Array] = {}

    def view(self, name: str, shape: tuple[int, ...], packing: Packing | None = None) -> View:
        network, tensor = self._plan.network, self._plan.tensor(name)
        dtype = network.types[name].dtype
        if tensor not in network.constants:
            return View(tensor, shape, dtype)
        if (tensor, packing) not in self._names:
            label = tensor
            while label in self.arrays or (label != tensor and label in network.types):
                label += "'"
            weight = network.constants[tensor]
            self.arrays[label] = pack(weight, packing) if packing else np.array(weight, order="C")
            self._names[tensor, packing] = label
        label = self._names[tensor, packing]
        return View(label, (self.arrays[label].size,) if packing else shape, dtype)


def assemble(model: Model, device: Device, schedules: Mapping[str, Schedule]) -> Program:
    """`schedules` has one for each task, by its workload."""
    plan = partition(model.onnx)
    network, parameters, calls = plan.network, _Parameters(plan), []
    packings = {
        workload: kernel_for(task, schedules[workload], device).packings if definition_of(task).operator else {}
        for workload, task in plan.tasks.items()
    }
    for step in plan.steps:
        task = plan.tasks[step.workload]
        definition = definition_of(task)
        views = [
            parameters.view(name, kernel_shape(definition, argument), packings[step.workload].get(argument.name))
            for name, argument in zip(step.inputs + step.outputs, definition.inputs + definition.outputs, strict=True)
        ]
        calls.append(Call(task.kernel, tuple(views[: len(step.inputs)]), tuple(views[len(step.inputs) :])))
    inputs, outputs = (
        {name: parameters.view(name, network.shape(name)) for name in side}
        for side in (network.inputs, network.outputs)
    )
    return Program(model.name, inputs, outputs, parameters.arrays, tuple(calls), model.heads, model.letterbox)
