"""Temperature, GPU clock and power, from files alone. Nothing here writes one."""

import re
from pathlib import Path
from typing import List, NamedTuple, Optional, Tuple

from tunefarm.device.agent.facts import power_mode, power_modes, read_system_file

CHIP_ZONES = re.compile(r"[bm]?cpu|gpu|soc|tj|x86_pkg", re.IGNORECASE)
GPU_CLOCK_NODES = re.compile(r".*\.(gpu|g[a-z]\d\d[a-z])|gpu-gpc-0")
INPUT_RAILS = ("POM_5V_IN", "VDD_IN")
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


def read_number(path: Path, divisor: float = 1.0) -> Optional[float]:
    try:
        return int(read_system_file(path)) / divisor
    except ValueError:
        return None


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


def input_rail(root: Path) -> List[Path]:
    """The file with the whole board's milliwatts, or the two with its millivolts and milliamps."""
    drivers = root / "sys/bus/i2c/drivers"
    for label in sorted(drivers.glob("ina3221x/*/iio:device*/rail_name_*")):
        if read_system_file(label) in INPUT_RAILS:
            return [label.with_name(f"in_power{label.name[len('rail_name_') :]}_input")]
    for label in sorted(drivers.glob("ina3221/*/hwmon/hwmon*/in*_label")):
        if read_system_file(label) in INPUT_RAILS:
            channel = label.name[len("in") : -len("_label")]
            return [label.with_name(f"in{channel}_input"), label.with_name(f"curr{channel}_input")]
    return []


class SensorFiles:
    """Finds the files once, so that a reading costs only a few reads."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._modes = power_modes(root)
        self._rail = input_rail(root)
        self._zones = [
            (zone / "temp", zone_limit_c(zone))
            for zone in sorted(root.glob("sys/class/thermal/thermal_zone*"))
            if CHIP_ZONES.match(read_system_file(zone / "type"))
        ]
        nodes = sorted(root.glob("sys/class/devfreq/*"))
        self._gpu = next((node for node in nodes if GPU_CLOCK_NODES.fullmatch(node.name)), None)

    def read(self) -> Reading:
        # Power and clock come first: they fall as soon as the kernel ends.
        power_mw = self._power_mw()
        now_mhz, min_mhz, max_mhz = (
            read_number(self._gpu / name, 1e6) if self._gpu else None for name in ("cur_freq", "min_freq", "max_freq")
        )
        pinned = min_mhz == max_mhz if min_mhz and max_mhz else None
        temp_c, limit_c = self._temperature()
        return Reading(temp_c, limit_c, now_mhz, max_mhz, pinned, power_mw, power_mode(self._root, self._modes))

    def _temperature(self) -> Tuple[Optional[float], Optional[float]]:
        """Of the zone that is nearest its limit; with no limits, of the hottest."""
        zones = [(read_celsius(path), limit_c) for path, limit_c in self._zones]
        awake = [(temp_c, limit_c) for temp_c, limit_c in zones if temp_c is not None]
        return max(awake, key=lambda zone: zone[0] - (zone[1] or 1000)) if awake else (None, None)

    def _power_mw(self) -> Optional[float]:
        values = [value for value in map(read_number, self._rail) if value is not None]
        if not values or len(values) < len(self._rail):
            return None
        return values[0] * values[1] / 1000 if len(values) == 2 else values[0]
