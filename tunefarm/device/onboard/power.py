"""The board's power draw, and the energy of a frame. The agent's file holds this module too."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import mul
from pathlib import Path
from typing import Callable, Dict, List, NamedTuple, Optional

from .system_files import read_number, read_system_file

INPUT_RAILS = ("POM_5V_IN", "VDD_IN")
RAIL_SETTLES_S = 0.5
"""The sensor reports an average over the recent past."""
IDLE_READINGS, BUSY_READINGS = 6, 20
BETWEEN_READINGS_S = 0.05
NO_ENERGY: Dict[str, Optional[float]] = {"energy_mj": None, "idle_mw": None, "busy_mw": None}


class RailFiles(NamedTuple):
    """The product of the files' numbers, over `units_per_mw`, is the draw."""

    paths: List[Path]
    units_per_mw: int = 1


def input_rail(root: Path) -> RailFiles:
    """The files that give the whole board's draw; none if it has no such sensor."""
    drivers = root / "sys/bus/i2c/drivers"
    for label in sorted(drivers.glob("ina3221x/*/iio:device*/rail_name_*")):
        if read_system_file(label) in INPUT_RAILS:
            return RailFiles([label.with_name(f"in_power{label.name[len('rail_name_') :]}_input")])
    for label in sorted(drivers.glob("ina3221/*/hwmon/hwmon*/in*_label")):
        if read_system_file(label) in INPUT_RAILS:
            channel = label.name[len("in") : -len("_label")]
            return RailFiles([label.with_name(f"in{channel}_input"), label.with_name(f"curr{channel}_input")], 1000)
    # Thor's developer kit has VIN on an INA238. On another board, one with no label may watch anything.
    is_thor = "nvidia,tegra264" in read_system_file(root / "proc/device-tree/compatible")
    for monitor in sorted(drivers.glob("ina238/*/hwmon/hwmon*")):
        name = read_system_file(monitor / "label") or read_system_file(monitor / "in1_label")
        if name == "VIN" or (is_thor and not name):
            return RailFiles([monitor / "power1_input"], 1000)
    return RailFiles([])


class PowerRail:
    """Every figure is None where the sensor is missing or may not be read."""

    def __init__(self, root: Path) -> None:
        self._files = input_rail(root)

    def read_mw(self) -> Optional[float]:
        values = [value for value in map(read_number, self._files.paths) if value is not None]
        if not values or len(values) < len(self._files.paths):
            return None
        return reduce(mul, values, 1.0) / self._files.units_per_mw

    def steady_mw(self, readings: int, sleep: Callable[[float], object] = time.sleep) -> Optional[float]:
        """The mean draw of what the board is doing now, and goes on doing."""
        if self.read_mw() is None:
            return None
        sleep(RAIL_SETTLES_S)
        drawn_mw = []
        for _ in range(readings):
            sleep(BETWEEN_READINGS_S)
            drawn_mw.append(self.read_mw())
        known_mw = [value for value in drawn_mw if value is not None]
        return sum(known_mw) / len(known_mw) if known_mw else None


def energy_of(idle_mw: Optional[float], busy_mw: Optional[float], frame_ms: float) -> Dict[str, Optional[float]]:
    """`energy_mj` is what a frame costs beyond the idle draw."""
    if idle_mw is None or busy_mw is None:
        return dict(NO_ENERGY)
    return {"energy_mj": max(0.0, busy_mw - idle_mw) * frame_ms / 1000, "idle_mw": idle_mw, "busy_mw": busy_mw}


def frame_energy(rail: PowerRail, run_frame: Callable[[], object]) -> Dict[str, Optional[float]]:
    """Reads the rail at rest, and then while frames run back to back."""
    idle_mw = rail.steady_mw(IDLE_READINGS)
    if idle_mw is None:
        return dict(NO_ENERGY)
    with ThreadPoolExecutor(1) as reader:
        busy_mw, frames, started = reader.submit(rail.steady_mw, BUSY_READINGS), 0, time.monotonic()
        while not (frames and busy_mw.done()):
            run_frame()
            frames += 1
        return energy_of(idle_mw, busy_mw.result(), 1000 * (time.monotonic() - started) / frames)
