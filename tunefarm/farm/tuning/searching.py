"""The trials of a job: each task's default, the schedules suggested from elsewhere, and the search's own."""

from tunefarm.core.records import Job, TrialKind
from tunefarm.farm.tuning.monitor import Monitor
from tunefarm.farm.tuning.trial import Trials
from tunefarm.store import events, history, jobs
from tunefarm.store.database import Database
from tunefarm.store.results import NOTABLE_GAIN
from tunefarm.store.status import job_status
from tunefarm.store.trials import allow_retry

_LOOKS_A_DOUBLING = 20


def measure_defaults(trials: Trials) -> None:
    """One that any job has verified is known. One that failed gets a new try whenever the job runs."""
    restored = trials.restored
    unknown = [task for task in restored.caps if task.workload not in restored.defaults_ms]
    trials.seat_incumbents(unknown)
    for task in unknown:
        default = restored.defaults[task.workload]
        allow_retry(trials.database, trials.job.id, task.workload, default)
        trials.start_outside_budget(task, default, TrialKind.DEFAULT)
    trials.pipeline.drain()


def measure_suggestions(trials: Trials) -> None:
    unseen = {}
    for workload, suggested in history.suggested(trials.database, trials.job.id):
        if not (progress := trials.search.tasks.get(workload)):
            continue
        for schedule in filter(None, (suggested, progress.space.adapt(suggested))):
            if schedule.hash not in progress.seen and progress.allows(schedule):
                unseen[workload, schedule.hash] = progress.task, schedule
    trials.seat_incumbents({task for task, _ in unseen.values()})
    for task, schedule in unseen.values():
        trials.start_outside_budget(task, schedule, TrialKind.RECHECK)
    trials.pipeline.drain()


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


def spend_budget(trials: Trials, monitor: Monitor) -> None:
    search = trials.search
    stopped: set[str] = set()
    convergence = _Convergence(trials.database, trials.job)

    def feed(room: int) -> int:
        started = 0 if monitor.out_of_time() or convergence.is_reached(search.spent) else trials.propose(room)
        for workload, progress in search.tasks.items():
            if workload not in stopped and (reason := progress.stop_reason(search.limits)):
                stopped.add(workload)
                jobs.stop_task(trials.database, trials.job.id, progress.task, reason)
        return started

    if search.spent < search.limits.trials and not monitor.out_of_time():
        trials.seat_incumbents(trials.restored.caps)
    trials.pipeline.drain(feed)
