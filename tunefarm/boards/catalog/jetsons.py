"""The Jetson family: how to tell its members apart, and what each JetPack brings."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple


class JetPack(NamedTuple):
    version: str
    l4t: tuple[int, ...]
    glibc: str
    cuda_version: str
    """The oldest of the release, whose code the later ones also take."""


class Jetson(NamedTuple):
    name: str
    model: str
    chip: str
    modules: tuple[str, ...]
    """Part numbers, one of which is in the device tree. Empty where the chip is enough."""
    arch: str
    sms: int
    mcpu: str
    cores: int
    jetpacks: tuple[int, ...]
    """The major releases that it can run; the first is its profile's."""


JETPACKS = {
    4: JetPack("4.6", (32,), "2.27", "10.2"),
    5: JetPack("5.1", (34, 35), "2.31", "11.4"),
    6: JetPack("6", (36,), "2.35", "12.2"),
    7: JetPack("7", (38, 39), "2.39", "13.0"),
}

_ORIN_NANO, _ORIN_NX = ("p3767-0003", "p3767-0004", "p3767-0005"), ("p3767-0000", "p3767-0001")
_A57, _A78 = "cortex-a57", "cortex-a78ae"
JETSONS = (
    Jetson("jetson-nano", "Jetson Nano", "tegra210", ("p3448", "jetson-nano"), "sm_53", 1, _A57, 4, (4,)),
    Jetson("jetson-tx1", "Jetson TX1", "tegra210", ("p2180", "jetson-cv", "jetson-tx1"), "sm_53", 2, _A57, 4, (4,)),
    Jetson("jetson-tx2", "Jetson TX2", "tegra186", (), "sm_62", 2, _A57, 4, (4,)),
    Jetson("jetson-xavier-nx", "Jetson Xavier NX", "tegra194", ("p3668",), "sm_72", 6, "carmel", 6, (5, 4)),
    Jetson("jetson-agx-xavier", "Jetson AGX Xavier", "tegra194", ("p2888",), "sm_72", 8, "carmel", 8, (5, 4)),
    Jetson("jetson-orin-nano", "Jetson Orin Nano", "tegra234", _ORIN_NANO, "sm_87", 8, _A78, 6, (6, 5, 7)),
    Jetson("jetson-orin-nx", "Jetson Orin NX", "tegra234", _ORIN_NX, "sm_87", 8, _A78, 8, (6, 5, 7)),
    Jetson("jetson-agx-orin", "Jetson AGX Orin", "tegra234", ("p3701",), "sm_87", 16, _A78, 12, (6, 5, 7)),
    Jetson("jetson-thor", "Jetson Thor", "tegra264", (), "sm_110", 20, "neoverse-v3ae", 14, (7,)),
)

LEAST_MEMORY_GIB = {
    "Jetson Nano": 2, "Jetson TX1": 4, "Jetson TX2": 4, "Jetson Xavier NX": 8, "Jetson AGX Xavier": 8,
    "Jetson Orin Nano": 4, "Jetson Orin NX": 8, "Jetson AGX Orin": 32, "Jetson Thor": 64,
}  # fmt: skip
"""Of each model's smallest module, for a board that has not said what it has."""

WITH_DLA = frozenset({"Jetson Xavier NX", "Jetson AGX Xavier", "Jetson Orin NX", "Jetson AGX Orin"})

GPU_CLOCK_NODES = {
    "tegra210": ("57000000.gpu",),
    "tegra186": ("17000000.gp10b",),
    "tegra194": ("17000000.gv11b",),
    "tegra234": ("17000000.gpu", "17000000.ga10b"),
    "tegra264": ("gpu-gpc-0",),
}
"""The folder in /sys/class/devfreq, by chip."""

CACHE_KIB = {_A57: (32, 2048), "carmel": (64, 2048), _A78: (64, 256), "neoverse-v3ae": (64, 1024)}
"""Level 1 data and level 2, by CPU. JetPack 4's kernel does not always report them."""


def recognise(compatible: Sequence[str]) -> Jetson | None:
    """By `compatible`, since `model` is irregular: a TX2 calls itself quill."""
    text = " ".join(compatible)
    for jetson in JETSONS:
        if jetson.chip in text and (not jetson.modules or any(module in text for module in jetson.modules)):
            return jetson
    return None


def guess(l4t_release: str, gpu_clock_node: str, arch: str | None, sms: int | None) -> list[Jetson]:
    """What a board may be when its device tree is hidden, as in a container. Empty with no sign of a Jetson."""
    l4t = re.search(r"R(\d+)\b", l4t_release)
    clues: list[Callable[[Jetson], bool]] = [
        lambda jetson: jetson.arch == arch,
        lambda jetson: gpu_clock_node in GPU_CLOCK_NODES[jetson.chip],
        lambda jetson: l4t is not None and any(int(l4t[1]) in JETPACKS[major].l4t for major in jetson.jetpacks),
    ]
    if not any(clue(jetson) for clue in clues for jetson in JETSONS):
        return []
    possible = list(JETSONS)
    # A power mode can turn SMs off, so their number counts only where it fits.
    for clue in (*clues, lambda jetson: jetson.sms == sms):
        possible = list(filter(clue, possible)) or possible
    return possible


def jetpack_of(l4t_release: str) -> str:
    """From the first line of /etc/nv_tegra_release, as `4 (L4T 32.7.1)`."""
    found = re.search(r"R(\d+)\b.*?REVISION: *([\d.]+)", l4t_release)
    if not found:
        return ""
    l4t = f"L4T {found[1]}.{found[2]}"
    return next((f"{major} ({l4t})" for major, pack in JETPACKS.items() if int(found[1]) in pack.l4t), l4t)
