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
