"""Weights by URL: cached, resumed after a break, and checked before they count."""

import hashlib
import logging
import os
import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import requests

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.folders import cache_folder
from tunefarm.core.locks import holding

Progress = Callable[[int, int | None], None]
"""Takes the bytes so far, and the total if the server gave one."""

SizeCheck = Callable[[int, bytes, str], None]
"""Takes a file's size, its first bytes and its name, and raises InputError if it cannot be the right file."""

_TIMEOUT_S = 30
_CHUNK_BYTES = 1 << 16
_STALLS = 2
"""A broken download is taken up again until this many tries in a row have got no further."""


def download(link: str, check_size: SizeCheck, limit_bytes: int, progress: Progress | None = None) -> Path:
    """The cached copy of `URL` or `URL#sha256=DIGEST`."""
    url, _, fragment = link.partition("#")
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise InputError(f"--weights is not a valid URL: {error}.") from error
    # Passwords and signed queries stay out of messages, which are logged and stored.
    shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    if fragment and not re.fullmatch("sha256=[0-9a-fA-F]{64}", fragment):
        raise InputError(f"The checksum after {shown} must be written #sha256= and 64 hexadecimal digits.")
    folder = cache_folder() / "weights"
    path = folder / f"{hashlib.sha256(url.encode()).hexdigest()[:24]}.weights"
    transfer = _Transfer(url, shown, path, check_size, limit_bytes, progress)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with holding([path.with_suffix(".lock")]):
            transfer.complete(fragment.removeprefix("sha256=").lower())
    except OSError as error:
        raise TunefarmError(f"{shown} cannot be saved in {folder}: {error.strerror}.") from error
    return path


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _version(path: Path) -> str:
    """The server's ETag or date for the bytes in `path`, if it gave one."""
    note = Path(f"{path}.version")
    return note.read_text(encoding="utf-8") if path.exists() and note.exists() else ""


class _Transfer:
    def __init__(
        self, url: str, shown: str, path: Path, check_size: SizeCheck, limit_bytes: int, progress: Progress | None
    ) -> None:
        self.url, self.shown, self.path, self.part = url, shown, path, path.with_suffix(".part")
        self.check_size, self.limit_bytes, self.progress = check_size, limit_bytes, progress

    def complete(self, digest: str) -> None:
        if digest and self.path.exists() and sha256_of(self.path) == digest:
            return
        # Without a checksum, only the server can say whether the same URL still means the same weights.
        cached = self.path.exists() and not digest
        furthest, stalls = 0, 0
        while True:
            try:
                if self._fetch(cached):
                    self._accept(digest)
                return
            except ValueError as error:
                raise InputError(f"{self.shown} is not a valid URL, or redirects to one that is not.") from error
            except requests.RequestException as error:
                if cached and not self.part.exists():
                    self._warn_of_cached_copy(error)
                    return
                have = self.part.stat().st_size if self.part.exists() else 0
                furthest, stalls = max(furthest, have), 0 if have > furthest else stalls + 1
                if stalls == _STALLS:
                    raise TunefarmError(
                        f"{self.shown} cannot be downloaded ({type(error).__name__}). Run the command again to "
                        "go on, or download the file another way and give its path."
                    ) from error
            except InputError:
                self.part.unlink(missing_ok=True)
                raise

    def _warn_of_cached_copy(self, error: requests.RequestException) -> None:
        """With no handler set, logging prints it on standard error, from any command or program."""
        downloaded = datetime.fromtimestamp(self.path.stat().st_mtime)
        logging.getLogger("tunefarm").warning(
            f"warning: {self.shown} cannot be reached ({type(error).__name__}), so the copy downloaded on "
            f"{downloaded:%Y-%m-%d at %H:%M} is used, which may be out of date. "
            "End the URL with #sha256=DIGEST to name the very file."
        )

    def _fetch(self, cached: bool) -> bool:
        """Fills the partial file. False if the cached copy is still current."""
        headers, have = {"Accept-Encoding": "identity"}, 0
        if version := _version(self.part):
            # One byte is asked for again, so that the range is never empty.
            have = max(self.part.stat().st_size - 1, 0)
            headers |= {"Range": f"bytes={have}-", "If-Range": version}
        elif cached and (version := _version(self.path)):
            headers["If-None-Match" if version.startswith('"') else "If-Modified-Since"] = version
        with requests.get(self.url, headers=headers, stream=True, timeout=_TIMEOUT_S) as reply:
            if reply.status_code == 304 and cached:
                return False
            if reply.status_code >= 500:
                raise TunefarmError(f"{self.shown} answered {reply.status_code} {reply.reason}. Try again later.")
            resumed = reply.status_code == 206 and reply.headers.get("Content-Range", "").startswith(f"bytes {have}-")
            if reply.status_code != 200 and not resumed:
                raise InputError(f"{self.shown} answered {reply.status_code} {reply.reason}. Check the URL.")
            self._receive(reply, have if resumed else 0)
        return True

    def _receive(self, reply: requests.Response, have: int) -> None:
        length, etag = reply.headers.get("Content-Length", ""), reply.headers.get("ETag", "")
        total = have + int(length) if length.isdecimal() and "Content-Encoding" not in reply.headers else None
        version = etag if etag.startswith('"') else reply.headers.get("Last-Modified", "")
        with self.part.open("ab") as file:
            file.truncate(have)
            Path(f"{self.part}.version").write_text(version, encoding="utf-8")
            for chunk in reply.iter_content(_CHUNK_BYTES):
                if total is not None:
                    self.check_size(total, b"" if have else chunk, self.shown)
                have += file.write(chunk)
                if have > self.limit_bytes:
                    raise InputError(f"{self.shown} has more than the {self.limit_bytes:,} bytes that the model needs.")
                if self.progress:
                    self.progress(have, total)

    def _accept(self, digest: str) -> None:
        with self.part.open("rb") as file:
            self.check_size(self.part.stat().st_size, file.read(256), self.shown)
            os.fsync(file.fileno())
        if digest and (found := sha256_of(self.part)) != digest:
            raise InputError(f"{self.shown} has the SHA-256 {found}, not {digest}. It is another file, or damaged.")
        self.part.replace(self.path)
        Path(f"{self.part}.version").replace(f"{self.path}.version")
