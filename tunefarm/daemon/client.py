"""A daemon's farm, from another machine. Every wait has a time-out, and every request is safe to repeat."""

import io
import json
import os
import secrets
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar
from urllib.parse import SplitResult, quote, urlsplit

import requests
from pydantic import TypeAdapter, ValidationError
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from tunefarm.boards.session.token import load_token
from tunefarm.core.address import Address
from tunefarm.core.config import farm_config
from tunefarm.core.errors import InputError, JobConflict, TunefarmError, UnknownJob
from tunefarm.core.model import ModelSpec
from tunefarm.core.records import ACTIVE_STATES, BoardStatus, Event, JobStatus
from tunefarm.core.steps import Steps, unwatched
from tunefarm.daemon import handshake
from tunefarm.daemon.answers import CALIBRATION_S, WARNINGS_HEADER, Health, TrialPage
from tunefarm.daemon.multipart import MultipartBody
from tunefarm.device.shared.settings import is_loopback
from tunefarm.report.plots.formats import FigureFormat

if TYPE_CHECKING:
    from tunefarm.daemon.farms import Progress
    from tunefarm.farm.jobs.options import ExportOptions, JobFile
    from tunefarm.farm.jobs.shared_history import SharedHistory
    from tunefarm.store.tidying import Pruning, Removal

T = TypeVar("T")
Uploads = list[tuple[str, tuple[str, bytes]]]

_ALL = 10**9
"""As `top`: a shared history is sent with only the trials that are wanted."""
_POLL_S = 1.0
_QUICK_S = (5, 30)
_SLOW_S = (60, 930)
"""For uploads, and requests that make the daemon load a model or draw. The first also limits a stall while sending."""
_CALIBRATING_S = (60, CALIBRATION_S + 30)
_RETRY = Retry(total=3, backoff_factor=0.3, allowed_methods=None, status_forcelist=(502, 504), raise_on_status=False)
_CALIBRATING = "The daemon is calibrating"
_ERRORS = {404: UnknownJob, 409: JobConflict}


class DaemonAway(TunefarmError):
    """The daemon did not answer, or cannot serve just now."""


def _job_path(job: str) -> str:
    if job in ("", ".", "..") or "/" in job:
        raise UnknownJob(f"There is no job {job!r}. `tunefarm status` lists them.")
    return f"/jobs/{quote(job, safe='', errors='replace')}"


def _parse_url(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query:
            return parts
    raise InputError(f"{url!r} is not a daemon's URL. Write it as http://HOST:8190.")


def _own_tokens() -> Iterator[str]:
    """The tokens that this user's daemon may have: the farm config's, then TUNEFARM_TOKEN or the user's own."""
    if path := farm_config().daemon.token_file:
        with suppress(InputError):
            yield handshake.read_token_file(path)
    yield load_token()


class RemoteFarm:
    patience_s: ClassVar[float] = sum(_QUICK_S)

    def __init__(self, url: str) -> None:
        parts = _parse_url(url)
        is_local = is_loopback(str(parts.hostname))
        self._url = parts.geturl().rstrip("/")
        self._plain_local_port = (parts.port or 80) if is_local and parts.scheme == "http" else None
        self._key: str | None = None
        self._turn = threading.Lock()
        """Requests take turns, since each may replace the session key."""
        self._session = requests.Session()
        self._session.trust_env = not is_local
        self._session.auth = self._sign
        self._session.mount(self._url, HTTPAdapter(max_retries=_RETRY))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def sign_in_link(self) -> str:
        return handshake.sign_in_link(self._url, self._ask(str, "POST", handshake.CODE_PATH))

    def session_key(self) -> str:
        """A bearer token that holds until the daemon stops."""
        self._key = self._key or self._shake_hands()
        return self._key

    def statuses(self) -> list[JobStatus]:
        return self._ask(list[JobStatus], "GET", "/jobs")

    def status(self, job: str) -> JobStatus:
        return self._ask(JobStatus, "GET", _job_path(job))

    def trials(self, job: str, all_kinds: bool = False) -> Iterator[Mapping[str, Any]]:
        def page(after_id: int) -> TrialPage:
            query = {"after_id": after_id, "limit": 2000, "all_kinds": all_kinds}
            return self._ask(TrialPage, "GET", f"{_job_path(job)}/trials", params=query)

        def rows(current: TrialPage) -> Iterator[Mapping[str, Any]]:
            yield from current.trials
            while current.next_after_id is not None:
                current = page(current.next_after_id)
                yield from current.trials

        # The first page is fetched now, so that an unknown job is refused before anything has been printed.
        return rows(page(0))

    def events(self, job: str | None = None, after_id: int = 0, last: int | None = None) -> list[Event]:
        return self._ask(list[Event], "GET", "/events", params={"job": job, "after_id": after_id, "last": last})

    def boards(self, tracker: Address | None = None) -> list[BoardStatus]:
        return self._ask(list[BoardStatus], "GET", "/boards")

    def figures(self, jobs: Sequence[str], file_format: FigureFormat) -> dict[str, bytes]:
        response = self._request("GET", "/figures", params={"job": list(jobs), "format": file_format}, timeout=_SLOW_S)
        return {f"{Path(name).stem}.{file_format}": content for name, content in self._unzip(response).items()}

    def report(self, job: str) -> bytes:
        return self._request("GET", f"{_job_path(job)}/report", timeout=_SLOW_S).content

    def pause(self, job: str) -> JobStatus:
        return self._ask(JobStatus, "POST", f"{_job_path(job)}/pause")

    def cancel(self, job: str) -> JobStatus:
        return self._ask(JobStatus, "POST", f"{_job_path(job)}/cancel")

    def resume(self, job: str, changes: Mapping[str, Any], retarget: bool = False) -> JobStatus:
        return self._ask(
            JobStatus, "POST", f"{_job_path(job)}/resume", json={"settings": changes, "retarget": retarget}
        )

    def remove(self, job: str) -> "Removal":
        from tunefarm.store.tidying import Removal

        return self._ask(Removal, "DELETE", _job_path(job), timeout=_SLOW_S)

    def prune(self, dry_run: bool = False) -> "Pruning":
        from tunefarm.store.tidying import Pruning

        return self._ask(Pruning, "POST", "/prune", params={"dry_run": dry_run}, timeout=_SLOW_S)

    def history(self, job: str, top: int | None = None) -> "SharedHistory":
        from tunefarm.farm.jobs.shared_history import decode_history

        response = self._request("GET", f"{_job_path(job)}/history", params={"top": top}, timeout=_SLOW_S)
        return decode_history(response.content, "The daemon's answer")

    def import_history(self, job: str, shared: "SharedHistory") -> JobStatus:
        options = {"params": {"top": _ALL}, "files": {"history": shared.encode()}, "timeout": _SLOW_S}
        return self._ask(JobStatus, "POST", f"{_job_path(job)}/history", **options)

    def submit(
        self,
        jobs: Sequence["JobFile"],
        shared: "SharedHistory | None" = None,
        progress: "Progress" = None,
        steps: Steps = unwatched,
    ) -> list[JobStatus]:
        return [self._submit(job, shared, progress, steps) for job in jobs]

    def attend(
        self, job: str, stop: threading.Event, on_progress: Callable[[], None], say: Callable[[str], None]
    ) -> None:
        away = False
        while not stop.is_set():
            try:
                on_progress()
                if self.status(job).state not in ACTIVE_STATES:
                    return
                away = False
            except DaemonAway as error:
                if not away:
                    say(f"{error} The job stays with the daemon. Waiting for it to answer.")
                away = True
            stop.wait(_POLL_S)

    def missing_daemon(self) -> None:
        return None

    def export(
        self, job: str, folder: Path, options: "ExportOptions", progress: "Progress" = None, steps: Steps = unwatched
    ) -> list[str]:
        from tunefarm.compiler.bundle import check_destination
        from tunefarm.daemon.unpacking import unpack
        from tunefarm.farm.jobs.options import BundleOptions

        check_destination(folder)
        query = options.model_dump(include=set(BundleOptions.model_fields))
        form = {"ends": json.dumps(options.ends())}
        files = self._weights_upload(job, options.weights, progress)
        path = f"{_job_path(job)}/bundle"
        if (options.weights or options.ends()) and self.status(job).precision == "int8":
            steps(_CALIBRATING, 0, 1)
        response = self._request("POST", path, params=query, data=form, files=files, timeout=_CALIBRATING_S)
        warnings = self._decode(list[str], response.headers.get(WARNINGS_HEADER, ""))
        unpack(response.content, folder)
        return warnings

    def metaschedule(self, job: str, folder: Path, top: int, weights: str | None, progress: "Progress" = None) -> None:
        from tunefarm.farm.jobs.interchange import check_empty, new_folder

        check_empty(folder)
        options = {
            "params": {"top": top},
            "files": self._weights_upload(job, weights, progress),
            "timeout": _CALIBRATING_S,
        }
        files = self._unzip(self._request("POST", f"{_job_path(job)}/metaschedule", **options))
        with new_folder(folder) as draft:
            for name, content in files.items():
                (draft / name).write_bytes(content)

    def _submit(self, job: "JobFile", shared: "SharedHistory | None", progress: "Progress", steps: Steps) -> JobStatus:
        with tempfile.TemporaryDirectory() as folder:
            model, parts = _job_parts(job, Path(folder), progress)
            if shared:
                Path(folder, "history.json").write_bytes(shared.encode())
                parts.append(("history", Path(folder, "history.json")))
            fields = job.model_dump(mode="json", exclude_unset=True, exclude={"weights", "samples"})
            body = MultipartBody({"job": json.dumps(fields | {**job.ends(), "model": model})}, parts)
            self._check_upload(len(body))
            if job.samples and job.precision == "int8":
                steps(_CALIBRATING, 0, 1)
            query = {"top": _ALL} if shared else {}
            timeout = _CALIBRATING_S if job.samples else _SLOW_S
            return self._ask(JobStatus, "POST", "/jobs", data=body, params=query, timeout=timeout)

    def _weights_upload(self, job: str, weights: str | None, progress: "Progress") -> Uploads:
        if not weights:
            return []
        with tempfile.TemporaryDirectory() as folder:
            return self._uploads([("weights", _weights_file(self.status(job).model, weights, Path(folder), progress))])

    def _unzip(self, response: requests.Response) -> dict[str, bytes]:
        """By file name."""
        try:
            with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
                return {Path(name).name: archive.read(name) for name in archive.namelist()}
        except zipfile.BadZipFile as error:
            raise self._not_a_daemon() from error

    def _uploads(self, paths: Sequence[tuple[str, Path]]) -> Uploads:
        try:
            self._check_upload(sum(path.stat().st_size for _, path in paths))
            return [(part, (path.name, path.read_bytes())) for part, path in paths]
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error

    def _check_upload(self, size_bytes: int) -> None:
        # However long the files took to gather, the daemon has then only just proved itself.
        self._key = None
        limit_mb = self._ask(Health, "GET", "/health").max_upload_mb
        if (size_mb := size_bytes / 2**20) > limit_mb:
            raise InputError(
                f"The upload has {size_mb:.1f} MB, and the daemon takes {limit_mb}. "
                "Raise daemon.max_upload_mb in its config."
            )

    def _shake_hands(self) -> str:
        """Gives the session key, once the daemon has proved that it holds one of this user's tokens."""
        for token in _own_tokens():
            nonce = secrets.token_hex(16)
            query = {"nonce": nonce, "proof": handshake.client_proof(token, nonce)}
            response = self._send("GET", handshake.HANDSHAKE_PATH, params=query)
            if response.status_code == 401:
                continue
            greeting = self._decode(handshake.Greeting, self._checked(response).content)
            proof = handshake.daemon_proof(token, nonce, greeting.session, greeting.uid)
            if not handshake.same_secret(greeting.proof, proof):
                raise self._not_a_daemon()
            self._refuse_a_relay(greeting.uid)
            return handshake.session_key(token, greeting.session)
        raise InputError(
            f"The token is missing or wrong for the daemon at {self._url}. Set TUNEFARM_TOKEN to the daemon's token."
        )

    def _refuse_a_relay(self, daemon_uid: int) -> None:
        """Another user of this machine could take the port, and pass the handshake on to the real daemon."""
        owners = handshake.port_owners(self._plain_local_port) if self._plain_local_port else set()
        if strangers := owners - {0, os.geteuid(), daemon_uid}:
            raise TunefarmError(
                f"Another user of this machine (uid {min(strangers)}) listens on the port of {self._url}, so nothing "
                "was sent. Give --server the address that the daemon printed, or start the daemon on another --port."
            )

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _ask(self, kind: type[T], method: str, path: str, **options: Any) -> T:
        return self._decode(kind, self._request(method, path, **options).content)

    def _decode(self, kind: type[T], text: str | bytes) -> T:
        try:
            return TypeAdapter(kind).validate_json(text)
        except ValidationError as error:
            raise self._not_a_daemon() from error

    def _not_a_daemon(self) -> TunefarmError:
        return TunefarmError(f"What answers at {self._url} is not a tunefarm daemon of this release. Check --server.")

    def _request(self, method: str, path: str, **options: Any) -> requests.Response:
        # The daemon acts on a key once, so a retry after a lost answer does nothing twice.
        headers = {"Idempotency-Key": secrets.token_hex(8)} if method != "GET" else {}
        if isinstance(body := options.get("data"), MultipartBody):
            headers["Content-Type"] = body.content_type
        with self._turn:
            self.session_key()
            response = self._send(method, path, headers=headers, **options)
            if response.status_code == 401:
                # The daemon has restarted.
                self._key = None
                self.session_key()
                response = self._send(method, path, headers=headers, **options)
        return self._checked(response)

    def _send(self, method: str, path: str, **options: Any) -> requests.Response:
        options = {"timeout": _QUICK_S, "allow_redirects": False, **options}
        try:
            return self._session.request(method, f"{self._url}/api/v1{path}", **options)
        except requests.exceptions.SSLError as error:
            raise TunefarmError(f"No secure connection to {self._url} could be made: {error}") from error
        except requests.RequestException as error:
            # Whoever answers next has to prove itself anew.
            self._key = None
            raise DaemonAway(f"No daemon answers at {self._url}. Is `tunefarm daemon` running there?") from error

    def _checked(self, response: requests.Response) -> requests.Response:
        status = response.status_code
        if status < 300:
            return response
        if status in (502, 504):
            raise DaemonAway(f"The proxy at {self._url} cannot reach the daemon.")
        detail = self._decode(dict[str, Any], response.content).get("detail")
        if not isinstance(detail, str) or detail == "Not Found":
            raise self._not_a_daemon()
        raise _ERRORS.get(status, InputError if status < 500 else DaemonAway if status == 503 else TunefarmError)(
            detail
        )


def _job_parts(job: "JobFile", folder: Path, progress: "Progress") -> tuple[str, list[tuple[str, Path]]]:
    """The model's name, and the files to upload, which it gathers in `folder`: weights from a URL too."""
    from tunefarm.farm.jobs.sample_folder import sample_files
    from tunefarm.models import keep_model

    samples = sample_files(job.samples, job.precision) if job.samples else []
    kept = keep_model(job.spec, folder / "model", progress=progress)
    named = {"model": kept.source, "weights": kept.weights}
    parts = [(part, path) for part, name in named.items() if name and (path := folder / "model" / name).is_file()]
    if samples:
        parts.append(("samples", _packed(samples, folder / "samples.zip")))
    return kept.source, parts


def _packed(pictures: Sequence[Path], path: Path) -> Path:
    """As one file, since the daemon's web framework keeps small parts in memory, and takes at most 1,000."""
    try:
        with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
            for picture in pictures:
                name = picture.name.encode(errors="replace").decode()
                if os.access(picture, os.R_OK):
                    archive.write(picture, name)
                else:
                    # The daemon then names it, and leaves it out.
                    archive.writestr(name, b"")
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be packed for the daemon: {error.strerror}.") from error
    return path


def _weights_file(model: str, weights: str, folder: Path, progress: "Progress") -> Path:
    from tunefarm.models import keep_model
    from tunefarm.models.darknet.catalog import BUILT_INS
    from tunefarm.models.options import is_download

    if weights.lower().endswith(".onnx"):
        # That gathers tensors that are stored beside the file.
        return folder / keep_model(ModelSpec(weights), folder).source
    if not is_download(weights):
        return Path(weights).expanduser()
    if model not in BUILT_INS:
        raise InputError(f"With --server, the weights of {model} must be a file on this machine. Download them first.")
    return folder / str(keep_model(ModelSpec(model, weights), folder, progress=progress).weights)
