"""Bundles that a board keeps for its own programs, outside the cache.

NAME is a symbolic link to `.NAME/ID`, a whole bundle, and `.NAME/ID.json` says what came before that one. Replacing
the link is the only step that changes what a program loads, and all that it points to is on the card by then.
Whatever else is found in a bundle's folder is a user's, and follows the link.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO, Callable, Dict, List, Optional

from tunefarm.device.agent.cache import file_digest
from tunefarm.device.shared.bundle_folder import (
    PLAIN_NAME,
    UNFINISHED_SUFFIX,
    Members,
    bundle_entries,
    bundle_id,
    carry_over,
    is_plain_path,
    is_real_folder,
    move_over_nothing,
)
from tunefarm.device.shared.wire import CHUNK_BYTES, Bytes, Fields

BUNDLE_ID = re.compile(r"[0-9a-f]{12}")
SPARE_BYTES = 16 << 20
"""Left free for the board's own programs."""
LOCK_POLL_S = 0.05


class DeployRefused(Exception):
    """The stable path is as it was."""


def deploy_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")).absolute() / "tunefarm"


def sync_path(path: Path) -> None:
    descriptor = os.open(str(path), os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def unfinished(path: Path) -> Path:
    """No bundle has a file of this name."""
    return path.with_name(path.name + UNFINISHED_SUFFIX)


class Deployment:
    """One stable path. `wait` keeps the host informed during long work."""

    def __init__(self, name: str, wait: Callable[..., object]) -> None:
        if not PLAIN_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a plain name")
        self.path, self._kept = deploy_folder() / name, deploy_folder() / f".{name}"
        self._wait = wait
        self._lock: Optional[IO[bytes]] = None
        self._members: Members = {}

    def look(self) -> Fields:
        record = self._record(self._current())
        with suppress(OSError):
            undone_id = os.readlink(str(self._undo_mark(self._current())))
            record.update(previous=None, undone=self._record(undone_id)["current"])
        return dict({part: record.get(part) for part in ("current", "previous", "undone")}, path=str(self.path))

    def offer(self, members: Members, sizes: Dict[str, int]) -> Dict[str, List[object]]:
        """Starts on a bundle. For each file that is to be sent, gives the size and digest of what has come of it."""
        if not all(map(is_plain_path, members)):
            raise ValueError("a file's path leaves its bundle")
        self._claim()
        self._members = members
        self._check_names_are_free(members)
        self._clear_all_but(bundle_id(members))
        lacking = [name for name in members if not self._is_whole(self.incoming / name, members[name])]
        arrived = {name: self._size(unfinished(self.incoming / name)) for name in lacking}
        needed = sum(sizes[name] - arrived[name] for name in lacking)
        free = shutil.disk_usage(str(self._kept)).free
        if lacking and needed + SPARE_BYTES > free:
            raise DeployRefused(
                f"{self.path.parent} has {free / 1e6:.0f} MB free, and the bundle needs "
                f"{(needed + SPARE_BYTES) / 1e6:.0f}. Free some space there."
            )
        return {
            name: [size, file_digest(unfinished(self.incoming / name), self._wait) if size else ""]
            for name, size in arrived.items()
            if not self._copy_from_kept(name)
        }

    @property
    def incoming(self) -> Path:
        return self._kept / bundle_id(self._members)

    def write(self, name: str, offset: int, data: Bytes, last: bool) -> None:
        """A file takes its name only once it is whole and right."""
        digest, path = self._members[name], self.incoming / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with unfinished(path).open("ab") as file:
            file.truncate(offset)
            file.write(data)
            file.flush()
            # Piece by piece, since a slow card could take longer over a whole file than the host waits.
            os.fsync(file.fileno())
        if not last:
            return
        if not self._is_whole(unfinished(path), digest):
            unfinished(path).unlink()
            raise DeployRefused(f"{name} does not match its checksum once written. Check the board's card or disk.")
        if os.path.lexists(str(path)):
            # It was whole once, so the change may be somebody's work.
            move_over_nothing(path, Path(f"{path}.from-{self.incoming.name}"), self.incoming.name)
        unfinished(path).replace(path)

    def switch(self, label: str, at: float, selftest: str) -> None:
        """To the bundle on offer. If that is the current one, which has been mended, its past stays."""
        incoming = self.incoming
        before = self.look()["current"]
        for folder in {(incoming / name).parent for name in self._members}:
            sync_path(folder)
        if before is None or before["id"] != incoming.name:
            version = {"id": incoming.name, "label": label, "at": at, "selftest": selftest}
            self._write_record({"current": version, "previous": before, "members": self._members})
            self._point_at(incoming.name)
        self._clear_all_but("")

    def roll_back(self, undone_id: str) -> None:
        """One step, and only from that bundle, so asking twice does no harm. The bundle stays on the card.

        It makes only symbolic links, which a full disk still takes.
        """
        self._claim()
        now = self.look()
        if not (now["previous"] and now["current"]["id"] == undone_id):
            return
        folder = self._kept / now["previous"]["id"]
        members = self._record(folder.name).get("members")
        if not (members and all(self._is_whole(folder / name, digest) for name, digest in members.items())):
            raise DeployRefused(f"The previous bundle, in {folder}, is damaged or gone. Deploy it again instead.")
        self._check_names_are_free(members)
        self._replace_link(self._undo_mark(folder.name), Path(undone_id))
        self._point_at(folder.name)

    def abandon(self) -> None:
        """Gives back the room of the bundle on offer."""
        if self._lock:
            with suppress(OSError):
                self._clear_all_but("")
            for name in self._members:
                with suppress(OSError):
                    unfinished(self.incoming / name).unlink()

    def close(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

    def _claim(self) -> None:
        """Agents that share a home folder take turns."""
        if os.path.lexists(str(self.path)) and not self._current():
            raise DeployRefused(f"{self.path} was not put there by a deploy. Move it away, or choose another --name.")
        self._kept.mkdir(parents=True, exist_ok=True)
        self._lock = self._lock or (self._kept / "lock").open("ab")
        while True:
            with suppress(BlockingIOError):
                return fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._wait(LOCK_POLL_S)

    def _current(self) -> str:
        with suppress(OSError):
            target = Path(os.readlink(str(self.path)))
            return target.name if str(target.parent) == self._kept.name else ""
        return ""

    def _record(self, kept_id: str) -> Fields:
        with suppress(OSError, ValueError):
            return dict(json.loads((self._kept / f"{kept_id}.json").read_text()))
        return {"current": {"id": kept_id, "label": "a bundle", "at": 0}} if kept_id else {}

    def _in_use(self) -> List[str]:
        now = self.look()
        return [now[part]["id"] for part in ("current", "previous", "undone") if now[part]]

    def _undo_mark(self, kept_id: str) -> Path:
        """A link to the bundle from which a rollback came to this one."""
        return self._kept / f"{kept_id}.undid"

    def _members_of(self, kept_id: str) -> Members:
        """By its record, or if that is lost, by its own list."""
        members: Members = self._record(kept_id).get("members", {})
        if not members:
            with suppress(OSError):
                sums = (self._kept / kept_id / "SHA256SUMS").read_bytes()
                members = {name: digest for digest, name in re.findall(r"(\w{64})  (\S+)", sums.decode("latin-1"))}
                members["SHA256SUMS"] = hashlib.sha256(sums).hexdigest()
        return members

    def _kept_ids(self) -> List[str]:
        return [path.name for path in self._kept.iterdir() if BUNDLE_ID.fullmatch(path.name) and is_real_folder(path)]

    def _has_been_in_use(self, kept_id: str) -> bool:
        return (self._kept / f"{kept_id}.json").exists() or kept_id in self._in_use()

    def _check_names_are_free(self, members: Members) -> None:
        present = self._members_of(self._current()) if self._current() else {}
        for name in members:
            if present and name not in present and os.path.lexists(str(self.path / name)):
                raise DeployRefused(f"{self.path / name} is not the bundle's, and the next has such a file. Rename it.")

    def _gather_user_files(self) -> None:
        """Into the current bundle. A program that began in an earlier one may have written there since."""
        current = self._current()
        for kept_id in self._kept_ids():
            if current and kept_id != current and self._has_been_in_use(kept_id):
                with suppress(OSError):
                    carry_over(self._kept / kept_id, self._members_of(kept_id), self._kept / current)

    def _clear_all_but(self, spared_id: str) -> None:
        self._gather_user_files()
        for kept_id in set(self._kept_ids()) - {spared_id, *self._in_use()}:
            if self._has_been_in_use(kept_id):
                with suppress(OSError):
                    self._retire(kept_id)
            else:
                shutil.rmtree(str(self._kept / kept_id))

    def _retire(self, kept_id: str) -> None:
        """Deletes what was deployed. A file that has been changed moves to the current bundle, under another name."""
        folder = self._kept / kept_id
        members = self._members_of(kept_id)
        for name, owner in list(bundle_entries(folder, members)):
            with suppress(OSError):
                if owner == "folder":
                    (folder / name).rmdir()
                elif owner == "scratch" or (owner == "member" and self._is_whole(folder / name, members[name])):
                    (folder / name).unlink()
                elif owner == "member" and self._current():
                    move_over_nothing(folder / name, self.path / f"{name}.from-{kept_id}", kept_id)
        folder.rmdir()
        for path in (self._undo_mark(kept_id), self._kept / f"{kept_id}.json"):
            with suppress(FileNotFoundError):
                path.unlink()

    def _size(self, path: Path) -> int:
        return path.stat().st_size if path.exists() else 0

    def _is_whole(self, path: Path, digest: str) -> bool:
        with suppress(OSError):
            return file_digest(path, self._wait) == digest
        return False

    def _copy_from_kept(self, name: str) -> bool:
        """A copy and not a link, so that damage to one bundle spares the other."""
        for source in (self._kept / kept_id / name for kept_id in self._in_use()):
            if self._is_whole(source, self._members[name]):
                with source.open("rb") as file:
                    for offset in range(0, self._size(source) + 1, CHUNK_BYTES):
                        data = file.read(CHUNK_BYTES)
                        self.write(name, offset, data, len(data) < CHUNK_BYTES)
                        self._wait()
                return True
        return False

    def _write_record(self, record: Fields) -> None:
        kept_id = record["current"]["id"]
        path = self._kept / f"{kept_id}.json"
        unfinished(path).write_text(json.dumps(record))
        sync_path(unfinished(path))
        unfinished(path).replace(path)
        with suppress(FileNotFoundError):
            self._undo_mark(kept_id).unlink()

    def _replace_link(self, path: Path, target: Path) -> None:
        link = self._kept / "link~"
        with suppress(FileNotFoundError):
            link.unlink()
        link.symlink_to(target)
        link.replace(path)

    def _point_at(self, kept_id: str) -> None:
        sync_path(self._kept)
        self._replace_link(self.path, Path(self._kept.name, kept_id))
        self._gather_user_files()
        sync_path(self.path.parent)
