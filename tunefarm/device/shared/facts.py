"""What the board is, as its files state it. The host draws the conclusions, so that this file seldom has to change."""

import hashlib
import os
import re
import socket
import struct
from pathlib import Path
from typing import Dict, List, Optional, Tuple

from tunefarm.device.onboard.system_files import is_simulated, read_number, read_system_file
from tunefarm.device.shared.wire import Fields

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
GPU_CLOCK_NODES = re.compile(r".*\.(gpu|g[a-z]\d\d[a-z])|gpu-gpc-0")


def stated_bytes(file: str, name: str) -> int:
    found = re.search(name + r":\s*(\d+) kB", read_system_file(Path(file)))
    return 1024 * int(found.group(1)) if found else 0


def power_modes(root: Path) -> Dict[int, str]:
    pattern = r"^\s*<\s*POWER_MODEL\s+ID=(\d+)\s+NAME=([^\s>]+)"
    found = re.findall(pattern, read_system_file(root / "etc/nvpmodel.conf"), re.MULTILINE)
    return {int(number): name for number, name in found}


def power_mode(root: Path, modes: Dict[int, str]) -> Optional[str]:
    found = re.search(r"pmode:(\d+)", read_system_file(root / "var/lib/nvpmodel/status"))
    return modes.get(int(found.group(1)), f"mode {int(found.group(1))}") if found else None


def gpu_clock_folder(root: Path) -> Optional[Path]:
    nodes = sorted(root.glob("sys/class/devfreq/*"))
    return next((node for node in nodes if GPU_CLOCK_NODES.fullmatch(node.name)), None)


def over_current_counters(root: Path) -> List[Path]:
    return sorted(root.glob("sys/class/hwmon/*/oc[123]_event_cnt"))


def over_current_events(counters: List[Path]) -> Optional[int]:
    """How often since its start the board has cut its clocks for drawing too much. None where nothing counts that."""
    counts = [count for count in map(read_number, counters) if count is not None]
    return int(sum(counts)) if counts else None


def hardware_identity(root: Path) -> str:
    """Boards cloned from one card share a machine id and a host name, but not a serial number or a network chip."""
    serial = read_system_file(root / "proc/device-tree/serial-number").strip("0")
    built_in = [
        read_system_file(chip / "address")
        for chip in root.glob("sys/class/net/*")
        if (chip / "device").exists() and read_system_file(chip / "addr_assign_type") == "0"
    ]
    mark = serial or min(built_in, default="") or socket.gethostname()
    return hashlib.sha256((mark + read_system_file(root / "etc/machine-id")).encode()).hexdigest()


def cache_sizes(core: int) -> Dict[str, str]:
    """The data caches of one core by level, such as {"1": "32K"}."""
    return {
        read_system_file(cache / "level"): read_system_file(cache / "size")
        for cache in Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*")
        if read_system_file(cache / "type") != "Instruction"
    }


def glibc_version() -> str:
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2]
    except (OSError, ValueError):
        return ""


def configuration(root: Path) -> Tuple[object, ...]:
    """What can change without a reboot, and makes a running worker out of date."""
    return sorted(os.sched_getaffinity(0)), power_mode(root, {})


def board_facts(root: Path) -> Fields:
    cores = sorted(os.sched_getaffinity(0))
    modes, gpu_clock = power_modes(root), gpu_clock_folder(root)
    return {
        "hostname": read_system_file(root / "etc/hostname") or socket.gethostname(),
        "hardware": hardware_identity(root),
        "boot_id": read_system_file(BOOT_ID),
        "machine": os.uname().machine,
        "pointer_bits": 8 * struct.calcsize("P"),
        "glibc": glibc_version(),
        "cpuinfo": read_system_file(Path("/proc/cpuinfo")),
        "cores": cores,
        "caches": cache_sizes(cores[-1]),
        "memory_bytes": stated_bytes(str(root / "proc/meminfo"), "MemTotal"),
        "compatible": list(filter(None, read_system_file(root / "proc/device-tree/compatible").split("\0"))),
        "model": read_system_file(root / "proc/device-tree/model"),
        "l4t": read_system_file(root / "etc/nv_tegra_release").partition("\n")[0],
        "nvidia_driver": bool(read_system_file(root / "proc/driver/nvidia/version")),
        "power_mode": power_mode(root, modes) or "",
        "power_modes": list(modes.values()),
        "gpu_clock_node": gpu_clock.name if gpu_clock else "",
        "gpu_max_clock_mhz": read_number(gpu_clock / "max_freq", 1e6) if gpu_clock else None,
        "over_current_events": over_current_events(over_current_counters(root)),
        "simulated": is_simulated(),
    }
