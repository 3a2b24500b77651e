"""Driving one job from wherever it stands to its end."""

import errno
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tunefarm.core.errors import HostFault, StoreUnavailable, TunefarmError
from tunefarm.core.records import Job, JobState
from tunefarm.farm.tuning.loop import Parts, tune
from tunefarm.farm.tuning.monitor import Interrupted
from tunefarm.store import jobs
from tunefarm.store.database import Database
from tunefarm.store.ownership import owning

_RESERVE_BYTES = 1 << 20
_PAUSE_PATIENCE_S = 60
_HOST_REMEDY = "The job is paused, and no kernel is blamed. Mend that, then resume it; its events have the traceback."


def drive(
    database: Database,
    job: Job,
    *,
    stop: threading.Event,
    on_progress: Callable[[], None] = lambda: None,
    parts: Parts | None = None,
) -> JobState:
    """Returns the state that it leaves the job in: queued if `stop` ended it. A HostFault pauses it, and is raised."""
    with owning(job), _pausing_on_host_fault(database, job, stop):
        if jobs.set_state(database, job.id, JobState.RUNNING):
            try:
                tune(database, jobs.find_job(database, job.id), stop, on_progress, parts or Parts())
            except Interrupted:
                jobs.set_state(database, job.id, JobState.QUEUED, "Its process was stopped.")
            except HostFault:
                raise
            except TunefarmError as error:
                jobs.set_state(database, job.id, JobState.FAILED, str(error))
            else:
                jobs.set_state(database, job.id, JobState.DONE)
        return jobs.job_state(database, job.id)


@contextmanager
def _pausing_on_host_fault(database: Database, job: Job, stop: threading.Event) -> Iterator[None]:
    # Giving this file up leaves a full disk with room to record why the job stopped.
    reserve = job.folder / "reserve"
    with suppress(OSError):
        reserve.write_bytes(bytes(_RESERVE_BYTES))
    try:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StoreUnavailable("The disk is full. Free some space, then resume the job.") from error
            raise HostFault(f"{error.filename or 'A file'} failed: {error.strerror or error}") from error
        except MemoryError as error:
            raise HostFault("The job's process ran out of memory") from error
        finally:
            reserve.unlink(missing_ok=True)
    except HostFault as error:
        trace = "".join(traceback.format_exception(error))
        if not isinstance(error, StoreUnavailable):
            error.args = (f"{str(error).rstrip('.')}. {_HOST_REMEDY}",)
        deadline = time.monotonic() + _PAUSE_PATIENCE_S
        while time.monotonic() < deadline:
            with suppress(StoreUnavailable):
                jobs.set_state(database, job.id, JobState.PAUSED, str(error), details=trace)
                break
            if stop.wait(1):
                break
        raise
