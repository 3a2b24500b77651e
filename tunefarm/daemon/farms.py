"""A results folder's jobs by name. `RemoteFarm` has the same methods, for a folder behind a daemon."""

import importlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tunefarm.core.address import Address
from tunefarm.core.records import BoardStatus, Event, JobStatus, TrialKind
from tunefarm.core.steps import Steps, unwatched
from tunefarm.daemon.presence import daemon_runs
from tunefarm.report.plots.formats import FigureFormat
from tunefarm.store.database import Database
from tunefarm.store.devices import list_boards
from tunefarm.store.events import list_events
from tunefarm.store.jobs import find_job, list_jobs
from tunefarm.store.receipts import Receipt
from tunefarm.store.status import job_status
from tunefarm.store.tidying import Pruning, Removal, prune, remove_job
from tunefarm.store.trials import all_trials

if TYPE_CHECKING:
    from tunefarm.farm.jobs.options import ExportOptions, JobFile
    from tunefarm.farm.jobs.shared_history import SharedHistory

Progress = Callable[[int, int | None], None] | None
"""Is told how many bytes of a download of weights have come, and of how many."""


def trial_kinds(all_kinds: bool) -> tuple[TrialKind, ...]:
    return tuple(TrialKind) if all_kinds else (TrialKind.SEARCH,)


@dataclass(frozen=True)
class LocalFarm:
    """A results folder. Each method imports what only it needs, so that `status` does not wait for that."""

    patience_s: ClassVar[float] = 1.2
    """How long Ctrl-C waits for a pause."""
    database: Database
    attended: bool = False
    """The caller will attend the jobs that it queues, so a daemon leaves them alone for a few seconds."""
    receipt: Receipt | None = None
    """Of the API request that this farm serves. It is stored with the change that the request makes."""

    def __post_init__(self) -> None:
        if self.attended:
            # This import is slow, and would use up those seconds.
            importlib.import_module("tunefarm.farm.jobs.driver")

    def statuses(self) -> list[JobStatus]:
        return [job_status(self.database, job) for job in list_jobs(self.database)]

    def status(self, job: str) -> JobStatus:
        return job_status(self.database, find_job(self.database, job))

    def trials(self, job: str, all_kinds: bool = False) -> Iterator[Mapping[str, Any]]:
        return all_trials(self.database, find_job(self.database, job).id, trial_kinds(all_kinds))

    def events(self, job: str | None = None, after_id: int = 0, last: int | None = None) -> list[Event]:
        job_id = None if job is None else find_job(self.database, job).id
        return list_events(self.database, job_id, after_id, last)

    def boards(self, tracker: Address | None = None) -> list[BoardStatus]:
        """With `tracker`, their states are the present ones even if no daemon watches them."""
        from tunefarm.daemon.board_states import true_states

        return list_boards(self.database, true_states(self.database, [tracker]) if tracker else {})

    def figures(self, jobs: Sequence[str], file_format: FigureFormat) -> dict[str, bytes]:
        from tunefarm.report.data.results import Results
        from tunefarm.report.plots.figures import figure_files

        return figure_files([Results(self.database.folder).job(job) for job in jobs], file_format)

    def report(self, job: str) -> bytes:
        from tunefarm.report.data.results import Results
        from tunefarm.report.pages.render import report_page

        return report_page(Results(self.database.folder).job(job)).encode()

    def pause(self, job: str) -> JobStatus:
        from tunefarm.farm.jobs import control

        control.pause(self.database, find_job(self.database, job), self.receipt)
        return self.status(job)

    def cancel(self, job: str) -> JobStatus:
        from tunefarm.farm.jobs import control

        control.cancel(self.database, find_job(self.database, job), self.receipt)
        return self.status(job)

    def resume(self, job: str, changes: Mapping[str, Any], retarget: bool = False) -> JobStatus:
        from tunefarm.farm.jobs import control

        control.resume(self.database, find_job(self.database, job), changes, retarget, self.attended, (), self.receipt)
        return self.status(job)

    def submit(
        self,
        jobs: Sequence["JobFile"],
        shared: "SharedHistory | None" = None,
        progress: Progress = None,
        steps: Steps = unwatched,
    ) -> list[JobStatus]:
        """Queues new jobs, which measure the `shared` trials first."""
        from tunefarm.farm.jobs.job_file import settle
        from tunefarm.farm.jobs.submit import checked_name, create_job

        settled = [(settle(job), job.spec, job) for job in jobs]
        for name in filter(None, (job.name for job in jobs)):
            checked_name(self.database, name, "")
        made = [
            create_job(
                self.database,
                spec,
                settings,
                job.name,
                progress,
                self.attended,
                job.samples,
                shared,
                self.receipt,
                steps,
            )
            for settings, spec, job in settled
        ]
        return [job_status(self.database, job) for job in made]

    def import_history(self, job: str, shared: "SharedHistory") -> JobStatus:
        """Queues the job to measure these trials, outside its budget."""
        from tunefarm.farm.jobs import control
        from tunefarm.farm.jobs.interchange import suggestions_for

        found = find_job(self.database, job)
        suggestions = suggestions_for(self.database, found, shared)
        control.resume(self.database, found, {}, False, self.attended, suggestions, self.receipt)
        return self.status(job)

    def attend(
        self, job: str, stop: threading.Event, on_progress: Callable[[], None], say: Callable[[str], None]
    ) -> None:
        """Sees that a queued job runs, and returns when it has ended or `stop` is set."""
        from tunefarm.farm.jobs.driver import drive

        drive(self.database, find_job(self.database, job), stop=stop, on_progress=on_progress)

    def missing_daemon(self) -> str | None:
        """A note if nothing will start a queued job that is not attended."""
        if daemon_runs(self.database.folder):
            return None
        return f"No daemon is running on {self.database.folder}. The job starts when `tunefarm daemon` does."

    def export(
        self, job: str, folder: Path, options: "ExportOptions", progress: Progress = None, steps: Steps = unwatched
    ) -> list[str]:
        """Writes the job's bundle, and gives the warnings."""
        from tunefarm.farm.jobs.export import export_job

        return export_job(self.database, find_job(self.database, job), folder, options, progress, steps)

    def metaschedule(self, job: str, folder: Path, top: int, weights: str | None, progress: Progress = None) -> None:
        from tunefarm.farm.jobs.interchange import export_history

        export_history(self.database, find_job(self.database, job), folder, top, weights, progress)

    def remove(self, job: str) -> Removal:
        return remove_job(self.database, find_job(self.database, job))

    def prune(self, dry_run: bool = False) -> Pruning:
        return prune(self.database, dry_run)

    def history(self, job: str, top: int | None = None) -> "SharedHistory":
        from tunefarm.farm.jobs.shared_history import history_of

        return history_of(self.database, find_job(self.database, job), top)
