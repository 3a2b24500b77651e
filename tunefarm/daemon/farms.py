"""A farm's jobs by name, alike whether its results folder is here or behind a daemon."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tunefarm.core.records import BoardStatus, Event, JobStatus, TrialKind
from tunefarm.report.plots.formats import FigureFormat
from tunefarm.store.database import Database
from tunefarm.store.devices import list_boards
from tunefarm.store.events import list_events
from tunefarm.store.jobs import find_job, list_jobs
from tunefarm.store.receipts import Receipt
from tunefarm.store.status import job_status
from tunefarm.store.trials import all_trials

if TYPE_CHECKING:
    from tunefarm.farm.jobs.shared_history import SharedHistory
    from tunefarm.store.tidying import Pruning, Removal


class Farm(Protocol):
    def statuses(self) -> list[JobStatus]: ...

    def status(self, job: str) -> JobStatus: ...

    def trials(self, job: str, all_kinds: bool = False) -> Iterator[Mapping[str, Any]]: ...

    def events(self, job: str | None = None, after_id: int = 0, last: int | None = None) -> list[Event]: ...

    def boards(self) -> list[BoardStatus]: ...

    def figures(self, jobs: Sequence[str], file_format: FigureFormat) -> dict[str, bytes]:
        """By file name."""

    def report(self, job: str) -> bytes: ...

    def pause(self, job: str) -> JobStatus: ...

    def cancel(self, job: str) -> JobStatus: ...

    def resume(self, job: str, changes: Mapping[str, Any], retarget: bool = False) -> JobStatus:
        """Queues the job for a daemon."""

    def remove(self, job: str) -> "Removal": ...

    def prune(self, dry_run: bool = False) -> "Pruning": ...

    def history(self, job: str, top: int | None = None) -> "SharedHistory": ...


def trial_kinds(all_kinds: bool) -> tuple[TrialKind, ...]:
    return tuple(TrialKind) if all_kinds else (TrialKind.SEARCH,)


class LocalFarm:
    """`farm.control` and `report` are imported where they are used, so that `status` does not wait for them."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def statuses(self) -> list[JobStatus]:
        return [job_status(self.database, job) for job in list_jobs(self.database)]

    def status(self, job: str) -> JobStatus:
        return job_status(self.database, find_job(self.database, job))

    def trials(self, job: str, all_kinds: bool = False) -> Iterator[Mapping[str, Any]]:
        return all_trials(self.database, find_job(self.database, job).id, trial_kinds(all_kinds))

    def events(self, job: str | None = None, after_id: int = 0, last: int | None = None) -> list[Event]:
        job_id = None if job is None else find_job(self.database, job).id
        return list_events(self.database, job_id, after_id, last)

    def boards(self) -> list[BoardStatus]:
        return list_boards(self.database)

    def figures(self, jobs: Sequence[str], file_format: FigureFormat) -> dict[str, bytes]:
        from tunefarm.report.data.results import Results
        from tunefarm.report.plots.figures import figure_files

        return figure_files([Results(self.database.folder).job(job) for job in jobs], file_format)

    def report(self, job: str) -> bytes:
        from tunefarm.report.data.results import Results
        from tunefarm.report.pages.render import report_page

        return report_page(Results(self.database.folder).job(job)).encode()

    def pause(self, job: str, receipt: Receipt | None = None) -> JobStatus:
        from tunefarm.farm.jobs import control

        control.pause(self.database, find_job(self.database, job), receipt)
        return self.status(job)

    def cancel(self, job: str, receipt: Receipt | None = None) -> JobStatus:
        from tunefarm.farm.jobs import control

        control.cancel(self.database, find_job(self.database, job), receipt)
        return self.status(job)

    def resume(
        self, job: str, changes: Mapping[str, Any], retarget: bool = False, receipt: Receipt | None = None
    ) -> JobStatus:
        from tunefarm.farm.jobs import control
        from tunefarm.farm.jobs.job_file import settle_changes

        found = find_job(self.database, job)
        control.resume(self.database, found, settle_changes(found.settings, changes), retarget, receipt=receipt)
        return self.status(job)

    def remove(self, job: str) -> "Removal":
        from tunefarm.store.tidying import remove_job

        return remove_job(self.database, find_job(self.database, job))

    def prune(self, dry_run: bool = False) -> "Pruning":
        from tunefarm.store.tidying import prune

        return prune(self.database, dry_run)

    def history(self, job: str, top: int | None = None) -> "SharedHistory":
        from tunefarm.farm.jobs.shared_history import history_of

        return history_of(self.database, find_job(self.database, job), top)
