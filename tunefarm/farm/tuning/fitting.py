"""Which of a job's measured kernels fit the bound on its weights together."""

import math
import statistics
from collections.abc import Iterator, Mapping

from tunefarm.compiler.variants.space import space_for
from tunefarm.core.records import Job, Standing
from tunefarm.core.tuning import Task
from tunefarm.farm.tuning.weights import Option, WeightBound, estimated_options, schedule_bytes, weight_bytes
from tunefarm.store import history, standings
from tunefarm.store.database import Database
from tunefarm.store.kernels import kept_code

_DEEPEST = 2000
_UNVERIFIED_MS = 1e7
"""More than any model takes, so a task gives up its verified kernels only where nothing else fits."""


def _measured(task: Task, standing: Standing, size_bytes: int) -> Option:
    return Option(standing.schedule, size_bytes, task.calls * standing.latency_ms, standing)


class Fitting:
    def __init__(self, database: Database, job: Job, bound: WeightBound) -> None:
        assert job.device is not None
        self._database, self._job, self._device, self.bound = database, job, job.device, bound

    def option(self, task: Task, standing: Standing) -> Option | None:
        """None for a trial that has neither its code nor loops to build that from."""
        return self._as_kept(task, standing) or self._as_built(task, standing)

    def _as_kept(self, task: Task, standing: Standing) -> Option | None:
        code = kept_code(self._database, standing.trial_id)
        return _measured(task, standing, weight_bytes(task, code.packings)) if code else None

    def _as_built(self, task: Task, standing: Standing) -> Option | None:
        if not space_for(task, self._device).applies(standing.schedule):
            return None
        return _measured(task, standing, schedule_bytes(task, standing.schedule, self._device))

    def measured(self, task: Task) -> Iterator[Option]:
        """In the order of their first timings, which all had the same chance of luck."""
        tried = history.past_trials(self._database, self._job, task.workload)
        first_ms = {past.schedule_hash: past.latency_ms for past in tried if past.latency_ms}
        with self._database.reading() as connection:
            ranked = standings.by_trust(connection, self._job, task.workload, _DEEPEST)
            default = standings.default(connection, self._job, task.workload)
        ranked += [default] if default and default not in ranked else []
        ranked.sort(key=lambda one: first_ms.get(one.schedule.hash, one.latency_ms))
        return filter(None, (self._as_built(task, one) or self._as_kept(task, one) for one in ranked))

    def firsts(self, bests: Mapping[Task, Standing | None]) -> dict[Task, Option]:
        """The plan that there would be with no bound."""
        return {
            task: (best and self.option(task, best)) or estimated_options(task, self._device)[0]
            for task, best in bests.items()
        }

    def fits(self, plan: Mapping[Task, Option]) -> bool:
        return self.bound.spare_bytes(one.size_bytes for one in plan.values()) >= 0

    def fastest(self, firsts: Mapping[Task, Option]) -> dict[Task, Option]:
        if self.fits(firsts):
            return dict(firsts)
        rates = [
            one.cost / estimated_options(task, self._device)[0].cost for task, one in firsts.items() if one.standing
        ]
        ms_a_cycle = statistics.median(rates) if rates else 1
        return self.bound.fastest({task: self._options(task, first, ms_a_cycle) for task, first in firsts.items()})

    def _options(self, task: Task, first: Option, ms_a_cycle: float) -> list[Option]:
        """`first`, the finalists, and the others that are smaller than all that seemed faster. Untried ones come last.

        So a lucky first timing cannot win against a finalist that it was passed over for.
        """
        with self._database.reading() as connection:
            finalists = standings.finalists(connection, self._job, task.workload, _DEEPEST)
        tried = {past.schedule_hash for past in history.past_trials(self._database, self._job, task.workload)}
        untried = [
            one._replace(cost=one.cost * ms_a_cycle + _UNVERIFIED_MS * bool(first.standing))
            for one in estimated_options(task, self._device)
            if one.schedule.hash not in tried
        ]
        found, least_bytes = [], math.inf
        for one in (*self.measured(task), *untried):
            if one.size_bytes < least_bytes or one.standing in finalists:
                found.append(one)
            least_bytes = min(least_bytes, one.size_bytes)
        first = first if first.standing else first._replace(cost=first.cost * ms_a_cycle)
        return [first, *(one for one in found if one.size_bytes != first.size_bytes)]
