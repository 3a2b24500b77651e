"""The disk under a results folder: whether it is local, and room to spare on it or elsewhere."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tunefarm.core.errors import InputError, StoreUnavailable

_NETWORK_FILE_SYSTEMS = {
    "nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "ceph", "ceph-fuse", "glusterfs", "lustre", "gpfs", "beegfs",
    "sshfs", "davfs", "rclone", "s3fs", "gcsfuse", "juicefs",
}  # fmt: skip
_RESERVE = ".reserve"
_RESERVE_BYTES = 8 << 20
_RESERVE_SHARE = 8
"""The reserve takes at most one part in so many of the free room."""
_LAST_RESORTS = ("/var/tmp", "/dev/shm")


def network_file_system(folder: Path) -> str | None:
    """Its name, such as nfs4, if `folder` is or would be on one."""
    path = Path(os.path.realpath(folder))
    # Of the mounts at one place, the last hides the others.
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[place] for place in (path, *path.parents) if place in kinds), "").removeprefix("fuse.")
    return kind if kind in _NETWORK_FILE_SYSTEMS else None


def check_local(results: Path) -> None:
    if kind := network_file_system(results):
        raise InputError(
            f"The results folder {results} is on a network file system ({kind}), where SQLite can lose or damage data. "
            "Choose a folder on a local disk with --results or TUNEFARM_RESULTS, and move any jobs there by copying "
            "the whole folder. Other machines can reach it through a daemon."
        )


def free_bytes(folder: Path | str) -> int:
    return shutil.disk_usage(folder).free


def scratch_folder(needed_bytes: int) -> Path:
    """A new private folder with that much room, which is the caller's to remove."""
    places = list(_LAST_RESORTS)
    with suppress(OSError):
        places.insert(0, tempfile.gettempdir())
    for place in places:
        with suppress(OSError):
            if free_bytes(place) >= needed_bytes:
                return Path(tempfile.mkdtemp(prefix="tunefarm-", dir=place))
    raise StoreUnavailable(
        f"No temporary folder has {needed_bytes / 1e6:.1f} MB free for a copy of the database. Set TMPDIR to one."
    )


def keep_reserve(results: Path, size_bytes: int | None = None) -> None:
    """Sets room aside, with which a database that a daemon has open can be tidied on a full disk."""
    with suppress(OSError), (results / _RESERVE).open("ab") as file:
        room_bytes = free_bytes(results)
        wanted_bytes = size_bytes or min(_RESERVE_BYTES, room_bytes // _RESERVE_SHARE)
        os.posix_fallocate(file.fileno(), 0, min(wanted_bytes, room_bytes))


@contextmanager
def reserve_given_up(results: Path) -> Iterator[None]:
    size_bytes = 0
    with suppress(OSError):
        size_bytes = (results / _RESERVE).stat().st_size
        (results / _RESERVE).unlink()
    try:
        yield
    finally:
        if size_bytes:
            keep_reserve(results, size_bytes)
