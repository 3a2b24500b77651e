"""A comparison as a table and in words, for the command and for the report."""

from tunefarm.core.comparison import Comparison, EngineRow
from tunefarm.report.data.quantities import MISSING, duration, number

HEADERS = ("Engine", "Precision", "Median (ms)", "Turns (ms)", "Against ours", "Build", "Memory (MB)", "Energy (mJ)")
_PEERS = {"tensorrt": "TensorRT", "tensorrt-dla": "TensorRT on the DLA", "onnxruntime": "ONNX Runtime"}


def cells(row: EngineRow) -> tuple[str, ...]:
    """In the order of HEADERS."""
    return (
        row.engine,
        row.precision,
        number(row.median_ms),
        " to ".join(map(number, row.range_ms)) if row.range_ms else MISSING,
        f"{row.ratio:.2f}×" if row.ratio else MISSING,
        duration(row.build_s) if row.build_s else MISSING,
        number(row.memory_bytes and row.memory_bytes / 1e6),
        number(row.energy_mj),
    )


def _verdict(row: EngineRow) -> str:
    assert row.ratio and row.ratio_range
    (low, high), peer = row.ratio_range, f"{_PEERS[row.engine]} in {row.precision}"
    if low <= 1 <= high:
        return f"No difference from {peer} was measured: {row.ratio:.2f}× (95% interval {low:.2f} to {high:.2f})."
    if low > 1:
        return f"tunefarm is {row.ratio:.2f}× as fast as {peer} (95% interval {low:.2f} to {high:.2f})."
    interval = f"95% interval {1 / high:.2f} to {1 / low:.2f}"
    return f"tunefarm is slower than {peer}, which is {1 / row.ratio:.2f}× as fast ({interval})."


def sentences(comparison: Comparison) -> list[str]:
    """The fastest peer first, so that a loss is never below a win."""
    rows = comparison.rows
    if any(row.simulated for row in rows):
        return ["The board is simulated, so these timings say nothing about which engine is faster on a real one."]
    peers = sorted((row for row in rows if row.engine in _PEERS and row.ratio), key=lambda row: row.ratio or 0)
    found = list(map(_verdict, peers)) or ["There is no verdict: it takes both the tuned bundle and another engine."]
    if idle_mw := next((row.idle_mw for row in rows if row.idle_mw), None):
        found.append(f"Energy is for one frame, beyond the idle draw of {number(idle_mw, ' mW')}.")
    return found
