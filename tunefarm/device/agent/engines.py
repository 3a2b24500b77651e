"""TensorRT's builds, which may take hours: each runs apart from the agent and any lease, and its folder is kept."""

import fcntl
import json
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Dict, List, Optional

from tunefarm.device.agent.cache import DIGEST, link_files
from tunefarm.device.agent.programs import NoProgram, log_text, start_program, stop_program
from tunefarm.device.agent.worker import close_all_but
from tunefarm.device.shared.wire import Fields

KEPT_ENGINES = 4
BUILD_LIMIT_S = 4 * 3600
BUILD_POLL_S = 0.2


def watch_build(command: List[str], folder: Path) -> Fields:
    started = time.monotonic()
    try:
        process = start_program(command, folder, folder / ".log")
    except NoProgram as error:
        (folder / ".log").write_text(str(error), encoding="utf-8", errors="replace")
        return {"status": 127, "elapsed_s": 0}
    while process.poll() is None and time.monotonic() - started < BUILD_LIMIT_S and not (folder / ".cancel").exists():
        time.sleep(BUILD_POLL_S)
    in_time = process.poll() is not None
    status = stop_program(process)
    # The engine must be on the card before the note that says so.
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return {"status": status if in_time else None, "elapsed_s": time.monotonic() - started}


def become_builder(command: List[str], folder: Path, lock_fd: int) -> None:
    os.setsid()
    if os.fork():
        return
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    close_all_but(lock_fd)
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(nothing, fd)
    result = watch_build(command, folder)
    if not (folder / ".cancel").exists():
        (folder / ".result").write_text(json.dumps(result))


class Engines:
    """A build holds its folder's lock, so one that a reboot ended is known to be over, and starts again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def folder(self, key: str) -> Path:
        if not DIGEST.fullmatch(key):
            raise ValueError(f"{key!r} is not a digest")
        return self._folder / key

    def building(self) -> Optional[str]:
        """The key of the build that is running."""
        for lock in self._folder.glob("*/.lock"):
            with suppress(FileNotFoundError), lock.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return lock.parent.name
        return None

    def look(self, key: str) -> Fields:
        """The state is `building`, `ended`, `waiting` for another build, or `absent`."""
        folder, running = self.folder(key), self.building()
        if running == key:
            elapsed_s = max(0.0, time.time() - (folder / ".lock").stat().st_mtime)
            return {"state": "building", "elapsed_s": elapsed_s, "output": log_text(folder / ".log")}
        if running:
            return {"state": "waiting"}
        try:
            result = json.loads((folder / ".result").read_text())
        except (OSError, ValueError):
            return {"state": "absent"}
        os.utime(str(folder))
        return dict(result, state="ended", output=log_text(folder / ".log"))

    def start(self, key: str, command: List[str], files: Dict[str, Path]) -> None:
        folder = self.folder(key)
        others = sorted(self._folder.glob("*"), key=lambda path: -path.stat().st_mtime)
        for old in [folder, *others[KEPT_ENGINES - 1 :]]:
            shutil.rmtree(str(old), ignore_errors=True)
        folder.mkdir(parents=True)
        # Unlike a symbolic link, this outlasts the file's place in the cache.
        link_files(folder, files, os.link)
        with (folder / ".lock").open("wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            pid = os.fork()
            if not pid:
                try:
                    become_builder(command, folder, lock.fileno())
                finally:
                    os._exit(0)
            os.waitpid(pid, 0)

    def cancel(self, key: str) -> None:
        """Stops the build, or forgets one that has ended."""
        if self.building() == key:
            (self.folder(key) / ".cancel").touch()
        else:
            shutil.rmtree(str(self.folder(key)), ignore_errors=True)
