"""From a choice of trials and schedules to their code."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

from tunefarm.compiler.binary.range_checks import with_range_checks
from tunefarm.compiler.cuda.routes import compile_device_code
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.variants.registry import real_flops
from tunefarm.core.device import Device
from tunefarm.core.errors import InputError
from tunefarm.core.program import ChosenKernel
from tunefarm.core.records import Job, Standing
from tunefarm.core.tuning import KernelCode, Task
from tunefarm.farm.builders import calls
from tunefarm.farm.plans import job_plan
from tunefarm.farm.tuning.choice import Lineup
from tunefarm.store.database import Database
from tunefarm.store.kernels import kept_code

T = TypeVar("T")

_GIVEN_CHECKS = (
    "Some kernels were measured without float16's range checks, and have been compiled again with them. "
    "`python3 run.py --selftest` on the board checks the result, as `deploy` does."
)


class CallAll(Protocol):
    def __call__(self, calls: Sequence[Callable[[], T]], /) -> list[T]:
        """Runs the calls in builders."""


def job_model(database: Database, job: Job, weights: str | None = None) -> calls.JobModel:
    if job.device is None:
        raise InputError(f"Job {job.name} has not met a board yet, so its target is unknown. See `tunefarm status`.")
    return calls.JobModel(job.name, job.model, job.folder, job_plan(database, job), job.device, weights)


def same_code(one: Mapping[Task, ChosenKernel], other: Mapping[Task, ChosenKernel]) -> bool:
    return one.keys() == other.keys() and all(kernel.code.hash == other[task].code.hash for task, kernel in one.items())


class KernelMaker:
    """Takes a trial's kept code, and builds what has none. `warnings` names what is then not as it was measured."""

    def __init__(self, database: Database, device: Device, call_all: CallAll) -> None:
        self._database, self._device, self._call_all = database, device, call_all
        self._given_checks: dict[str, KernelCode] = {}
        """Kept code that was compiled again with float16's range checks, by its hash without them."""
        self._not_kept: dict[Task, int] = {}

    @property
    def warnings(self) -> list[str]:
        rebuilt = [
            f"{task.name}: the code of trial {trial_id} was not kept. It was built again, "
            "and no board has verified that build."
            for task, trial_id in self._not_kept.items()
        ]
        return [*rebuilt, _GIVEN_CHECKS] if self._given_checks else rebuilt

    def kernels(self, lineup: Lineup, defaults_ms: Mapping[Task, float] | None = None) -> dict[Task, ChosenKernel]:
        measured = {task: one for task, one in lineup.items() if isinstance(one, Standing)}
        schedules = {task: one.schedule if isinstance(one, Standing) else one for task, one in lineup.items()}
        kept = {task: code for task, one in measured.items() if (code := kept_code(self._database, one.trial_id))}
        self._not_kept = {task: one.trial_id for task, one in measured.items() if task not in kept}
        missing = [task for task in lineup if task not in kept]
        builds = self._call_all(
            [partial(calls.build_candidate, task, schedules[task], self._device) for task in missing]
        )
        codes = self._range_checked(kept) | {task: build.code for task, build in zip(missing, builds, strict=True)}
        return {
            task: ChosenKernel(
                code=replace(codes[task], flops=codes[task].flops or real_flops(task, schedule, self._device)),
                task=task.name,
                variant=schedule.variant,
                trial_id=measured[task].trial_id if task in kept else None,
                default_ms=(defaults_ms or {}).get(task),
                latency_ms=measured[task].latency_ms if task in measured else None,
            )
            for task, schedule in schedules.items()
        }

    def _range_checked(self, kept: Mapping[Task, KernelCode]) -> dict[Task, KernelCode]:
        """No builder is needed, since only NVIDIA's compilers run, each in a process of its own."""
        gpu = self._device.gpu
        sources = {}
        for task, code in kept.items():
            checked = with_range_checks(code, definition_of(task), gpu)
            if checked != code and code.hash not in self._given_checks:
                sources[code.hash] = checked
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            compiled = threads.map(partial(compile_device_code, gpu=gpu), sources.values())
            self._given_checks.update(zip(sources, compiled, strict=True))
        return {task: self._given_checks.get(code.hash, code) for task, code in kept.items()}
