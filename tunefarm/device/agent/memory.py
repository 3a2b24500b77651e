"""How much memory a process takes at its peak, measured alike for a bundle and for another engine."""

import re
from pathlib import Path

from tunefarm.device.onboard.system_files import read_system_file


def stated_bytes(file: str, name: str) -> int:
    found = re.search(name + r":\s*(\d+) kB", read_system_file(Path(file)))
    return 1024 * int(found.group(1)) if found else 0


def available_bytes() -> int:
    return stated_bytes("/proc/meminfo", "MemAvailable")


class MemoryWatch:
    """To be made before the process starts."""

    def __init__(self) -> None:
        self._available_bytes = available_bytes()
        self.peak_bytes = 0

    def look(self, pid: int, on_gpu: bool) -> int:
        """A Jetson's GPU takes main memory that is not in the process's own count, but is missing from the board's."""
        taken_bytes = self._available_bytes - available_bytes() if on_gpu else 0
        self.peak_bytes = max(self.peak_bytes, stated_bytes(f"/proc/{pid}/status", "VmHWM"), taken_bytes)
        return self.peak_bytes
