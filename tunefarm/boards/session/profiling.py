"""A bundle's profile on a leased board."""

from pathlib import Path
from typing import Any

from tunefarm.bundle import read_graph, read_inputs, read_probes
from tunefarm.core.errors import TunefarmError
from tunefarm.core.operands import Operand, TensorType
from tunefarm.core.runner import MeasureRequest, Runner, Timing
from tunefarm.core.tuning import Outcome
from tunefarm.device.onboard import peaks
from tunefarm.device.onboard.power import NO_ENERGY
from tunefarm.device.onboard.profile import PROFILE_S, explain, profile_rounds

_PROBE_TIMEOUT_S = 60


def profile_on_board(runner: Runner, folder: Path, energy: bool = True, span_s: float = PROFILE_S) -> dict[str, Any]:
    board, graph, probes = runner.board, read_graph(folder), read_probes(folder)

    def probe(kernel: str, read: int, written: int) -> float:
        assert probes is not None
        tensors = (Operand(**peaks.probe_operand(read)),), (TensorType((written,)),)
        timing = Timing(peaks.SAMPLES, peaks.SAMPLE_MS)
        result = runner.measure(MeasureRequest(probes, kernel, *tensors, (), timing, _PROBE_TIMEOUT_S, 0))
        if result.outcome != Outcome.OK:
            raise TunefarmError(f"The peaks of {board.name} cannot be measured: {result.error}")
        return min(result.samples_ms)

    inputs = read_inputs(graph, None)
    frame_ms = min(runner.run_bundle(folder, inputs, 1).samples_ms)
    ran = runner.run_bundle(folder, inputs, 1, profile=profile_rounds(frame_ms, span_s), energy=energy)
    assert ran.profile is not None
    measured = peaks.measure_peaks(probe, graph["memory"]["bytes"]) if probes else None
    return explain(graph, ran.profile, measured, ran.energy or NO_ENERGY, graph["simulated"] or board.device.simulated)
