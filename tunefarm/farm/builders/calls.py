"""What builders are asked to do. The imports are inside, so that the process that asks never loads TVM."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tunefarm.core.device import Device
from tunefarm.core.errors import InputError
from tunefarm.core.model import Model, ModelSpec
from tunefarm.core.operands import Operand
from tunefarm.core.program import ChosenKernel, Program
from tunefarm.core.runner import Expected
from tunefarm.core.tuning import Build, Schedule, Task

if TYPE_CHECKING:
    from tunefarm.core.arrays import Array


def load_compiler() -> None:
    import tunefarm.compiler.build  # noqa: F401


def check_tasks(tasks: Sequence[Task]) -> None:
    from tunefarm.compiler import build

    build.check_tasks(tasks)


def build_candidate(task: Task, schedule: Schedule, device: Device) -> Build:
    from tunefarm.compiler import build

    started = time.monotonic()
    built = build.build_candidate(task, schedule, device)
    phases_s = {f"build.{name}": seconds for name, seconds in built.phases_s.items()}
    return replace(built, phases_s={"build": time.monotonic() - started, **phases_s})


def expected_outputs(task: Task) -> tuple[Expected, ...]:
    from tunefarm.compiler import reference

    return tuple(Expected(output.tobytes()) for output in reference.expected_outputs(task))


def still_applies(task: Task, schedule: Schedule, device: Device, variant_hash: str | None) -> bool:
    """Whether today's compiler would lay out this schedule's arguments as it did when the trial was stored."""
    from tunefarm.compiler import build, spaces

    known = spaces.space_for(task, device).adapt(schedule) == schedule
    return known and build.variant_hash(task, schedule, device) == variant_hash


@dataclass(frozen=True)
class BundleOrder:
    job: str
    spec: ModelSpec
    base: Path
    device: Device
    schedules: Mapping[str, Schedule]
    kernels: Mapping[str, ChosenKernel]


@dataclass(frozen=True)
class SelfTest:
    inputs: Mapping[str, Operand]
    outputs: Mapping[str, "Array"]


def _assembled(order: BundleOrder) -> tuple[Model, Program]:
    from tunefarm import models
    from tunefarm.compiler import tasks
    from tunefarm.compiler.bundle import assemble

    model = models.load_model(order.spec, base=order.base)
    if untuned := [task.name for task in tasks.find_tasks(model) if task.workload not in order.schedules]:
        raise InputError(f"Job {order.job} has no task for {', '.join(untuned)}. Submit this model as a new job.")
    return model, assemble.assemble(model, order.device, order.schedules)


def write_history(order: BundleOrder, records: Sequence[tuple[Task, Schedule, float]], folder: Path) -> None:
    from tunefarm.compiler import interchange

    model, program = _assembled(order)
    interchange.write_database(folder, records, order.device)
    chosen = {task: schedule for task, schedule, _ in records if schedule == order.schedules[task.workload]}
    interchange.write_module(folder, program, chosen, order.device, model.has_weights)


def read_history(folder: Path) -> tuple[list[tuple[str, Schedule, float]], int]:
    from tunefarm.compiler import interchange

    return interchange.read_database(folder)


def write_bundle(order: BundleOrder, folder: Path) -> SelfTest:
    from tunefarm.compiler import bundle, reference
    from tunefarm.core.arrays import make

    model, program = _assembled(order)
    inputs = {
        name: Operand(view.shape, seed, offset=0.0, scale=1.0, dtype=view.dtype)
        for seed, (name, view) in enumerate(program.inputs.items(), start=1)
    }
    outputs = reference.model_outputs(model, {name: make(operand) for name, operand in inputs.items()})
    bundle.write_bundle(
        folder,
        program,
        order.kernels,
        order.device,
        job=order.job,
        random_weights=not model.has_weights,
        selftest_inputs=inputs,
        selftest_outputs=outputs,
    )
    return SelfTest(inputs, outputs)
