"""What builders are asked to do. The imports are inside, so that the process that asks never loads TVM."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tunefarm.core.device import Device
from tunefarm.core.errors import CompileError, HostFault, InputError, Rejected
from tunefarm.core.model import ModelSpec
from tunefarm.core.model_timing import ModelTiming
from tunefarm.core.program import ChosenKernel, SelfTest
from tunefarm.core.runner import Checks
from tunefarm.core.tuning import Build, KernelCode, Schedule, Task


def load_compiler() -> None:
    import tunefarm.compiler.build  # noqa: F401


def check_generic(task: Task) -> None:
    from tunefarm.compiler import build

    build.check_generic(task)


def checks_of(task: Task) -> Checks:
    from tunefarm.compiler import reference

    return reference.checks_of(task)


def build_candidate(task: Task, schedule: Schedule, device: Device) -> Build:
    """A CompileError stands only if this builder can compile the known-answer kernel, and then fails again."""
    from tunefarm.compiler import build
    from tunefarm.compiler.variants.known_answers import known_answer_task, plain_schedule

    started = time.monotonic()
    try:
        built = build.build_candidate(task, schedule, device)
    except CompileError:
        try:
            build.build_candidate(known_answer_task(), plain_schedule(device), device)
        except (CompileError, Rejected) as error:
            raise HostFault(f"A builder cannot compile even the known-answer kernel: {error}") from error
        built = build.build_candidate(task, schedule, device)
    phases_s = {f"build.{name}": seconds for name, seconds in built.phases_s.items()}
    return replace(built, phases_s={"build": time.monotonic() - started, **phases_s})


def link_kept(code: KernelCode, device: Device) -> Build:
    from tunefarm.compiler.binary.link import link_library

    return Build(code, link_library([code], device.cpu))


@dataclass(frozen=True)
class Recalibration:
    """Of an int8 job's model, for other weights or another preprocessing."""

    calibration: bytes
    kept: frozenset[str]
    notes: Sequence[str]


@dataclass(frozen=True)
class JobModel:
    """A job's model, as a builder on the same disk finds it."""

    job: str
    spec: ModelSpec
    folder: Path
    plan: str
    device: Device
    weights: str | None = None
    """In place of the job's own."""
    seeded: bool = False
    """With seeded weights in place of the user's, for a board that is not trusted."""
    recalibration: Recalibration | None = None


@dataclass(frozen=True)
class Replanned:
    """A job's model, cut again for an export. The job may lack some of the tasks."""

    tasks: Sequence[Task]
    plan: str
    notes: Sequence[str]
    counterparts: Mapping[str, str] = field(default_factory=dict)
    """For each workload that the job lacks, the job's own for the same layer."""


def replan(source: JobModel, tasks: Sequence[Task]) -> Replanned | None:
    """None if the job's own plan serves the model as `source` describes it."""
    from tunefarm.farm.builders.planning import PlannedModel

    return PlannedModel(source, tasks).replanned()


@dataclass(frozen=True)
class FloatGroup:
    """Neighbouring int8 layers that are tried in float32 as one, with the conversions that come or go."""

    layers: Mapping[str, str]
    """Each with the name that the user knows it by."""
    old_places: Sequence[int]
    """Among the calls of the job's plan."""
    new_places: Sequence[int]
    """Among those of the offer's."""


@dataclass(frozen=True)
class FloatOffer:
    """An int8 job's model, with the layers in float32 that may be faster so."""

    tasks: Sequence[Task]
    plan: str
    groups: Sequence[FloatGroup]


def float_offer(source: JobModel, tasks: Sequence[Task]) -> FloatOffer | None:
    from tunefarm.farm.builders import float_layers

    return float_layers.float_offer(source, tasks)


def keep_in_float(source: JobModel, tasks: Sequence[Task], kept: Sequence[str]) -> tuple[list[Task], str]:
    from tunefarm.farm.builders import float_layers

    return float_layers.keep_in_float(source, tasks, kept)


def write_bundle(
    source: JobModel, kernels: Mapping[Task, ChosenKernel], timing: ModelTiming | None, folder: Path
) -> SelfTest:
    """If `source` has other weights than the job's, it must have the plan that `replan` gives for them."""
    from tunefarm.compiler import bundle
    from tunefarm.compiler.bundle.assemble import assemble
    from tunefarm.compiler.bundle.seeded import seeded_model
    from tunefarm.farm.builders.planning import PlannedModel
    from tunefarm.farm.builders.selftests import SelfTestSource

    planned = PlannedModel(source, list(kernels))
    model, network = planned.model, planned.network
    plan = planned.plan()
    if source.seeded:
        model, network = seeded_model(model, network, plan, kernels)
    selftest = SelfTestSource(model, network, planned.precision, planned.kept).selftest(source.folder)
    bundle.write_bundle(
        folder,
        assemble(model, network, plan, {task: kernel.code.packings for task, kernel in kernels.items()}),
        {task.kernel: kernel for task, kernel in kernels.items()},
        source.device,
        job=source.job,
        random_weights=not model.has_weights,
        selftest=selftest,
        timing=timing,
    )
    return selftest


def write_history(source: JobModel, records: Sequence[tuple[Task, Schedule, float]], folder: Path) -> None:
    """Each task's first record is the one that the module is written for."""
    from tunefarm.compiler import interchange
    from tunefarm.compiler.bundle.assemble import assemble
    from tunefarm.compiler.variants.registry import kernel_for
    from tunefarm.farm.builders.planning import PlannedModel

    chosen = {task: schedule for task, schedule, _ in reversed(records)}
    if new := replan(source, list(chosen)):
        tuned = {task.workload for task in chosen}
        if untuned := [task.name for task in new.tasks if task.workload not in tuned]:
            raise InputError(
                f"Job {source.job} has no trials for {', '.join(untuned)}, as these weights need them. "
                "Submit the model with these weights; the other layers' trials are used again."
            )
        source = replace(source, plan=new.plan)
    planned = PlannedModel(source, list(chosen))
    packings = {task: kernel_for(task, schedule, source.device).packings for task, schedule in chosen.items()}
    program = assemble(planned.model, planned.network, planned.plan(), packings)
    interchange.write_database(folder, records, source.device)
    interchange.write_module(folder, program, chosen, source.device, planned.model.has_weights)


def read_history(folder: Path) -> tuple[list[tuple[str, Schedule, float]], int]:
    from tunefarm.compiler import interchange

    return interchange.read_database(folder)
