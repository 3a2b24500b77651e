"""What builders are asked to do. The imports are inside, so that the process that asks never loads TVM."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tunefarm.core.device import Device
from tunefarm.core.errors import CompileError, HostFault, InputError, Rejected
from tunefarm.core.model import Model, ModelSpec
from tunefarm.core.model_timing import ModelTiming
from tunefarm.core.program import ChosenKernel, SelfTest
from tunefarm.core.runner import Checks
from tunefarm.core.tuning import Build, KernelCode, Schedule, Task

if TYPE_CHECKING:
    from tunefarm.compiler.graph.network import Network
    from tunefarm.compiler.graph.plan import Plan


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
    from tunefarm.compiler.graph.known_answer import known_answer_task
    from tunefarm.compiler.variants.known_answers import plain_schedule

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
class JobModel:
    """A job's model, as a builder on the same disk finds it."""

    job: str
    spec: ModelSpec
    folder: Path
    plan: str | None
    device: Device
    weights: str | None = None
    """In place of the job's own."""


def _planned(source: JobModel, tasks: Sequence[Task]) -> tuple[Model, "Network", "Plan"]:
    from tunefarm.compiler.graph.halves import precision_of
    from tunefarm.compiler.graph.merges import with_merges
    from tunefarm.compiler.graph.network import Network
    from tunefarm.compiler.graph.partition import partition
    from tunefarm.compiler.graph.plan import read_plan
    from tunefarm.models import load_model

    model = load_model(replace(source.spec, weights=source.weights or source.spec.weights), base=source.folder)
    stored = read_plan(source.plan) if source.plan else None
    widen, precision = bool(stored and stored.widened), precision_of(tasks)
    network = Network(model.onnx, widen)
    workloads = {task.workload for task in tasks}
    if stored and not source.weights:
        return model, network, stored.taking(workloads)
    # A retrained file may name its values differently, or differ in a constant that is compiled in.
    cut = partial(partition, precision=precision, kept=stored.kept if stored else (), first_rules=not stored)
    layers, plan = cut(network)
    needed, merged = with_merges(layers, plan, lambda task: task.workload in workloads)
    untuned = [task.name for task in needed if task.workload not in workloads]
    if not untuned:
        return model, network, merged.taking(workloads)
    if stored and plan == cut(Network(load_model(source.spec, base=source.folder).onnx, widen))[1]:
        return model, network, stored.taking(workloads)
    raise InputError(f"Job {source.job} has no task for {', '.join(untuned)}. Submit this model as a new job.")


def _checked_halves(
    source: JobModel, model: Model, network: "Network", plan: "Plan", tasks: Sequence[Task]
) -> frozenset[str]:
    """None in a float32 job. Submit has checked the job's own weights."""
    from tunefarm.compiler.graph.halves import precision_of, stored_in_half
    from tunefarm.compiler.rounding.samples import kept_samples
    from tunefarm.compiler.rounding.survey import check_ranges

    halves = stored_in_half(tasks, plan) if precision_of(tasks) == "float16" else frozenset()
    if halves and source.weights:
        check_ranges(
            model, network, halves - set(map(plan.tensor, network.half_ports)), kept_samples(source.folder, network)
        )
    return halves


def write_bundle(
    source: JobModel, kernels: Mapping[Task, ChosenKernel], timing: ModelTiming | None, folder: Path
) -> SelfTest:
    from tunefarm.compiler import bundle, reference
    from tunefarm.compiler.bundle.assemble import assemble

    model, network, plan = _planned(source, list(kernels))
    selftest = reference.selftest_of(model, network, _checked_halves(source, model, network, plan, list(kernels)))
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

    chosen = {task: schedule for task, schedule, _ in reversed(records)}
    model, network, plan = _planned(source, list(chosen))
    packings = {task: kernel_for(task, schedule, source.device).packings for task, schedule in chosen.items()}
    interchange.write_database(folder, records, source.device)
    interchange.write_module(folder, assemble(model, network, plan, packings), chosen, source.device, model.has_weights)


def read_history(folder: Path) -> tuple[list[tuple[str, Schedule, float]], int]:
    from tunefarm.compiler import interchange

    return interchange.read_database(folder)
