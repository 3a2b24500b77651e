"""Reading what Linux says about a board. The agent's file holds this module too."""

import os
from pathlib import Path
from typing import Optional


def system_root() -> Path:
    """Where system files are read. The CPU's are always the real ones, because kernels really run on it."""
    return Path(os.environ.get("TUNEFARM_SYSROOT") or "/")


def is_simulated() -> bool:
    return os.environ.get("TUNEFARM_SIMULATED", "") not in ("", "0")


def read_system_file(path: Path) -> str:
    """Empty if it cannot be read."""
    try:
        # A sleeping sensor gives EAGAIN, which an unbuffered read turns into None.
        with open(os.open(str(path), os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            return (file.read() or b"").decode("utf-8", "replace").strip("\0 \t\r\n")
    except OSError:
        return ""


def read_number(path: Path, divisor: float = 1.0) -> Optional[float]:
    try:
        return int(read_system_file(path)) / divisor
    except ValueError:
        return None
