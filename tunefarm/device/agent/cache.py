"""Files kept by their SHA-256 from one lease to the next, within bounds."""

import fcntl
import hashlib
import os
import re
import shutil
import tempfile
from collections import OrderedDict
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable, Container, Dict, Iterator, List, Sequence, Set, Tuple

from tunefarm.device.shared.wire import CHUNK_BYTES, Bytes

DIGEST = re.compile(r"[0-9a-f]{64}")
PARTIAL = "partial"
KEPT_BUNDLES = 2


class FileCache:
    """A folder that drops what was used longest ago. Long work calls `pulse` often, to keep the host informed."""

    def __init__(self, folder: Path, max_files: int, max_bytes: int) -> None:
        self._folder, self._max_files, self._max_bytes = folder, max_files, max_bytes
        self._sizes: "OrderedDict[str, int]" = OrderedDict()
        self._verified: Set[str] = set()
        with suppress(FileNotFoundError):
            for path in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime):
                if DIGEST.fullmatch(path.name):
                    self._sizes[path.name] = path.stat().st_size
                elif path.name == PARTIAL:
                    path.unlink()

    def path(self, digest: str) -> Path:
        if not DIGEST.fullmatch(digest):
            raise ValueError(f"{digest!r} is not a digest")
        return self._folder / digest

    def holds(self, digest: str, pulse: Callable[[], object]) -> bool:
        """A file from an earlier run is hashed once more: a power cut may have left it short."""
        path = self.path(digest)
        if digest not in self._sizes:
            return False
        try:
            os.utime(str(path))
            if digest not in self._verified and file_digest(path, pulse) != digest:
                raise OSError("damaged")
        except OSError:
            self.drop(digest)
            return False
        self._verified.add(digest)
        self._sizes.move_to_end(digest)
        return True

    def put(self, data: Bytes, needed: Container[str], pulse: Callable[[], object]) -> None:
        """Makes room first, but never at the cost of the `needed` digests."""
        for old in [digest for digest in self._sizes if digest not in needed]:
            if len(self._sizes) < self._max_files and sum(self._sizes.values()) + len(data) <= self._max_bytes:
                break
            self.drop(old)
        self._folder.mkdir(parents=True, exist_ok=True)
        partial, hashed = self._folder / PARTIAL, hashlib.sha256()
        try:
            with partial.open("wb") as file:
                for start in range(0, len(data), CHUNK_BYTES):
                    hashed.update(data[start : start + CHUNK_BYTES])
                    file.write(data[start : start + CHUNK_BYTES])
                    pulse()
            partial.replace(self.path(hashed.hexdigest()))
        finally:
            with suppress(FileNotFoundError):
                partial.unlink()
        self._sizes[hashed.hexdigest()] = len(data)
        self._verified.add(hashed.hexdigest())

    def drop(self, digest: str) -> None:
        self._sizes.pop(digest, None)
        self._verified.discard(digest)
        with suppress(FileNotFoundError):
            self.path(digest).unlink()


def file_digest(path: Path, pulse: Callable[[], object]) -> str:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        for chunk in iter(lambda: file.read(CHUNK_BYTES), b""):
            hashed.update(chunk)
            pulse()
    return hashed.hexdigest()


def link_files(folder: Path, files: Dict[str, Path], link: Callable[[str, str], None] = os.symlink) -> None:
    for name, path in files.items():
        if not re.fullmatch(r"\w[\w.]*", name):
            raise ValueError(f"{name!r} is not a file's name")
        link(str(path), str(folder / name))


class Cache:
    """Candidates are kept apart, so that their endless stream cannot push the references out."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.libraries = FileCache(folder / "libraries", max_files=16, max_bytes=32 << 20)
        self.data = FileCache(folder / "data", max_files=512, max_bytes=512 << 20)

    def bundle_folders(self, bundles: Sequence[Dict[str, str]]) -> List[Path]:
        """Links to each bundle's files under their names. The newest few folders stay, with what was compiled there."""
        parent = self.folder / "bundles"
        folders = [parent / hashlib.sha256(repr(sorted(one.items())).encode()).hexdigest()[:16] for one in bundles]
        for folder, digests in zip(folders, bundles):
            if not all((folder / name).is_symlink() for name in digests):
                shutil.rmtree(str(folder), ignore_errors=True)
                folder.mkdir(parents=True)
                link_files(folder, {name: self.data.path(digest) for name, digest in digests.items()})
            os.utime(str(folder))
        oldest_first = sorted(parent.iterdir(), key=lambda folder: (folder in folders, folder.stat().st_mtime))
        for folder in oldest_first[:-KEPT_BUNDLES]:
            shutil.rmtree(str(folder), ignore_errors=True)
        return folders


def lock_free_folder(parent: Path) -> Tuple[Path, int]:
    """The first numbered folder that no other agent holds, and the descriptor that holds it."""
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    number = 0
    while True:
        folder = parent / str(number)
        folder.mkdir(mode=0o700, exist_ok=True)
        lock = os.open(str(folder / "lock"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return folder, lock
        except BlockingIOError:
            os.close(lock)
            number += 1


@contextmanager
def open_cache() -> Iterator[Cache]:
    """In the user's cache folder; for a user without one, in a temporary folder that ends with the agent."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    try:
        folder, lock = lock_free_folder(Path(home).absolute() / "tunefarm" / "agent-1")
    except OSError:
        with tempfile.TemporaryDirectory(prefix="tunefarm-agent-") as temporary:
            yield Cache(Path(temporary))
        return
    try:
        yield Cache(folder)
    finally:
        os.close(lock)
