"""How much memory a process takes at its peak, measured alike for a bundle and for another engine."""

from tunefarm.device.shared.facts import stated_bytes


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
