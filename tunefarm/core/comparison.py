"""A model's time in several engines, taken in turn on one board."""

from dataclasses import dataclass
from typing import Literal

Engine = Literal["tunefarm", "tunefarm-default", "tensorrt", "tensorrt-dla", "onnxruntime"]


@dataclass(frozen=True)
class EngineRow:
    """One entry of `compare --json`. Where the engine did not run, `note` says why and every figure is None."""

    engine: Engine
    precision: str
    note: str
    simulated: bool
    median_ms: float | None = None
    range_ms: tuple[float, float] | None = None
    """The fastest and the slowest turn."""
    ratio: float | None = None
    """Its latency over the tuned bundle's, so above 1 tunefarm is faster."""
    ratio_range: tuple[float, float] | None = None
    """The 95% interval."""
    build_s: float | None = None
    memory_bytes: int | None = None
    energy_mj: float | None = None
    idle_mw: float | None = None


@dataclass(frozen=True)
class Comparison:
    board: str
    device: str
    measured_at: float
    trials_done: int
    rows: tuple[EngineRow, ...]
