"""Choosing each task's code, for the whole-model run and for export."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

from tunefarm.compiler.spaces import space_for
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.program import ChosenKernel
from tunefarm.core.records import Job, Standing
from tunefarm.core.tuning import KernelCode, Task
from tunefarm.farm.builders import calls
from tunefarm.store import standings
from tunefarm.store.database import Database
from tunefarm.store.jobs import job_tasks
from tunefarm.store.trials import kept_code

T = TypeVar("T")

_DEEPEST = 64


class CallAll(Protocol):
    def __call__(self, calls: Sequence[Callable[[], T]], /) -> list[T]:
        """Runs the calls in builders."""


class Selection:
    """Chooses each task's code. Whatever it passes over or cannot vouch for is named in `warnings`."""

    def __init__(self, database: Database, job: Job, call_all: CallAll) -> None:
        if job.device is None:
            raise InputError(
                f"Job {job.name} has not met a board yet, so its target is unknown. See `tunefarm status`."
            )
        self._database, self._job, self._device, self._call_all = database, job, job.device, call_all
        self.tasks = job_tasks(database, job.id)
        self.warnings: list[str] = []
        winners = {task: self._winner(task) for task in self.tasks}
        self.schedules = {
            task.workload: winner.schedule if winner else space_for(task, self._device).default()
            for task, winner in winners.items()
        }
        codes = {task: code for task, one in winners.items() if one and (code := kept_code(database, one.trial_id))}
        missing = [task for task in self.tasks if task not in codes]
        builds = [partial(calls.build_candidate, task, self.schedules[task.workload], self._device) for task in missing]
        codes.update((task, build.code) for task, build in zip(missing, call_all(builds), strict=True))
        self.kernels = {task.kernel: self._chosen(task, winners[task], codes[task]) for task in self.tasks}
        if unverified := [task.name for task in self.tasks if not winners[task]]:
            which = "Every kernel has" if len(unverified) == len(self.tasks) else f"{', '.join(unverified)}: each has"
            self.warnings.append(f"{which} a default schedule that no board has verified.")

    def _chosen(self, task: Task, winner: Standing | None, code: KernelCode) -> ChosenKernel:
        with self._database.reading() as connection:
            default = standings.baseline(connection, self._job, task.workload)
        return ChosenKernel(
            code=code,
            task=task.name,
            variant=self.schedules[task.workload].variant,
            trial_id=winner.trial_id if winner else None,
            default_ms=default.latency_ms if default else None,
            latency_ms=winner.latency_ms if winner else None,
        )

    def _ranked(self, task: Task) -> list[Standing]:
        with self._database.reading() as connection:
            return standings.leaders(connection, self._job, task.workload, _DEEPEST)

    def usable(self, task: Task, ranked: Sequence[Standing] | None = None) -> Iterator[Standing]:
        """The task's verified trials that apply to today's compiler, the best first."""
        for standing in self._ranked(task) if ranked is None else ranked:
            check = partial(calls.still_applies, task, standing.schedule, self._device, standing.variant_hash)
            if self._call_all([check])[0]:
                yield standing

    def _winner(self, task: Task) -> Standing | None:
        ranked = self._ranked(task)
        winner = next(self.usable(task, ranked), None)
        if ranked and winner != ranked[0]:
            instead = f"trial {winner.trial_id} is used in its place" if winner else "nor does any other"
            self.warnings.append(
                f"{task.name}: its best record, trial {ranked[0].trial_id}, does not apply to this release's "
                f"compiler; {instead}. Tune again with --no-history."
            )
        with self._database.reading() as connection:
            failure = None if winner else standings.default_failure(connection, self._job, task.workload)
        if failure:
            raise TunefarmError(
                f"{task.name} has no kernel that works on {self._device.label}; its default ended in {failure}. "
                f"Try more candidates with `tunefarm resume {self._job.id} --trials N`."
            )
        return winner

    def order(self, weights: str | None) -> calls.BundleOrder:
        job = self._job
        spec = replace(job.model, weights=weights) if weights else job.model
        return calls.BundleOrder(job.name, spec, job.folder, self._device, self.schedules, self.kernels)
