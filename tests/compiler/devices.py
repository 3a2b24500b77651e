from dataclasses import replace
from pathlib import Path

from tunefarm.boards.catalog.profiles import profile
from tunefarm.core.device import Cpu, Device
from tunefarm.sim.kernels import THIS_CPU

_HAS_AVX2 = {"avx2", "fma"} <= set(Path("/proc/cpuinfo").read_text().split())
HOST = Device("host", replace(THIS_CPU, cores=2, mattr=("+avx", "+avx2", "+fma") * _HAS_AVX2))
SIMULATED_NANO = replace(profile("jetson-nano"), cpu=THIS_CPU)
SIMULATED_ORIN = replace(profile("jetson-agx-orin"), cpu=THIS_CPU)

CPUS = {
    "sse": Device("sse", Cpu("x86_64-linux-gnu", "x86-64", 1, "2.27")),
    "avx2": Device("avx2", Cpu("x86_64-linux-gnu", "haswell", 2, "2.27", ("+avx2", "+fma"))),
    "avx512": Device("avx512", Cpu("x86_64-linux-gnu", "skylake-avx512", 16, "2.27", ("+avx512f", "+fma"))),
    "neon": Device("neon", Cpu("aarch64-linux-gnu", "cortex-a57", 4, "2.27", ("+neon",), l2_bytes=8192)),
}


def _x86(name: str, level: int, *features: str) -> Device:
    return Device(name, Cpu("x86_64-linux-gnu", f"x86-64-v{level}", 2, "2.27", ("+avx2", "+fma", *features)))


_AVX512 = ("+avx512f", "+avx512bw", "+avx512dq", "+avx512vl")
INT8_CPUS = {
    "sse": CPUS["sse"],
    "avx2": CPUS["avx2"],
    "avx vnni": _x86("avx vnni", 3, "+avxvnni"),
    "avx512": _x86("avx512", 4, *_AVX512),
    "avx512 vnni": _x86("avx512 vnni", 4, *_AVX512, "+avx512vnni"),
    "neon": CPUS["neon"],
    "sdot": Device("sdot", Cpu("aarch64-linux-gnu", "cortex-a78ae", 6, "2.27", ("+neon", "+dotprod"))),
}
"""One for each way to multiply codes."""
