"""What to run: schedules of every CUDA variant in the registry, on the example layers that it takes."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from tests.ptx.gpu import NANO, NEW_NVRTC, OLD_NVRTC, ORIN, PLAIN_XAVIER, XAVIER
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.examples import LAYERS, layer_task
from tunefarm.compiler.graph.int8_examples import INT8_LAYERS, int8_layer_task
from tunefarm.compiler.variants.members import members_of
from tunefarm.compiler.variants.registry import VARIANTS, variants_for
from tunefarm.core.device import Device
from tunefarm.core.tuning import Schedule, Task

CUDA_VARIANTS = [name for name, variant in VARIANTS.items() if variant.loops.startswith("cuda.")]
PRECISIONS = ("float32", "float16", "int8")
TARGETS = [(NANO, OLD_NVRTC), (ORIN, NEW_NVRTC), (XAVIER, OLD_NVRTC), (XAVIER, NEW_NVRTC), (NANO, NEW_NVRTC)]
TARGETS += [(PLAIN_XAVIER, OLD_NVRTC)]


@cache
def examples(precision):
    if precision == "int8":
        return list(map(int8_layer_task, INT8_LAYERS))
    return [layer_task(layer, precision) for layer in LAYERS]


class Case(NamedTuple):
    task: Task
    schedule: Schedule
    device: Device
    nvrtc: Path

    def __str__(self):
        where = f"{definition_of(self.task).precision}, {self.device.gpu.arch}, {self.nvrtc.name}"
        return f"{self.task.name} ({where}) by {self.schedule.variant} {dict(self.schedule.knobs)}"


def offers(name, task, device):
    return VARIANTS[name] in variants_for(definition_of(task), device)


def examples_for(name, precision, device):
    return [task for task in examples(precision) if offers(name, task, device)]


def draw(name, tasks, device, rng):
    """One of the tasks and a schedule of that variant for it, or None if it has none for any."""
    variant = VARIANTS[name]
    for task in rng.sample(tasks, len(tasks)):
        definition = definition_of(task)
        members = members_of(variant, variant.choices(definition, definition.operator, device))
        if members.schedules:
            return task, members.sample(rng)
    return None
