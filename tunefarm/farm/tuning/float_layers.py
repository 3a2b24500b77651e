"""Letting the board decide which layers of an int8 job are faster in float32: both ways are timed in the model."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.describe import named_tasks
from tunefarm.compiler.graph.plan import Plan, read_plan
from tunefarm.core.errors import HostFault, TunefarmError
from tunefarm.core.precision import INT8
from tunefarm.core.records import Job
from tunefarm.core.tuning import Task
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.int8_models import is_calibrated
from tunefarm.farm.plans import job_plan
from tunefarm.farm.tuning import timing
from tunefarm.farm.tuning.choice import choose
from tunefarm.farm.tuning.contest import Change, Result, noise_note, timed_changes
from tunefarm.farm.tuning.kernels import CallAll, KernelMaker, job_model
from tunefarm.farm.tuning.pairing import WholeModels
from tunefarm.farm.tuning.weights import fits_bound
from tunefarm.store import events, jobs
from tunefarm.store.database import Database
from tunefarm.store.results import task_results

_MOST_NAMED = 20
_NOISY = " The board was too noisy to decide the others, which stay in int8. A new job tries them again."


class FloatLayers:
    """The decision is stored in the job's plan, and holds for the device that made it."""

    def __init__(self, database: Database, job: Job, call_all: CallAll) -> None:
        """`call_all` has builders that can read the job's folder."""
        assert job.device is not None
        self._database = database
        self._job = job
        self._device = job.device
        self._call_all = call_all

    @property
    def _plan(self) -> Plan:
        return read_plan(job_plan(self._database, self._job))

    @property
    def _tasks(self) -> list[Task]:
        return jobs.job_tasks(self._database, self._job.id)

    def follow_device(self) -> None:
        """What another device found faster in float32 is int8 again."""
        plan = self._plan
        if plan.faster and plan.timed_on != self._device.key:
            self._store(set(plan.kept).difference(plan.faster), faster=(), timed_on="")

    def offer(self) -> calls.FloatOffer | None:
        """None if there is nothing to decide. Merges are chosen among the layers, so they must not have been yet."""
        plan = self._plan
        is_open = is_calibrated(self._job.folder) and plan.timed_on != self._device.key and not plan.merges
        if not is_open or self._device.simulated or not timing.is_worth_a_contest(self._job.trials_budget):
            return None
        (offer,) = self._call_all([partial(calls.float_offer, job_model(self._database, self._job), self._tasks)])
        if offer and fits_bound(self._job, offer.tasks):
            return replace(offer, tasks=self._named(offer.tasks))
        jobs.set_plan(self._database, self._job.id, replace(plan, timed_on=self._device.key).to_json())
        return None

    def decide(self, offer: calls.FloatOffer, models: WholeModels, maker: KernelMaker) -> None:
        """The offer's defaults have been measured. The layers that clearly win with them stay in float32."""
        plan = self._plan
        try:
            results = self._timed(offer, models, maker)
        except HostFault:
            raise
        except TunefarmError as error:
            self._note(f"No layer was timed in float32 inside the whole model: {error}")
            return
        won = [(group, result) for group, result in zip(offer.groups, results, strict=True) if result.wins]
        faster = {layer: name for group, _ in won for layer, name in group.layers.items()}
        if faster:
            self._store({*plan.kept, *faster}, tuple(faster), self._device.key)
        else:
            jobs.set_plan(self._database, self._job.id, replace(plan, timed_on=self._device.key).to_json())
        tried = sum(len(group.layers) for group in offer.groups)
        saved_ms = sum(result.saved_ms for _, result in won)
        noise = _NOISY if noise_note(results) else ""
        self._note(_summary(tried, list(faster.values()), saved_ms, self._tasks) + noise)

    def _timed(self, offer: calls.FloatOffer, models: WholeModels, maker: KernelMaker) -> list[Result]:
        sides = self._tasks, offer.tasks
        with self._database.reading() as connection:
            stored = task_results(connection, self._job)
        if failed := [task.name for side in sides for task in side if not stored[task.workload].best]:
            raise TunefarmError(f"{failed[0]} has no kernel that works yet.")
        kernels = [maker.kernels(choose(self._database, self._job, side).lineup) for side in sides]
        changes = [Change(group.old_places, group.new_places) for group in offer.groups]
        return timed_changes(models, kernels, [self._plan, read_plan(offer.plan)], changes)

    def _store(self, kept: Collection[str], faster: tuple[str, ...], timed_on: str) -> None:
        source = job_model(self._database, self._job)
        ((tasks, cut),) = self._call_all([partial(calls.keep_in_float, source, self._tasks, sorted(kept))])
        plan = replace(read_plan(cut), faster=faster, timed_on=timed_on)
        jobs.set_tasks(self._database, self._job.id, self._named(tasks), plan.to_json())

    def _named(self, tasks: Sequence[Task]) -> list[Task]:
        """Those that the job has keep their names, and the others get names that it has not used."""
        known = jobs.job_tasks(self._database, self._job.id, spare=True)
        names = {task.workload: task.name for task in known}
        new = {task.workload: definition_of(task) for task in tasks if task.workload not in names}
        names |= {task.workload: task.name for task in named_tasks(new, dict.fromkeys(new, 0), known)}
        return [replace(task, name=names[task.workload]) for task in tasks]

    def _note(self, message: str) -> None:
        events.log_event(self._database, self._job.id, "note", message)


def _share_in_int8(tasks: Sequence[Task]) -> float:
    """Of the arithmetic of the layers with weights."""
    layers = [task for task in tasks if definition_of(task).convolutions]
    integer = sum(task.calls * task.flops for task in layers if definition_of(task).weight_format == INT8)
    return integer / sum(task.calls * task.flops for task in layers)


def _summary(tried: int, names: Sequence[str], saved_ms: float, tasks: Sequence[Task]) -> str:
    opening = f"Of {tried} layer{'s' * (tried != 1)} that might be faster in float32"
    if not names:
        return f"{opening}, none clearly was."
    outcome = "1 is" if len(names) == 1 else f"{len(names)} are"
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return (
        f"{opening}, {outcome}, by {saved_ms:.3g} ms in all. Kept in float32: {', '.join(names[:_MOST_NAMED])}{more}. "
        f"That leaves {_share_in_int8(tasks):.0%} of the arithmetic in int8."
    )
