"""The trials of a job: each task's default, the schedules suggested from elsewhere, and the search's own."""

from tunefarm.compiler.variants.space import space_for
from tunefarm.core.records import Job
from tunefarm.farm.tuning.monitor import Monitor
from tunefarm.farm.tuning.trial import Trials
from tunefarm.farm.tuning.weights import is_within
from tunefarm.search.search import Search
from tunefarm.store import events, history, jobs
from tunefarm.store.database import Database
from tunefarm.store.results import NOTABLE_GAIN
from tunefarm.store.status import job_status

_LOOKS_A_DOUBLING = 20


def measure_defaults(trials: Trials) -> None:
    """One that any job has verified is known. One that failed gets a new try whenever the job runs."""
    unknown = {task: default for task, default in trials.defaults.items() if task not in trials.defaults_ms}
    trials.seat_incumbents(unknown)
    trials.measure_given(unknown.items())


def measure_suggestions(trials: Trials) -> None:
    """Each as it is and as its task's space adapts it, unless that has had a trial."""
    database, job, device = trials.database, trials.job, trials.device
    suggested, unseen = history.suggested(database, job.id), []
    for task, cap_bytes in trials.caps.items():
        if not (given := [schedule for workload, schedule in suggested if workload == task.workload]):
            continue
        seen = {past.schedule_hash for past in history.past_trials(database, job, task.workload)}
        adapted = filter(None, map(space_for(task, device).adapt, given))
        fresh = {one.hash: one for one in (*given, *adapted) if one.hash not in seen}
        unseen += [(task, one) for one in fresh.values() if is_within(task, device, cap_bytes, one)]
    trials.seat_incumbents({task for task, _ in unseen})
    trials.measure_given(unseen)


class _Convergence:
    """Asks the job's status, so that the job stops by the very figure that its user sees."""

    def __init__(self, database: Database, job: Job) -> None:
        self._database, self._job = database, job
        self._reached, self._next_look = False, 0

    def is_reached(self, spent: int) -> bool:
        if self._job.settings.until_converged and not self._reached and spent >= self._next_look:
            self._next_look = spent + 1 + spent // _LOOKS_A_DOUBLING
            gain = job_status(self._database, self._job).expected_gain
            self._reached = gain is not None and gain < NOTABLE_GAIN
            if self._reached:
                message = f"The search has converged: another {spent:,} trials should gain about {gain:.1%}."
                events.log_event(self._database, self._job.id, "note", message)
        return self._reached


def spend_budget(trials: Trials, search: Search, monitor: Monitor) -> None:
    stopped: set[str] = set()
    convergence = _Convergence(trials.database, trials.job)

    def feed(room: int) -> int:
        started = 0 if monitor.out_of_time() or convergence.is_reached(search.spent) else trials.propose(search, room)
        for workload, progress in search.tasks.items():
            if workload not in stopped and (reason := progress.stop_reason(search.limits)):
                stopped.add(workload)
                jobs.stop_task(trials.database, trials.job.id, progress.task, reason)
        return started

    if search.spent < search.limits.trials and not monitor.out_of_time():
        trials.seat_incumbents(trials.caps)
    trials.pipeline.drain(feed)
