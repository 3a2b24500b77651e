"""A job's bundle, from the best verified trials in the history."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from tunefarm.compiler.bundle import check_destination
from tunefarm.compiler.spaces import space_for
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.program import ChosenKernel
from tunefarm.core.records import Job, Standing
from tunefarm.core.tuning import KernelCode, Task
from tunefarm.farm import work
from tunefarm.farm.cores import default_builders
from tunefarm.farm.pool import LocalBuilders
from tunefarm.models import load_model
from tunefarm.models.download import Progress
from tunefarm.models.options import is_download
from tunefarm.store import standings
from tunefarm.store.database import Database
from tunefarm.store.jobs import job_tasks
from tunefarm.store.trials import kept_code

T = TypeVar("T")

EXPORT_TIMEOUT_S = 900
_DEEPEST = 64


class CallAll(Protocol):
    def __call__(self, calls: Sequence[Callable[[], T]], /) -> list[T]:
        """Runs the calls in builders."""


@dataclass(frozen=True)
class Export:
    kernels: tuple[ChosenKernel, ...]
    weights: Mapping[str, int]
    """How often the model runs each task, by its name."""
    warnings: tuple[str, ...]
    simulated: bool
    verified: bool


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
        calls = [partial(work.build_candidate, task, self.schedules[task.workload], self._device) for task in missing]
        codes.update((task, build.code) for task, build in zip(missing, call_all(calls), strict=True))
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
            check = partial(work.still_applies, task, standing.schedule, self._device, standing.variant_hash)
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

    def order(self, weights: str | None) -> work.BundleOrder:
        job = self._job
        spec = replace(job.model, weights=weights) if weights else job.model
        return work.BundleOrder(job.name, spec, job.folder, self._device, self.schedules, self.kernels)


def checked_weights(job: Job, weights: str | None, progress: Progress | None) -> tuple[str | None, bool]:
    """Where builders find the given weights, and whether the model has any.

    Bad weights are refused before the compiler is started, and a download is made where its progress can be shown.
    """
    if weights and not is_download(weights):
        weights = str(Path(weights).absolute())
    model = load_model(replace(job.model, weights=weights or job.model.weights), base=job.folder, progress=progress)
    return weights, model.has_weights


def export_job(
    database: Database,
    job: Job,
    folder: Path,
    *,
    weights: str | None = None,
    random_weights: bool = False,
    progress: Progress | None = None,
) -> Export:
    check_destination(folder)
    weights, has_weights = checked_weights(job, weights, progress)
    if not (has_weights or random_weights):
        raise InputError(
            f"Job {job.name} was tuned without weights. Give them with --weights FILE, "
            "or export a bundle that is good for timing only with --random-weights."
        )
    with LocalBuilders(default_builders() if job.trials_budget == 0 else 1, EXPORT_TIMEOUT_S) as builders:
        selection = Selection(database, job, builders.call_all)
        builders.submit(work.write_bundle, selection.order(weights), folder.absolute()).result()
    kernels = tuple(selection.kernels.values())
    marks = [] if has_weights else ["The weights are random: the bundle's outputs mean nothing."]
    return Export(
        kernels=kernels,
        weights={task.name: task.weight for task in selection.tasks},
        warnings=(*selection.warnings, *marks),
        simulated=bool(job.device and job.device.simulated),
        verified=all(kernel.trial_id for kernel in kernels),
    )
