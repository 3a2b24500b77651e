"""Choosing each task's code, for the timing of the whole model and for export."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol, TypeVar

from tunefarm.compiler.binary.device_code import compile_device_code
from tunefarm.compiler.binary.range_checks import with_range_checks
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.plan import read_plan
from tunefarm.compiler.variants.registry import real_flops
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.device import Device
from tunefarm.core.errors import HostFault, InputError, TunefarmError
from tunefarm.core.program import ChosenKernel, SelfTest
from tunefarm.core.records import Job, Standing, TaskResult
from tunefarm.core.tuning import KernelCode, Schedule, Task
from tunefarm.farm.builders import calls
from tunefarm.farm.plans import job_plan
from tunefarm.farm.tuning import lineups
from tunefarm.farm.tuning.fitting import Fitting
from tunefarm.farm.tuning.weights import Option, WeightBound, estimated_options, schedule_bytes, weight_bytes
from tunefarm.store import jobs, standings
from tunefarm.store.database import Database
from tunefarm.store.kernels import kept_code
from tunefarm.store.results import task_results

T = TypeVar("T")

_DEEPEST = 64


class CallAll(Protocol):
    def __call__(self, calls: Sequence[Callable[[], T]], /) -> list[T]:
        """Runs the calls in builders."""


def job_model(database: Database, job: Job, weights: str | None = None) -> calls.JobModel:
    if job.device is None:
        raise InputError(f"Job {job.name} has not met a board yet, so its target is unknown. See `tunefarm status`.")
    return calls.JobModel(job.name, job.model, job.folder, job_plan(database, job), job.device, weights)


def unmerged_tasks(database: Database, job: Job) -> list[Task]:
    """As it was submitted, with a call for each layer."""
    tasks, plan = jobs.job_tasks(database, job.id, spare=True), jobs.job_plan(database, job.id)
    return read_plan(plan).called(tasks) if plan else tasks


def same_code(one: Mapping[Task, ChosenKernel], other: Mapping[Task, ChosenKernel]) -> bool:
    return one.keys() == other.keys() and all(kernel.code.hash == other[task].code.hash for task, kernel in one.items())


def sum_ms(kernels: Mapping[Task, ChosenKernel]) -> float:
    return sum(task.calls * (kernel.latency_ms or 0) for task, kernel in kernels.items())


class Selection:
    """Whatever it passes over or cannot vouch for is named in `warnings`."""

    def __init__(
        self,
        database: Database,
        job: Job,
        call_all: CallAll,
        max_weights: int | None = None,
        fit: bool = True,
        tasks: Sequence[Task] = (),
        counterparts: Mapping[str, str] | None = None,
    ) -> None:
        """`max_weights` overrides the job's own. `fit` is false for `compiled_for`, which has another board's bound.

        `counterparts` give, for workloads that the job lacks, its own for the same layer, whose schedule they take.
        """
        self._database, self._job, self._call_all = database, job, call_all
        self.model = job_model(database, job)
        self.tasks = list(tasks) or jobs.job_tasks(database, job.id)
        self.warnings: list[str] = []
        self._given_checks: dict[str, KernelCode] = {}
        """Kept code that was compiled again with float16's range checks, by its hash without them."""
        with database.reading() as connection:
            stored = task_results(connection, job)
        self._inherited = self._inherited_results(stored, counterparts or {})
        stored = {**stored, **self._inherited}
        results = {task: stored.get(task.workload, TaskResult(None, None, None)) for task in self.tasks}
        self.results = {task: replace(one, best=self._usable(task, one.best)) for task, one in results.items()}
        self._max_weights = max_weights or job.settings.max_weights
        self._fitting = Fitting(database, job, WeightBound(self.tasks, self.model.device, self._max_weights))
        self._plan = self._fit() if fit else {}
        self.as_stored = self.results == results
        """Whether these are the very kernels that the job's figures are of."""

    def _inherited_results(
        self, stored: Mapping[str, TaskResult], counterparts: Mapping[str, str]
    ) -> dict[str, TaskResult]:
        found = {}
        for task in (task for task in self.tasks if task.workload in counterparts):
            result = stored[counterparts[task.workload]]
            if result.best and space_for(task, self.model.device).applies(result.best.schedule):
                found[task.workload] = result
        return found

    @cached_property
    def unmerged(self) -> "Selection":
        """For the model with a call for each layer."""
        layers = unmerged_tasks(self._database, self._job)
        if layers == self.tasks:
            return self
        return Selection(self._database, self._job, self._call_all, self._max_weights, bool(self._plan), layers)

    def _fit(self) -> dict[Task, Option]:
        """The fastest kernels whose weights fit together. A looser bound than the job's starts from the leaders."""
        fitting, bests = self._fitting, {task: result.best for task, result in self.results.items()}
        own = WeightBound(self.tasks, self.model.device, self._job.settings.max_weights)
        if fitting.bound.most_bytes > own.most_bytes:
            with self._database.reading() as connection:
                found = {task: standings.leaders(connection, self._job, task.workload, 1) for task in self.tasks}
            leaders = {task: next(iter(listed), None) for task, listed in found.items()}
            if own.spare_bytes(one.size_bytes for one in fitting.firsts(leaders).values()) < 0:
                bests = leaders
        firsts = fitting.firsts(bests)
        plan = fitting.fastest(firsts)
        self.choose({task: one.standing for task, one in plan.items()})
        self.warnings += filter(None, [None if fitting.fits(firsts) else fitting.bound.note(plan)])
        return plan

    def contenders(self, most: int) -> dict[Task, list[Standing]]:
        """For each task that has a best: that, and the finalists that came close to it. Any mix of them fits."""
        spare_bytes, found = max(0, self._fitting.bound.spare_bytes(one.size_bytes for one in self._plan.values())), {}
        for task, result in self.results.items():
            if result.best:
                with self._database.reading() as connection:
                    finalists = standings.finalists(connection, self._job, task.workload, _DEEPEST)
                growths = {
                    one.trial_id: option.size_bytes - self._plan[task].size_bytes
                    for one in (result.best, result.default, *finalists)
                    if one and (option := self._fitting.option(task, one))
                }
                too_large = {trial_id for trial_id, growth in growths.items() if growth > spare_bytes}
                found[task] = lineups.contenders(result.best, result.default, finalists, most, too_large)
                spare_bytes -= max(growths.get(one.trial_id, 0) for one in found[task])
        return found

    def choose(self, chosen: Mapping[Task, Standing | None]) -> None:
        self.results |= {task: replace(self.results[task], best=one) for task, one in chosen.items()}

    def write(self, bundles: Mapping[Path, Mapping[Task, ChosenKernel]]) -> SelfTest:
        """Bundles for the job's own use. Their code has run, so it is the host's fault if they cannot be made."""
        writes = [partial(calls.write_bundle, self.model, kernels, None, path) for path, kernels in bundles.items()]
        try:
            return self._call_all(writes)[0]
        except TunefarmError as error:
            if type(error) is TunefarmError:
                raise HostFault(str(error)) from error
            raise

    def weight_bytes(self, kernels: Mapping[Task, ChosenKernel]) -> int:
        return sum(weight_bytes(task, kernel.code.packings) for task, kernel in kernels.items())

    def best(self) -> dict[Task, ChosenKernel]:
        kernels = self.kernels({task: result.best for task, result in self.results.items()})
        if unmeasured := [task.name for task, result in self.results.items() if not result.best]:
            which = "Every kernel has" if len(unmeasured) == len(self.tasks) else f"{', '.join(unmeasured)}: each has"
            self.warnings.append(f"{which} a default schedule that no board has verified.")
        for task, result in self.results.items():
            if result.best and task.workload in self._inherited:
                self.warnings.append(
                    f"{task.name} was built again with its tuned schedule, and no board has verified that build."
                )
            elif result.best and kernels[task].trial_id is None:
                self.warnings.append(
                    f"{task.name}: the code of trial {result.best.trial_id} was not kept. It was built again, "
                    "and no board has verified that build."
                )
        if self._given_checks:
            self.warnings.append(
                "Some kernels were measured without float16's range checks, and have been compiled again with them. "
                "`python3 run.py --selftest` on the board checks the result, as `deploy` does."
            )
        return kernels

    def defaults(self) -> dict[Task, ChosenKernel] | None:
        """Of the layers, with none merged. None unless every one's default schedule works."""
        layers = self.unmerged
        chosen = {task: result.default for task, result in layers.results.items()}
        return layers.kernels(chosen) if all(chosen.values()) else None

    def compiled_for(self, device: Device) -> dict[Task, ChosenKernel]:
        """For a board that the job has not met: its winners where they apply, and elsewhere that board's defaults."""
        rehearsed, options = self.model.device.simulated, {}
        for task, result in self.results.items():
            options[task] = listed = estimated_options(task, device)
            if (best := result.best) and not rehearsed and space_for(task, device).applies(best.schedule):
                # A winner counts as a little faster than the best estimate.
                size_bytes = schedule_bytes(task, best.schedule, device)
                listed.insert(0, Option(best.schedule, size_bytes, 0.99 * listed[0].cost, best))
        bound = WeightBound(self.tasks, device, self._max_weights)
        plan = bound.fastest(options)
        schedules = {task: one.schedule for task, one in plan.items()}
        winners = sum(bool(one.standing) for one in plan.values())
        which = f"{winners} of its {len(schedules)} kernels have the job's best schedule, and the others the default"
        if rehearsed:
            which = "Its kernels have the default schedules, since a simulated board's timings say nothing"
        self.warnings = [
            f"The bundle was compiled for {device.label} with no such board, so it is unverified. {which}. "
            "`python3 run.py --selftest` there checks it."
        ]
        if bound.spare_bytes(listed[0].size_bytes for listed in options.values()) < 0:
            self.warnings += filter(None, [bound.note(plan)])
        return {
            task: ChosenKernel(code, task.name, schedules[task].variant, None, None, None)
            for task, code in self._built(schedules, device).items()
        }

    def _usable(self, task: Task, best: Standing | None) -> Standing | None:
        """`best`, unless it has since been found wrong, or has neither its code nor loops to build that from."""
        with self._database.reading() as connection:
            own = [best] if best and standings.standing(connection, best.trial_id) else []
            ranked = [*own, *standings.leaders(connection, self._job, task.workload, _DEEPEST)]
            failure = standings.default_failure(connection, self._job, task.workload)
        device = self.model.device
        usable = (
            one
            for one in ranked
            if kept_code(self._database, one.trial_id) or space_for(task, device).applies(one.schedule)
        )
        chosen = next(usable, None)
        if best and chosen != best:
            cause = "was not kept, and this release cannot build it" if own else "has since given a wrong result"
            instead = f"Trial {chosen.trial_id}" if chosen else "The default schedule"
            self.warnings.append(f"{task.name}: the code of trial {best.trial_id} {cause}. {instead} takes its place.")
        if failure and not chosen:
            raise TunefarmError(
                f"{task.name} has no kernel that works on {device.label}; its default ended in {failure}. "
                f"Try more candidates with `tunefarm resume {self._job.id} --trials N`."
            )
        return chosen

    def kernels(self, chosen: Mapping[Task, Standing | None]) -> dict[Task, ChosenKernel]:
        schedules = {task: (one or self._plan[task]).schedule for task, one in chosen.items()}
        own = {task: one for task, one in chosen.items() if one and task.workload not in self._inherited}
        kept = {task: code for task, one in own.items() if (code := kept_code(self._database, one.trial_id))}
        device = self.model.device
        missing = {task: schedules[task] for task in chosen if task not in kept}
        codes = {**self._range_checked(kept), **self._built(missing, device)}
        return {
            task: ChosenKernel(
                code=replace(codes[task], flops=codes[task].flops or real_flops(task, schedules[task], device)),
                task=task.name,
                variant=schedules[task].variant,
                trial_id=one.trial_id if one and task in kept else None,
                default_ms=default.latency_ms if (default := self.results[task].default) else None,
                latency_ms=one.latency_ms if one else None,
            )
            for task, one in chosen.items()
        }

    def _range_checked(self, kept: Mapping[Task, KernelCode]) -> dict[Task, KernelCode]:
        """No builder is needed, since only NVIDIA's compilers run, each in a process of its own."""
        gpu = self.model.device.gpu
        sources = {}
        for task, code in kept.items():
            checked = with_range_checks(code, definition_of(task), gpu)
            if checked != code and code.hash not in self._given_checks:
                sources[code.hash] = checked
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            compiled = threads.map(partial(compile_device_code, gpu=gpu), sources.values())
            self._given_checks.update(zip(sources, compiled, strict=True))
        return {task: self._given_checks.get(code.hash, code) for task, code in kept.items()}

    def _built(self, schedules: Mapping[Task, Schedule], device: Device) -> dict[Task, KernelCode]:
        builds = self._call_all([partial(calls.build_candidate, *pair, device) for pair in schedules.items()])
        return {task: build.code for task, build in zip(schedules, builds, strict=True)}
