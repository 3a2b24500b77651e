"""System files as three generations of Jetson lay them out, written from NVIDIA's documents and not from a board."""

THERMAL = "sys/class/thermal/thermal_zone"


def zone(number, name, millidegrees, **trips):
    files = {f"{THERMAL}{number}/type": name, f"{THERMAL}{number}/temp": millidegrees}
    points = [(kind, temp) for kind, temps in trips.items() for temp in temps]
    for index, (kind, temp) in enumerate(points):
        files[f"{THERMAL}{number}/trip_point_{index}_type"] = kind
        files[f"{THERMAL}{number}/trip_point_{index}_temp"] = temp
    return files


def clock(node, now_hz, min_hz, max_hz):
    values = {"cur": now_hz, "min": min_hz, "max": max_hz}
    return {f"sys/class/devfreq/{node}/{name}_freq": value for name, value in values.items()}


def modes(current, *names):
    lines = ["# < POWER_MODEL ID=9 NAME=EXAMPLE >", *(f"< POWER_MODEL ID={i} NAME={n} >" for i, n in enumerate(names))]
    return {"etc/nvpmodel.conf": "\n".join(lines), "var/lib/nvpmodel/status": f"pmode:{current:04d} fmode:quiet"}


_IIO = "sys/bus/i2c/drivers/ina3221x/6-0040/iio:device0/"
_HWMON = "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon3/"

NANO = {
    "proc/device-tree/compatible": "nvidia,p3449-0000-b00+p3448-0000-b00\0nvidia,jetson-nano\0nvidia,tegra210\0",
    "proc/device-tree/model": "NVIDIA Jetson Nano Developer Kit\0",
    "proc/device-tree/serial-number": "1420000000001\0",
    "etc/nv_tegra_release": "# R32 (release), REVISION: 7.1, GCID: 29818004, BOARD: t210ref, EABI: aarch64",
    "etc/hostname": "jetbot",
    "etc/machine-id": "a3d9197b765643568af09eb2bd3e5ce7",
    **zone(0, "AO-therm", 55000, passive=[58000]),
    **zone(1, "CPU-therm", 41500, critical=[102000], passive=[97000]),
    **zone(2, "GPU-therm", 44000, critical=[102500], passive=[97500], active=[15000]),
    **zone(4, "PMIC-Die", 100000, passive=[100000]),
    **zone(5, "thermal-fan-est", 60000, active=[51000]),
    **clock("57000000.gpu", 76800000, 76800000, 921600000),
    **modes(1, "MAXN", "5W"),
    _IIO + "rail_name_0": "POM_5V_IN",
    _IIO + "in_power0_input": 3120,
    _IIO + "rail_name_1": "POM_5V_GPU",
    _IIO + "in_power1_input": 80,
}
XAVIER = {
    "proc/device-tree/compatible": "nvidia,p3509-0000+p3668-0001\0nvidia,tegra194\0",
    "etc/nv_tegra_release": "# R35 (release), REVISION: 3.1, GCID: 32827747",
    **zone(0, "CPU-therm", 52000, critical=[96000]),
    **zone(1, "GPU-therm", 50000, critical=[96000]),
    **zone(3, "PMIC-Die", 50000),
    **clock("15340000.vic", 115200000, 115200000, 601600000),
    **clock("17000000.gv11b", 1109250000, 1109250000, 1109250000),
    **modes(2, "MODE_15W_2CORE", "MODE_10W_2CORE", "MODE_20W_6CORE"),
    _HWMON + "in1_label": "VDD_IN",
    _HWMON + "in1_input": 5000,
    _HWMON + "curr1_input": 1200,
}
ORIN = {
    "proc/device-tree/compatible": "nvidia,p3768-0000+p3767-0005-super\0nvidia,p3767-0005\0nvidia,tegra234\0",
    "proc/device-tree/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
    **zone(0, "cpu-thermal", 71250, passive=[70000, 99000], critical=[104500]),
    **zone(1, "gpu-thermal", -256000, passive=[99000]),
    **zone(2, "soc0-thermal", "", passive=[99000]),
    **clock("17000000.gpu", 306000000, 306000000, 624750000),
    **modes(0, "15W", "25W", "MAXN_SUPER"),
    _HWMON + "in1_label": "VDD_IN",
    _HWMON + "in1_input": 5000,
}


def write_tree(root, files):
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name("draft")
        draft.write_text(str(text) if name.startswith("proc") else f"{text}\n")
        draft.replace(path)
    return root
