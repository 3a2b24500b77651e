"""The process in which the daemon runs one job: `python -m tunefarm.daemon.job_process RESULTS JOB_ID`."""

import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from tunefarm.core.errors import HostFault, JobConflict, TunefarmError
from tunefarm.store.database import Database
from tunefarm.store.jobs import find_job

# Any other status but 0 is a crash, which is worth another try.
HOST_FAULT = 75
CANNOT_GO_ON = 76


def main(results: str, job_id: str) -> int:
    from tunefarm.farm.jobs.driver import drive

    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        with Database(Path(results)) as database:
            drive(database, find_job(database, job_id), stop=stop)
    except JobConflict:
        return 0
    except TunefarmError as error:
        # The log shares the full disk. Unbuffered, since a flush that fails at exit would replace the status.
        with suppress(OSError):
            os.write(sys.stderr.fileno(), f"{' '.join(str(error).split())}\n".encode(errors="replace"))
        return HOST_FAULT if isinstance(error, HostFault) else CANNOT_GO_ON
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
