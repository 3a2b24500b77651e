"""Letting the board decide which of a plan's calls become one: both ways are timed inside the whole model."""

import math
import shutil
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tunefarm.compiler.graph.merges import find_merges
from tunefarm.compiler.graph.plan import Merge, Plan, PlannedCall, read_plan
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.errors import InputError
from tunefarm.core.program import ChosenKernel
from tunefarm.core.records import Job
from tunefarm.core.tuning import Task
from tunefarm.farm.builders.local import Builders
from tunefarm.farm.tuning import lineups, timing
from tunefarm.farm.tuning.in_model import profile_in_turn
from tunefarm.farm.tuning.pipeline import Pipeline
from tunefarm.farm.tuning.selection import Selection, sum_ms, unmerged_tasks
from tunefarm.farm.tuning.weights import check_bound
from tunefarm.store import events, jobs, standings
from tunefarm.store.database import Database
from tunefarm.store.results import NOTABLE_GAIN, task_results

_HOPELESS = 2
"""A merge that is estimated at so many times its layers' time is not tried."""

Offers = Mapping[Task, Sequence[Merge]]
CallTimes = Mapping[tuple[str, ...], float]
"""Each call of a model, by its outputs."""


def _stored_plan(database: Database, job: Job) -> Plan | None:
    """A job of format 1 has none, and so no merges."""
    stored = jobs.job_plan(database, job.id)
    return read_plan(stored) if stored else None


def forget_merges(database: Database, job: Job) -> None:
    """Each layer is a call of its own again, and the job's next run decides anew."""
    if (plan := _stored_plan(database, job)) and plan.merges:
        jobs.set_tasks(
            database, job.id, unmerged_tasks(database, job), replace(plan, merges=(), merged_on="").to_json()
        )


def follow_device(database: Database, job: Job) -> None:
    """Merges hold for the device that chose them. Those of a shared history become the job's first device's."""
    assert job.device is not None
    if (plan := _stored_plan(database, job)) and plan.merges:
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
    device, plan, most = job.device, _stored_plan(database, job), timing.merges_worth_trying(job.trials_budget)
    if not (device and plan and most):
        return {}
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


def compare_merges(
    plan: Plan, offers: Offers, rounds_ms: Sequence[tuple[CallTimes, CallTimes]]
) -> dict[Task, tuple[float, float]]:
    """A round times the model without the offers and with them. The calls that are in both show each one's luck.

    Gives each offer's layers' time when they are apart, and the share of that which they take as one.
    """
    replaced = {plan.calls[at].outputs for merges in offers.values() for merge in merges for at in merge.replaced}
    apart_ms, shares = defaultdict(list), defaultdict(list)
    for without, merged in rounds_ms:
        kept = [call for call in without if call not in replaced]
        before, after = (lineups.log_times([side[call] for call in kept]) for side in (without, merged))
        luck = math.exp(lineups.luck(after - before).item())
        for task, merges in offers.items():
            apart_ms[task].append(sum(without[plan.calls[at].outputs] for merge in merges for at in merge.replaced))
            together_ms = sum(merged[merge.call.outputs] for merge in merges) / luck
            shares[task].append(together_ms / max(apart_ms[task][-1], 1e-9))
    return {task: (statistics.median(apart_ms[task]), statistics.median(shares[task])) for task in offers}


class _Contest:
    def __init__(self, database: Database, job: Job, offers: Offers) -> None:
        self._database, self._job, self._offers = database, job, offers
        plan = _stored_plan(database, job)
        assert plan is not None and job.device is not None
        merges = (*plan.merges, *(merge for listed in offers.values() for merge in listed))
        self.plan, self.now = replace(plan, merges=merges, merged_on=job.device.key), jobs.job_tasks(database, job.id)
        self._known = jobs.job_tasks(database, job.id, spare=True)

    def tasks_with(self, merged: Sequence[Task]) -> list[Task]:
        return self.plan.taking({task.workload for task in (*self.now, *merged)}).called(self._known)

    def fits(self, merged: Sequence[Task]) -> bool:
        try:
            check_bound(self.tasks_with(merged), self._job.device, self._job.settings.max_weights)
        except InputError:
            return False
        return True

    def time(
        self, merged: Sequence[Task], pipeline: Pipeline, local: Builders, seeded: bool
    ) -> dict[Task, tuple[float, float]]:
        """A board that cannot profile a model decides by the kernels' own timings."""
        call_all, folder = partial(pipeline.call_all, builders=local), self._job.folder / "final-run"
        without, together = (
            Selection(self._database, self._job, call_all, tasks=tasks) for tasks in (self.now, self.tasks_with(merged))
        )
        together.model = replace(together.model, plan=self.plan.to_json(), seeded=seeded)
        before, after = without.best(), together.best()
        bundles = {folder / "apart": before, folder / "merged": after}
        try:
            profiles, _ = profile_in_turn(list(bundles), together.write(bundles), sum_ms(before), pipeline)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        rounds_ms = [(self._by_call(before, first), self._by_call(after, second)) for first, second in profiles]
        offers = {task: self._offers[task] for task in merged}
        return compare_merges(self.plan, offers, rounds_ms or [(self._alone(before), self._alone(after))])

    def _calls(self, tasks: Iterable[Task]) -> Sequence[PlannedCall]:
        return self.plan.taking({task.workload for task in tasks}).calls

    def _by_call(self, tasks: Iterable[Task], profile_ms: Sequence[float]) -> CallTimes:
        return {call.outputs: ms for call, ms in zip(self._calls(tasks), profile_ms, strict=True)}

    def _alone(self, kernels: Mapping[Task, ChosenKernel]) -> CallTimes:
        alone_ms = {task.workload: kernel.latency_ms or 0 for task, kernel in kernels.items()}
        return {call.outputs: alone_ms[call.workload] for call in self._calls(kernels)}


def decide_merges(
    database: Database, job: Job, offers: Offers, pipeline: Pipeline, local: Builders, seeded: bool
) -> None:
    """Their defaults have been measured. `local` builders can read the job's folder."""
    contest = _Contest(database, job, offers)
    with database.reading() as connection:
        results = task_results(connection, job)
    if not all(results[task.workload].best for task in contest.now):
        return
    working = [task for task in offers if results[task.workload].best]
    timed = contest.time(working, pipeline, local, seeded) if working and contest.fits(working) else {}
    taken = [task for task, (_, share) in timed.items() if share < 1 - NOTABLE_GAIN]
    taken = taken if contest.fits(taken) else []
    jobs.set_tasks(database, job.id, contest.tasks_with(taken), contest.plan.to_json())
    saved_ms = sum(timed[task][0] * (1 - timed[task][1]) for task in taken)
    verb = "was" if len(taken) == 1 else "were"
    outcome = f"{len(taken)} {verb} faster, by {saved_ms:.3g} ms in all" if taken else "none was faster"
    ways = "1 way" if len(offers) == 1 else f"{len(offers)} ways"
    events.log_event(database, job.id, "note", f"Of {ways} to run several layers as one kernel, {outcome}.")
