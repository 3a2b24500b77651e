"""Temperature, GPU clock and power, from files alone. Nothing here writes one."""

import re
from pathlib import Path
from typing import NamedTuple, Optional, Tuple

from tunefarm.device.onboard.power import PowerRail
from tunefarm.device.onboard.system_files import read_number, read_system_file
from tunefarm.device.shared.facts import (
    gpu_clock_folder,
    over_current_counters,
    over_current_events,
    power_mode,
    power_modes,
)

CHIP_ZONES = re.compile(r"[bm]?cpu|gpu|soc|tj|x86_pkg", re.IGNORECASE)
PLAUSIBLE_C = (-40, 150)
SHUTDOWN_MARGIN_C = 5.0


class Reading(NamedTuple):
    temp_c: Optional[float] = None
    temp_limit_c: Optional[float] = None
    gpu_clock_mhz: Optional[float] = None
    gpu_max_clock_mhz: Optional[float] = None
    clocks_pinned: Optional[bool] = None
    power_mw: Optional[float] = None
    power_mode: Optional[str] = None


def read_celsius(path: Path) -> Optional[float]:
    temp_c = read_number(path, 1000)
    return temp_c if temp_c is not None and PLAUSIBLE_C[0] < temp_c < PLAUSIBLE_C[1] else None


def zone_limit_c(zone: Path) -> Optional[float]:
    """Where the zone slows the chip: its highest passive trip, as lower ones only warn of a hot surface."""
    passive, fatal = [], []
    for trip in zone.glob("trip_point_*_type"):
        kind, temp_c = read_system_file(trip), read_celsius(trip.with_name(trip.name.replace("_type", "_temp")))
        if temp_c is not None and temp_c > 0:
            if kind == "passive":
                passive.append(temp_c)
            elif kind in ("hot", "critical"):
                fatal.append(temp_c - SHUTDOWN_MARGIN_C)
    return max(passive) if passive else min(fatal, default=None)


class SensorFiles:
    """Finds the files once, so that a reading costs only a few reads."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._modes = power_modes(root)
        self.rail = PowerRail(root)
        self._over_current = over_current_counters(root)
        self._zones = [
            (zone / "temp", zone_limit_c(zone))
            for zone in sorted(root.glob("sys/class/thermal/thermal_zone*"))
            if CHIP_ZONES.match(read_system_file(zone / "type"))
        ]
        self._gpu = gpu_clock_folder(root)

    def read(self) -> Reading:
        # Power and clock come first: they fall as soon as the kernel ends.
        power_mw = self.rail.read_mw()
        now_mhz, min_mhz, max_mhz = (
            read_number(self._gpu / name, 1e6) if self._gpu else None for name in ("cur_freq", "min_freq", "max_freq")
        )
        pinned = min_mhz == max_mhz if min_mhz and max_mhz else None
        temp_c, limit_c = self._temperature()
        return Reading(temp_c, limit_c, now_mhz, max_mhz, pinned, power_mw, power_mode(self._root, self._modes))

    def over_current_events(self) -> Optional[int]:
        return over_current_events(self._over_current)

    def _temperature(self) -> Tuple[Optional[float], Optional[float]]:
        """Of the zone that is nearest its limit; with no limits, of the hottest."""
        zones = [(read_celsius(path), limit_c) for path, limit_c in self._zones]
        awake = [(temp_c, limit_c) for temp_c, limit_c in zones if temp_c is not None]
        return max(awake, key=lambda zone: zone[0] - (zone[1] or 1000)) if awake else (None, None)
