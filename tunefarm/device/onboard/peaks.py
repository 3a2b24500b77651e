"""What a board can do at best, from three probe kernels. `tunefarm.compiler.loops.probes` has their loops."""

from typing import Any, Callable, Dict, Mapping

MULTIPLY_ADD, READ, LAUNCH = "probe_multiply_add", "probe_read", "probe_launch"
CHAIN_LENGTH = 1024
"""Multiply-adds for each element."""
CHAIN_GRAIN = 12288
READ_FOLD = 16
"""Elements read for each one written."""
READ_GRAIN = 4096
LAUNCH_ELEMENTS = 256
FLOAT32_BYTES = 4
SAMPLES, SAMPLE_MS = 7, 10.0

LONG_RUN_MS = 2.0
"""Beside this, a launch costs nothing."""
LARGEST_FOOTPRINT_BYTES = 256 << 20
"""Beyond any cache."""

Probe = Callable[[str, int, int], float]
"""From a kernel's name and the elements of its input and its output, to the least of SAMPLES timings, in ms."""


def measure_peaks(probe: Probe, most_bytes: int = LARGEST_FOOTPRINT_BYTES) -> Dict[str, Any]:
    """Bandwidth is measured on more and more memory, up to `most_bytes`, since caches make less of it faster."""
    elements = CHAIN_GRAIN
    while True:
        chains_ms = probe(MULTIPLY_ADD, elements, elements)
        if chains_ms >= LONG_RUN_MS or elements * FLOAT32_BYTES * 8 > LARGEST_FOOTPRINT_BYTES:
            break
        elements *= 4
    grain_bytes = READ_GRAIN * (READ_FOLD + 1) * FLOAT32_BYTES
    most_grains = max(1, min(most_bytes, LARGEST_FOOTPRINT_BYTES) // grain_bytes)
    bandwidths = []
    for grains in sorted({min(4**power, most_grains) for power in range(most_grains.bit_length())}):
        read_ms = probe(READ, grains * READ_GRAIN * READ_FOLD, grains * READ_GRAIN)
        bandwidths.append({"bytes": grains * grain_bytes, "gb_per_s": grains * grain_bytes / read_ms / 1e6})
    return {
        "gflops": 2 * CHAIN_LENGTH * elements / chains_ms / 1e6,
        "bandwidths": bandwidths,
        "launch_ms": probe(LAUNCH, LAUNCH_ELEMENTS, LAUNCH_ELEMENTS),
    }


def gb_per_s(peaks: Mapping[str, Any], footprint_bytes: float) -> float:
    """For data that is used again after so many bytes: the best seen from the next smaller footprint up."""
    measured = peaks["bandwidths"]
    nearest = max((one["bytes"] for one in measured if one["bytes"] <= footprint_bytes), default=0)
    return float(max(one["gb_per_s"] for one in measured if one["bytes"] >= nearest))


def probe_operand(elements: int) -> Dict[str, Any]:
    return {"shape": [elements], "dtype": "float32", "seed": 1, "offset": 0.0, "scale": 1.0}


def peaks_line(peaks: Mapping[str, Any]) -> str:
    widest = peaks["bandwidths"][-1]
    return (
        f"{peaks['gflops']:.0f} GFLOPS, {widest['gb_per_s']:.1f} GB/s over {widest['bytes'] / 1e6:.0f} MB, "
        f"{1000 * peaks['launch_ms']:.1f} us a launch"
    )
