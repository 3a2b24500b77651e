"""Jobs' folders: making one, and telling tunefarm's files in it from whatever a user has put there."""

import fcntl
import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tunefarm.core.errors import StoreUnavailable
from tunefarm.core.folders import file_stem
from tunefarm.core.locks import is_held
from tunefarm.core.records import CALIBRATION_FILE, SAMPLES_FILE
from tunefarm.store.database import Database
from tunefarm.store.ownership import OWNER_LOCK

_MARK = ".submitting"
"""Lies in a folder until its job is stored, locked by the submit. It names the folder, so a copy of it is no mark."""
_SCRATCH = ("final-run", "reserve", ".linking", ".selftest", _MARK)
_BESIDE_THE_MODEL = (SAMPLES_FILE, CALIBRATION_FILE, "selftest.safetensors", "job.log", OWNER_LOCK)


def scratch_files(folder: Path) -> list[Path]:
    """What a killed process leaves in a job's folder."""
    return [folder / name for name in _SCRATCH if (folder / name).exists()]


def own_files(folder: Path, source: str, weights: str | None) -> list[Path]:
    """All that tunefarm has put in the folder of a job on this model."""
    if folder.parent.name != "jobs":
        return []
    paths = [folder / name for name in (source, weights, *_BESIDE_THE_MODEL) if name]
    return [*(path for path in paths if path.parent == folder and path.is_file()), *scratch_files(folder)]


def abandoned_files(folder: Path) -> list[Path]:
    """What a killed submit has left in a folder that no job has. Any other folder is somebody else's."""
    with suppress(OSError, ValueError, TypeError):
        name, source = json.loads((folder / _MARK).read_bytes())
        if name == folder.name and not is_held(folder / _MARK):
            return own_files(folder, source, f"{Path(source).stem}.weights")
    return []


@contextmanager
def new_job_folder(database: Database, name: str, source: str) -> Iterator[Path]:
    """A folder for the model `source`, which stays only if the block ends well. The block must store the job."""
    folder = database.folder / "jobs" / f"{file_stem(name)[:40]}-{secrets.token_hex(4)}"
    try:
        folder.mkdir(mode=0o700, parents=True)
        try:
            with (folder / _MARK).open("wb", buffering=0) as mark:
                fcntl.flock(mark, fcntl.LOCK_EX)
                mark.write(json.dumps([folder.name, Path(source).name]).encode())
                yield folder
                (folder / _MARK).unlink()
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    except OSError as error:
        raise StoreUnavailable(f"The model cannot be copied to {folder}: {error.strerror}.") from error
