"""Other engines' programs, for comparison: the board's trtexec, or a script under its Python. No shell runs them."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Callable, Dict, List, Optional

from tunefarm.device.agent.cache import link_files
from tunefarm.device.agent.memory import MemoryWatch
from tunefarm.device.agent.worker import end_with_parent
from tunefarm.device.onboard.power import BUSY_READINGS, IDLE_READINGS, PowerRail
from tunefarm.device.shared.wire import Fields

TRTEXEC = "usr/src/tensorrt/bin/trtexec"
BUSY_FROM = "Starting inference"
"""What trtexec prints as its timed runs begin. Our scripts print it too."""
LOG_ENDS_BYTES = 32 << 10
PROGRAM_POLL_S = 0.05


class NoProgram(Exception):
    pass


def program_command(root: Path, request: Fields) -> List[str]:
    arguments = [str(argument) for argument in request["arguments"]]
    if request["program"] == "python":
        return [sys.executable, *arguments]
    if request["program"] != "trtexec":
        raise ValueError(f"{request['program']!r} is not a program")
    found = shutil.which(str(root / TRTEXEC)) or shutil.which("trtexec")
    if not found:
        raise NoProgram(f"trtexec is neither at /{TRTEXEC} nor on the agent's PATH")
    return [found, *arguments]


def start_program(command: List[str], folder: Path, log_path: Path) -> "subprocess.Popen[bytes]":
    settings = {"ORT_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
    if os.uname().machine == "aarch64":
        settings["OPENBLAS_CORETYPE"] = "ARMV8"
    with log_path.open("wb") as output:
        try:
            return subprocess.Popen(
                command,
                cwd=str(folder),
                env=dict(os.environ, **settings),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=partial(end_with_parent, os.getpid()),
            )
        except OSError as error:
            raise NoProgram(f"{command[0]} cannot be started: {error.strerror}") from error


def stop_program(process: "subprocess.Popen[bytes]") -> int:
    """With whatever it has started. Gives its exit status, or minus the signal that ended it."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.wait()


def log_text(path: Path) -> str:
    """Without the middle of a long one."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        start = file.read(LOG_ENDS_BYTES)
        file.seek(max(len(start), path.stat().st_size - LOG_ENDS_BYTES))
        return (start + file.read(LOG_ENDS_BYTES)).decode("utf-8", "replace")
    return ""


def run_program(
    command: List[str], files: Dict[str, Path], request: Fields, rail: PowerRail, wait: Callable[[float], object]
) -> Fields:
    """In an empty folder that holds `files`. The program ends with the lease, should that end first."""
    idle_mw = rail.steady_mw(IDLE_READINGS, wait) if request.get("energy") else None
    busy_mw: Optional[float] = None
    with tempfile.TemporaryDirectory(prefix="tunefarm-") as scratch:
        folder, log_path, memory = Path(scratch), Path(scratch, ".log"), MemoryWatch()
        link_files(folder, files)
        process, ends_at = start_program(command, folder, log_path), time.monotonic() + request["limit_s"]
        try:
            awaits_load = idle_mw is not None
            while process.poll() is None and time.monotonic() < ends_at:
                memory.look(process.pid, request["on_gpu"])
                if awaits_load and BUSY_FROM in log_text(log_path):
                    drawn_mw, awaits_load = rail.steady_mw(BUSY_READINGS, wait), False
                    busy_mw = drawn_mw if process.poll() is None else None
                wait(PROGRAM_POLL_S)
            in_time = process.poll() is not None
        finally:
            status = stop_program(process)
        ended = {"status": status if in_time else None, "output": log_text(log_path)}
    return dict(ended, memory_bytes=memory.peak_bytes, idle_mw=idle_mw, busy_mw=busy_mw)
