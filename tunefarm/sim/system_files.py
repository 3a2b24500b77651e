"""The files from which the agent learns what a Jetson is and how it is doing, for a cool board with pinned clocks."""

from typing import NamedTuple

from tunefarm.core.device import Device
from tunefarm.target.gpu_code import release


class _Chip(NamedTuple):
    name: str
    clock_node: str
    clock_hz: int


_X1 = _Chip("tegra210", "57000000.gpu", 921_600_000)
_X2 = _Chip("tegra186", "17000000.gp10b", 1_300_500_000)
_XAVIER = _Chip("tegra194", "17000000.gv11b", 1_109_250_000)
_ORIN = _Chip("tegra234", "17000000.gpu", 918_000_000)
_THOR = _Chip("tegra264", "gpu-gpc-0", 1_575_000_000)
_BOARDS = {
    "Jetson Nano": (_X1, "p3449-0000-b00+p3448-0000-b00"),
    "Jetson TX1": (_X1, "p2597-0000+p2180-1000"),
    "Jetson TX2": (_X2, "quill"),
    "Jetson Xavier NX": (_XAVIER, "p3509-0000+p3668-0000"),
    "Jetson AGX Xavier": (_XAVIER, "p2822-0000+p2888-0001"),
    "Jetson Orin Nano": (_ORIN, "p3768-0000+p3767-0005"),
    "Jetson Orin NX": (_ORIN, "p3768-0000+p3767-0000"),
    "Jetson AGX Orin": (_ORIN, "p3737-0000+p3701-0005"),
    "Jetson Thor": (_THOR, "p4071-0000+p3834-0008"),
}
_L4T_BY_CUDA = {10: (32, "7.1"), 11: (35, "3.1"), 12: (36, "3.0"), 13: (38, "2.0")}


def system_files(device: Device) -> dict[str, str]:
    """By path under the root. A board of the user's own gets a name and nothing else."""
    files = {
        "etc/hostname": f"sim-{device.model.lower().removeprefix('jetson ').replace(' ', '-')}\n",
        "proc/device-tree/model": f"{device.model}\0",
    }
    if device.model not in _BOARDS or device.gpu is None:
        return files
    chip, module = _BOARDS[device.model]
    cuda = release(device.gpu.cuda_version)[0]
    if cuda in _L4T_BY_CUDA:
        files["etc/nv_tegra_release"] = "# R{} (release), REVISION: {}, EABI: aarch64\n".format(*_L4T_BY_CUDA[cuda])
    return {
        **files,
        "proc/device-tree/compatible": f"nvidia,{module}\0nvidia,{chip.name}\0",
        "etc/nvpmodel.conf": f"< POWER_MODEL ID=0 NAME={device.power_mode or 'MAXN'} >\n",
        "var/lib/nvpmodel/status": "pmode:0000 fmode:quiet\n",
        **{f"sys/class/devfreq/{chip.clock_node}/{kind}_freq": f"{chip.clock_hz}\n" for kind in ("cur", "min", "max")},
        **_thermal_zones(["CPU-therm", "GPU-therm"] if cuda < 12 else ["cpu-thermal", "gpu-thermal"]),
        **_power_rail(chip, cuda),
    }


def _thermal_zones(names: list[str]) -> dict[str, str]:
    files: dict[str, str] = {}
    for index, name in enumerate(names):
        zone = {"type": name, "temp": 41500 + 1000 * index, "trip_point_0_type": "passive", "trip_point_0_temp": 97000}
        files |= {f"sys/class/thermal/thermal_zone{index}/{file}": f"{value}\n" for file, value in zone.items()}
    return files


def _power_rail(chip: _Chip, cuda: int) -> dict[str, str]:
    if chip is _THOR:
        folder = "ina238/2-0044/hwmon/hwmon5"
        rail = {"label": "VIN", "power1_input": "24000000"}
    elif cuda < 11:
        folder = "ina3221x/6-0040/iio:device0"
        rail = {"rail_name_0": "POM_5V_IN" if chip is _X1 else "VDD_IN", "in_power0_input": "5200"}
    else:
        folder = "ina3221/1-0040/hwmon/hwmon1"
        rail = {"in1_label": "VDD_IN", "in1_input": "5000", "curr1_input": "1800"}
    return {f"sys/bus/i2c/drivers/{folder}/{file}": f"{value}\n" for file, value in rail.items()}
