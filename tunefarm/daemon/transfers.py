"""Models that come in through the API, and bundles that go out. Their heavy work runs in a process of its own."""

from __future__ import annotations

import errno
import itertools
import json
import re
import shutil
import tempfile
import threading
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

from tunefarm.core.config import check
from tunefarm.core.errors import InputError, StoreUnavailable, TunefarmError
from tunefarm.core.folders import file_stem
from tunefarm.core.records import Job, JobStatus
from tunefarm.core.settings import JobSettings
from tunefarm.daemon.answers import CALIBRATION_S
from tunefarm.daemon.farms import LocalFarm
from tunefarm.farm.builders.local import BuilderCrashed, BuilderStarved, BuildTimeout, LocalBuilders
from tunefarm.farm.jobs.job_file import job_defaults
from tunefarm.farm.jobs.options import BundleOptions, EndsOptions, ExportOptions, JobFile
from tunefarm.farm.jobs.shared_history import SharedHistory
from tunefarm.models.darknet.catalog import BUILT_INS
from tunefarm.store.database import Database
from tunefarm.store.receipts import Receipt

if TYPE_CHECKING:
    from fastapi import UploadFile

T = TypeVar("T")

_FOLDER = ".transfers"
_TIMEOUT_S = 900
_STALE_S = 86400
_MODEL_FILE = re.compile(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]*\.(cfg|onnx)", re.IGNORECASE)
_LONGEST_NAME_BYTES = 200
_LONGEST_SAMPLE_NAME = 60


def check_builders(builders: object) -> None:
    """Dask exchanges pickles, so whoever picks the scheduler can run code on this host."""
    builders = check(JobSettings, {"builders": builders}, "The job cannot be used").builders
    if isinstance(builders, str) and builders != job_defaults().get("builders"):
        raise InputError(
            "builders: through the API, a job can use only the Dask scheduler in the daemon's [job] table."
        )


def remove_stale(results: Path, age_s: float = _STALE_S) -> None:
    for folder in (results / _FOLDER).glob("*"):
        with suppress(FileNotFoundError):
            if time.time() - folder.stat().st_mtime >= age_s:
                shutil.rmtree(folder, ignore_errors=True)


def _save(content: IO[bytes], path: Path) -> str:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        shutil.copyfileobj(content, file)
    return str(path)


def _save_weights(upload: UploadFile | None, folder: Path) -> str | None:
    suffix = ".onnx" if upload and (upload.filename or "").lower().endswith(".onnx") else ".weights"
    return _save(upload.file, folder / "weights" / f"uploaded{suffix}") if upload else None


def _sample_path(folder: Path, stated_name: str) -> Path:
    """A new one, under as much of the picture's own name as is safe."""
    name = re.sub(r"[^\w .()-]|^\.*$", "_", stated_name.rpartition("/")[2][-_LONGEST_SAMPLE_NAME:])
    paths = (folder / (f"{number}-{name}" if number else name) for number in itertools.count())
    return folder / name if name.startswith(".") else next(path for path in paths if not path.exists())


def _unpack_samples(upload: UploadFile, folder: Path, most_bytes: int) -> int:
    """Gives the bytes that they take."""
    try:
        with zipfile.ZipFile(upload.file) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
            if (size_bytes := sum(entry.file_size for entry in entries)) > most_bytes:
                raise InputError("samples: unpacked, they are over this daemon's limit (daemon.max_upload_mb).")
            for entry in entries:
                with archive.open(entry) as content:
                    _save(content, _sample_path(folder, entry.filename))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"samples: {upload.filename} cannot be unpacked ({error}). Pack it again.") from error
    return size_bytes


def _save_samples(uploads: Sequence[UploadFile], folder: Path, most_bytes: int) -> str | None:
    if not uploads:
        return None
    folder.mkdir()
    for upload in uploads:
        if (upload.filename or "").lower().endswith(".zip"):
            most_bytes -= _unpack_samples(upload, folder, most_bytes)
        else:
            _save(upload.file, _sample_path(folder, upload.filename or ""))
    return str(folder)


def _fields(part: str, text: str) -> dict[str, Any]:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{part}: it is not valid JSON: {error}.") from error
    if not isinstance(values, dict):
        raise InputError(f"{part}: it must be a JSON object, with the fields of a job file.")
    if isinstance(values.get("names"), str) and values["names"] != "coco":
        raise InputError("names: the daemon takes no path. Give the names themselves, as a list.")
    return values


def _job_file(
    text: str, model: UploadFile | None, weights: UploadFile | None, samples: str | None, folder: Path
) -> JobFile:
    values = _fields("job", text)
    if values.get("weights") is not None:
        raise InputError("weights: the daemon takes no path or URL. Upload the file as the part named weights.")
    if values.get("samples") is not None:
        raise InputError("samples: the daemon takes no path. Upload each picture as a part named samples.")
    check_builders(values.get("builders"))
    if model:
        name = model.filename or ""
        if not _MODEL_FILE.fullmatch(name) or len(name.encode()) > _LONGEST_NAME_BYTES:
            raise InputError(f"model: the upload's name, {name!r}, must be a plain NAME.cfg or NAME.onnx.")
        values["model"] = _save(model.file, folder / "model" / name)
    elif values.get("model") not in list(BUILT_INS):
        raise InputError(f"model: upload a .cfg or .onnx file, or name a built-in model: {', '.join(BUILT_INS)}.")
    return check(JobFile, {**values, "weights": _save_weights(weights, folder), "samples": samples}, "job")


def _on_farm(results: Path, receipt: Receipt | None, work: Callable[..., T], *arguments: Any) -> T:
    with Database(results) as database:
        return work(LocalFarm(database, receipt=receipt), *arguments)


def _archive(farm: LocalFarm, job: str, path: Path, options: ExportOptions) -> list[str]:
    from tunefarm.compiler.bundle import archive

    warnings = farm.export(job, path.parent / "bundle", options)
    archive(path.parent / "bundle", path)
    return warnings


class Transfers:
    def __init__(self, results: Path, max_upload_mb: int) -> None:
        self._results = results
        self._most_bytes = max_upload_mb << 20
        self._turns = threading.Semaphore(2)

    def submit(
        self,
        job: str,
        model: UploadFile | None,
        weights: UploadFile | None,
        samples: Sequence[UploadFile],
        shared: SharedHistory | None,
        receipt: Receipt | None,
    ) -> JobStatus:
        with self._scratch() as folder:
            saved = _save_samples(samples, folder / "samples", self._most_bytes)
            stated = _job_file(job, model, weights, saved, folder)
            (status,) = self._apart(LocalFarm.submit, [stated], shared, receipt=receipt, calibrates=bool(saved))
        shutil.rmtree(folder)
        return status

    def export(self, job: Job, query: BundleOptions, weights: UploadFile | None, ends: str) -> tuple[Path, list[str]]:
        """The archive, whose folder is the caller's to remove, and the export's warnings."""
        stated = check(EndsOptions, _fields("ends", ends), "ends")
        with self._scratch() as folder:
            options = ExportOptions(**dict(query), **dict(stated), weights=_save_weights(weights, folder))
            path = folder / f"{file_stem(job.name)}.tar.gz"
            return path, self._apart(_archive, str(job.id), path, options, calibrates=job.settings.precision == "int8")

    def metaschedule(self, job: Job, weights: UploadFile | None, top: int) -> Path:
        """The archive, whose folder is the caller's to remove."""
        with self._scratch() as folder:
            history = folder / "history"
            arguments = str(job.id), history, top, _save_weights(weights, folder)
            self._apart(LocalFarm.metaschedule, *arguments, calibrates=job.settings.precision == "int8")
            return Path(shutil.make_archive(str(history), "zip", history))

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """A folder that is removed if the work fails."""
        folder = None
        try:
            (self._results / _FOLDER).mkdir(exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=self._results / _FOLDER))
            yield folder
        except BaseException as error:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StoreUnavailable("The daemon's disk is full. Free some space, then try again.") from error
            if isinstance(error, TunefarmError):
                # Users know their files by name, not by where the daemon put them.
                error.args = (re.sub(rf"{re.escape(str(folder))}/(\w+/)?", "", str(error)),)
            raise

    def _apart(self, work: Callable[..., T], *arguments: Any, calibrates: bool, receipt: Receipt | None = None) -> T:
        with self._turns, LocalBuilders(1, CALIBRATION_S if calibrates else _TIMEOUT_S, prepare=tuple) as process:
            try:
                return process.submit(_on_farm, self._results, receipt, work, *arguments).result()
            except (BuilderCrashed, BuilderStarved, BuildTimeout) as error:
                raise TunefarmError(f"The daemon could not work through this model. {error}") from error
