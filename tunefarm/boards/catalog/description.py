"""From the raw facts that an agent reports to a Board."""

import hashlib
import re
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel

from tunefarm.boards.catalog import cpus
from tunefarm.boards.catalog.jetsons import CACHE_KIB, LEAST_MEMORY_GIB, Jetson, guess, jetpack_of, recognise
from tunefarm.core.device import Cpu, Device, Gpu, tvm_version
from tunefarm.core.errors import BoardRefused
from tunefarm.core.runner import Board
from tunefarm.device.onboard.system_files import read_system_file
from tunefarm.device.shared.facts import BOOT_ID
from tunefarm.target.cross_compiler import OLDEST_GLIBC

NO_GPU = "Its GPU cannot be opened"
"""How the note about a GPU that should be there begins."""
EITHER = " or "
"""Joins the models that a board may be, where nothing tells them apart."""


class Facts(BaseModel):
    """What the agent reads from files."""

    hostname: str
    hardware: str
    instance: str
    boot_id: str
    machine: str
    pointer_bits: int
    glibc: str
    cpuinfo: str
    cores: list[int]
    caches: dict[str, str]
    compatible: list[str]
    model: str
    l4t: str
    nvidia_driver: bool
    power_mode: str
    power_modes: list[str]
    simulated: bool
    gpu_clock_node: str = ""
    gpu_max_clock_mhz: float | None = None
    over_current_events: int | None = None
    memory_bytes: int = 0


class GpuFacts(BaseModel):
    name: str
    arch: int
    sms: int
    driver_version: int


class Probed(BaseModel):
    """What the agent learns once it has the runtime."""

    threads: int
    gpu: GpuFacts | None
    gpu_error: str = ""


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def describe_cpu(facts: Facts, address: str) -> Cpu:
    triple = cpus.triple(facts.machine, facts.pointer_bits)
    if triple is None:
        raise BoardRefused(
            f"The board at {address} runs {facts.pointer_bits}-bit {facts.machine} programs. "
            "tunefarm builds for x86-64, AArch64 and ARMv7.",
            address,
        )
    if _release(facts.glibc) < _release(OLDEST_GLIBC):
        raise BoardRefused(
            f"The board at {address} has {f'glibc {facts.glibc}' if facts.glibc else 'no glibc'}, and tunefarm needs "
            f"{OLDEST_GLIBC} or later. Install JetPack 4, Ubuntu 18.04, Debian 10 or something newer.",
            address,
        )
    cores = cpus.processors(facts.cpuinfo, facts.cores)
    mcpu, mattr = cpus.llvm_names(triple, cores)
    cpu = Cpu(triple, mcpu, len(facts.cores), facts.glibc, mattr, optional_features=cpus.optional_features(cores))
    l1_kib, l2_kib = CACHE_KIB.get(mcpu, (cpu.l1_bytes >> 10, cpu.l2_bytes >> 10))
    return replace(
        cpu,
        l1_bytes=cpus.cache_bytes(facts.caches.get("1")) or l1_kib << 10,
        l2_bytes=cpus.cache_bytes(facts.caches.get("2")) or l2_kib << 10,
    )


def describe_board(facts: Facts, probed: Probed, address: str, kind: Literal["agent", "stock"]) -> Board:
    gpu = None
    if found := probed.gpu:
        gpu = Gpu(f"sm_{found.arch}", found.sms, f"{found.driver_version // 1000}.{found.driver_version % 1000 // 10}")
    cpu = replace(describe_cpu(facts, address), cores=probed.threads)
    hidden = not (facts.compatible or facts.model)
    guesses = (
        guess(facts.l4t, facts.gpu_clock_node, gpu.arch if gpu else None, gpu.sms if gpu else None) if hidden else []
    )
    model, power_mode = EITHER.join(jetson.model for jetson in guesses) or _model(facts, probed), facts.power_mode
    if guesses and not power_mode and facts.gpu_max_clock_mhz:
        # This keeps the timings of two modes apart, as their names would.
        power_mode = f"GPU up to {facts.gpu_max_clock_mhz:.0f} MHz"
    memory_bytes = facts.memory_bytes or LEAST_MEMORY_GIB.get(model, 0) << 30 or None
    device = Device(model, cpu, gpu, jetpack_of(facts.l4t), power_mode, facts.simulated, tvm_version(), memory_bytes)
    # The port alone, so that a new address from DHCP leaves the board the same.
    instance = facts.instance or address.rpartition(":")[2]
    identity = hashlib.sha256(f"{facts.hardware} {instance}".encode()).hexdigest()[:16]
    is_host = bool(facts.boot_id) and facts.boot_id == read_system_file(BOOT_ID)
    name = f"{_plain(facts.hostname).partition('.')[0][:20]}-{identity[:4]}"
    return Board(identity, name, address, kind, device, is_host, _notes(facts, probed, guesses))


def _plain(text: str) -> str:
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())


def _model(facts: Facts, probed: Probed) -> str:
    if jetson := recognise(facts.compatible):
        return jetson.model
    named = (core["model name"] for core in cpus.processors(facts.cpuinfo, facts.cores) if "model name" in core)
    # Revisions of one board time alike.
    machine = re.sub(r" Rev [\d.]+$", "", facts.model) or next(named, facts.machine)
    return _plain(f"{machine} with {probed.gpu.name}" if probed.gpu else machine)


def _notes(facts: Facts, probed: Probed, guesses: list[Jetson]) -> tuple[str, ...]:
    notes = []
    if probed.gpu_error and (guesses or facts.nvidia_driver or any("tegra" in entry for entry in facts.compatible)):
        notes.append(f"{NO_GPU}, so it offers only its CPU. {probed.gpu_error}")
    if guesses:
        notes.append(
            "Its device tree is hidden, as in a container, so its model is inferred. To have its model and power mode "
            "read, run the agent outside the container, or add `--security-opt systempaths=unconfined "
            "-v /etc/nvpmodel.conf:/etc/nvpmodel.conf:ro -v /var/lib/nvpmodel:/var/lib/nvpmodel:ro`."
        )
    if facts.over_current_events:
        notes.append(
            f"It has cut its clocks for over-current {facts.over_current_events:,} times since it started. If trials "
            "count more, their timings are unsteady: try a lower power mode, which may then be no slower."
        )
    elif faster := _faster_mode(facts.power_mode, facts.power_modes):
        may_throttle = faster.startswith("MAXN") and facts.over_current_events is not None
        notes.append(
            f"It is in the power mode {facts.power_mode}, and {faster} is faster"
            f"{' unless it trips the over-current limit' if may_throttle else ''}. Tune in the mode that you will "
            "deploy in; /etc/nvpmodel.conf has the numbers for `sudo nvpmodel -m NUMBER`."
        )
    return tuple(notes)


def _faster_mode(current: str, modes: list[str]) -> str | None:
    """By name, since mode 0 is not the fastest on every board."""

    def watts(mode: str) -> float:
        found = re.search(r"(\d+)W", mode)
        return float("inf") if mode.startswith("MAXN") else int(found[1]) if found else 0

    fastest = max(modes, key=watts, default=current)
    return fastest if current in modes and watts(fastest) > watts(current) else None
