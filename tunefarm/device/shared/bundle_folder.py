"""A bundle's folder: its id, which files in it are its own, and moving a user's out of harm's way."""

import hashlib
import itertools
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Collection, Dict, Iterator, Tuple

PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")
UNFINISHED_SUFFIX = ".tunefarm~"
CACHE_FOLDER = re.compile(r"compiled|(.*/)?__pycache__")
CACHE_FILE = re.compile(r"compiled/[0-9a-f]{32}-[0-9a-f]{8}-sm_[\d.-]+|(.*/)?__pycache__/[^/]+\.pyc(\.\d+)?")
"""What running a bundle leaves in it."""

Members = Dict[str, str]
"""A bundle's files, as their digests by their paths."""


def bundle_id(members: Members) -> str:
    return hashlib.sha256(json.dumps(sorted(members.items())).encode()).hexdigest()[:12]


def is_plain_path(name: str) -> bool:
    return all(PLAIN_NAME.fullmatch(part) for part in name.split("/"))


def is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def bundle_entries(folder: Path, members: Collection[str], within: str = "") -> Iterator[Tuple[str, str]]:
    """Each path in a bundle, and whose it is: "member", "scratch", "user", or "folder" after a folder's contents.

    A user's own folder is one entry.
    """
    for entry in sorted(os.listdir(str(folder / within))):
        name = within + entry
        if not is_real_folder(folder / name):
            is_scratch = CACHE_FILE.fullmatch(name) or name.endswith(UNFINISHED_SUFFIX)
            yield name, "member" if name in members else "scratch" if is_scratch else "user"
        elif CACHE_FOLDER.fullmatch(name) or any(member.startswith(name + "/") for member in members):
            yield from bundle_entries(folder, members, name + "/")
            yield name, "folder"
        else:
            yield name, "user"


def move_over_nothing(source: Path, target: Path, origin: str) -> None:
    """Folders are merged. A file whose name is taken gets `.from-ORIGIN` after it."""
    if is_real_folder(source) and is_real_folder(target):
        for entry in os.listdir(str(source)):
            move_over_nothing(source / entry, target / entry, origin)
        source.rmdir()
        return
    endings = itertools.chain(["", f".from-{origin}"], (f".from-{origin}-{count}" for count in itertools.count(2)))
    free = next(path for path in (f"{target}{ending}" for ending in endings) if not os.path.lexists(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(free)


def carry_over(old: Path, members: Collection[str], new: Path) -> None:
    """Moves the user's files in bundle `old` to the same paths in `new`. One that is being written stays open."""
    for name, owner in list(bundle_entries(old, members)):
        if owner != "user" or os.path.realpath(str(new / name)) == str(old.resolve() / name):
            continue
        try:
            move_over_nothing(old / name, new / name, old.name)
        except OSError:
            # Another user's folder cannot be moved, but it can be pointed at.
            with suppress(OSError):
                (new / name).symlink_to(os.path.relpath(str(old / name), str((new / name).parent)))
