"""What builders do for a kit. The imports are inside, so that the process that asks never loads TVM."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tunefarm.core.device import Cpu
from tunefarm.core.program import ChosenKernel, SelfTest
from tunefarm.core.tuning import Build, KernelCode, Schedule, Task
from tunefarm.device.onboard import members
from tunefarm.farm.kit.scope import Generation


class WholeModel(NamedTuple):
    bundles: list[dict[str, bytes]]
    """For each CPU, the files that a board needs."""
    selftest: SelfTest


def _codes(functions: Mapping[str, Any], generation: Generation, cpus: Sequence[Cpu]) -> list[list[KernelCode]]:
    from tunefarm.compiler.portable import portable_codes

    return portable_codes(functions, generation.device, generation.oldest_cuda, cpus)


def build_schedule(task: Task, schedule: Schedule, generation: Generation, cpus: Sequence[Cpu]) -> list[Build]:
    """One for each CPU."""
    from tunefarm.compiler.binary.link import link_library
    from tunefarm.compiler.variants.registry import kernel_for

    kernel = kernel_for(task, schedule, generation.device)
    codes = _codes({task.kernel: kernel.scheduled().mod["main"]}, generation, cpus)
    return [
        Build(replace(code, packings=kernel.packings), link_library([code], cpu))
        for cpu, (code,) in zip(cpus, codes, strict=True)
    ]


def build_probes(generation: Generation, cpus: Sequence[Cpu]) -> list[bytes]:
    from tunefarm.compiler.binary.link import link_library
    from tunefarm.compiler.loops.probes import probe_functions

    return list(map(link_library, _codes(probe_functions(generation.device), generation, cpus), cpus))


def build_model(generation: Generation, cpus: Sequence[Cpu]) -> WholeModel:
    from tunefarm.compiler.bundle import write_bundle
    from tunefarm.compiler.bundle.assemble import assemble
    from tunefarm.compiler.graph.examples import small_detector
    from tunefarm.compiler.graph.network import Network
    from tunefarm.compiler.graph.partition import partition
    from tunefarm.compiler.reference import selftest_of
    from tunefarm.compiler.variants.space import space_for

    model = small_detector()
    network = Network(model.onnx)
    (tasks, plan), selftest = partition(network), selftest_of(model, network)
    schedules = {task: space_for(task, generation.device).default() for task in tasks}
    builds = {task: build_schedule(task, schedule, generation, cpus) for task, schedule in schedules.items()}
    program = assemble(model, network, plan, {task: built[0].code.packings for task, built in builds.items()})
    bundles = []
    for index, cpu in enumerate(cpus):
        kernels = {
            task.kernel: ChosenKernel(built[index].code, task.name, schedules[task].variant, None, None, None)
            for task, built in builds.items()
        }
        with tempfile.TemporaryDirectory(prefix="tunefarm-") as scratch:
            folder, device = Path(scratch, "bundle"), replace(generation.device, cpu=cpu)
            write_bundle(folder, program, kernels, device, job="kit", random_weights=False, selftest=selftest)
            bundles.append({name: (folder / name).read_bytes() for name in members.LOADED})
    return WholeModel(bundles, selftest)
