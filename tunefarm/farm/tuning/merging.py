"""Letting the board decide which of a plan's calls become one: both ways are timed inside the whole model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tunefarm.compiler.graph.merges import find_merges
from tunefarm.compiler.graph.plan import Merge, read_plan
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.errors import HostFault, TunefarmError
from tunefarm.core.records import Job
from tunefarm.core.tuning import Task
from tunefarm.farm.plans import job_plan
from tunefarm.farm.tuning import timing
from tunefarm.farm.tuning.choice import choose, unmerged_tasks
from tunefarm.farm.tuning.contest import Result, contest, noise_note
from tunefarm.farm.tuning.kernels import KernelMaker
from tunefarm.farm.tuning.pairing import WholeModels
from tunefarm.farm.tuning.weights import fits_bound
from tunefarm.store import events, jobs, standings
from tunefarm.store.database import Database
from tunefarm.store.results import task_results

_HOPELESS = 2
"""A merge that is estimated at so many times its layers' time is not tried."""

Offers = Mapping[Task, Sequence[Merge]]


def forget_merges(database: Database, job: Job) -> None:
    """Each layer is a call of its own again, and the job's next run decides anew."""
    if (plan := read_plan(job_plan(database, job))).merges:
        jobs.set_tasks(
            database, job.id, unmerged_tasks(database, job), replace(plan, merges=(), merged_on="").to_json()
        )


def follow_device(database: Database, job: Job) -> None:
    """Merges hold for the device that chose them. Those of a shared history become the job's first device's."""
    assert job.device is not None
    if (plan := read_plan(job_plan(database, job))).merges:
        if not plan.merged_on:
            jobs.set_plan(database, job.id, replace(plan, merged_on=job.device.key).to_json())
        elif plan.merged_on != job.device.key:
            forget_merges(database, job)


def unmeasured_layers(database: Database, job: Job) -> list[Task]:
    """The merged ones whose defaults the speed-up lacks, as after an import."""
    called = {task.workload for task in jobs.job_tasks(database, job.id)}
    if not (merged := [task for task in unmerged_tasks(database, job) if task.workload not in called]):
        return []
    with database.reading() as connection:
        return [task for task in merged if not standings.default(connection, job, task.workload)]


def untried_merges(database: Database, job: Job) -> Offers:
    """As many as the job's budget warrants, the most promising first."""
    device, most = job.device, timing.merges_worth_trying(job.trials_budget)
    if not (device and most):
        return {}
    plan = read_plan(job_plan(database, job))
    layers = unmerged_tasks(database, job)
    tried = {merge.call.workload for merge in plan.merges}

    def cycles(task: Task) -> float:
        space = space_for(task, device)
        return space.estimate(space.default()).cycles

    offers, gains = find_merges(layers, plan), {}
    by_workload = {task.workload: task for task in layers}
    for task in (task for task in offers if task.workload not in tried):
        apart = sum(cycles(by_workload[plan.calls[place].workload]) for place in offers[task][0].replaced)
        if cycles(task) < _HOPELESS * apart:
            gains[task] = task.calls * (apart - cycles(task))
    return {
        task: offers[task] for task in sorted(gains, key=gains.__getitem__, reverse=True)[: max(0, most - len(tried))]
    }


def decide_merges(database: Database, job: Job, offers: Offers, models: WholeModels, maker: KernelMaker) -> None:
    """The offers' defaults have been measured. Those that clearly beat their layers in the model are taken."""
    assert job.device is not None
    now, known = jobs.job_tasks(database, job.id), jobs.job_tasks(database, job.id, spare=True)
    with database.reading() as connection:
        stored = task_results(connection, job)
    if not all(stored[task.workload].best for task in now):
        return
    plan = read_plan(job_plan(database, job))
    merges = (*plan.merges, *(merge for listed in offers.values() for merge in listed))
    plan = replace(plan, merges=merges, merged_on=job.device.key)

    def tasks_with(merged: Sequence[Task]) -> list[Task]:
        return plan.taking({task.workload for task in (*now, *merged)}).called(known)

    working = [task for task in offers if stored[task.workload].best]
    results: dict[Task, Result] = {}
    if working and fits_bound(job, tasks_with(working)):
        apart, together = (maker.kernels(choose(database, job, tasks).lineup) for tasks in (now, tasks_with(working)))
        try:
            timed = contest(models, plan, apart, together, [[task] for task in working])
            results = dict(zip(working, timed, strict=True))
        except HostFault:
            raise
        except TunefarmError as error:
            events.log_event(database, job.id, "note", f"The merged layers were not timed in the whole model: {error}")
    taken = [task for task, result in results.items() if result.wins]
    taken = taken if fits_bound(job, tasks_with(taken)) else []
    called, noise = tasks_with(taken), noise_note(results.values())
    if noise:
        undecided = {task.workload for task in working if task not in taken}
        plan = replace(plan, merges=tuple(merge for merge in merges if merge.call.workload not in undecided))
    jobs.set_tasks(database, job.id, called, plan.to_json())
    events.log_event(database, job.id, "note", _summary(len(offers), [results[one] for one in taken]) + noise)


def _summary(offered: int, taken: Sequence[Result]) -> str:
    verb = "was" if len(taken) == 1 else "were"
    saved_ms = sum(result.saved_ms for result in taken)
    outcome = f"{len(taken)} {verb} faster, by {saved_ms:.3g} ms in all" if taken else "none was faster"
    ways = "1 way" if offered == 1 else f"{offered} ways"
    return f"Of {ways} to run several layers as one kernel, {outcome}."
