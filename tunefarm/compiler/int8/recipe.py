"""From the samples' statistics to each tensor's grid and each layer's integer weights."""

from collections.abc import Collection

from tunefarm.compiler.graph.check_inputs import model_inputs
from tunefarm.compiler.int8.calibration import Calibration, fingerprint_of
from tunefarm.compiler.int8.grids import choose_grids
from tunefarm.compiler.int8.rewrite import quantised
from tunefarm.compiler.int8.running import Tensors
from tunefarm.compiler.int8.statistics import Statistics
from tunefarm.compiler.int8.structure import Structure
from tunefarm.compiler.int8.weights import round_weights
from tunefarm.core.arrays import make
from tunefarm.core.model import Model


def calibrate(model: Model, samples: Collection[Tensors]) -> Calibration:
    """It reads the samples once, one at a time, and judges neither them nor the result."""
    structure = Structure(model)
    statistics = Statistics(structure)
    for sample in samples:
        statistics.add(sample)
    return calibration_from(structure, statistics)


def quantised_blindly(model: Model, kept: Collection[str] = ()) -> Model:
    """Calibrated on seeded values. It has the right tasks, for timing and testing them, but poor answers."""
    operands = model_inputs(Structure(model).network)
    return quantised(model, calibrate(model, [{name: make(each) for name, each in operands.items()}]), kept)


def calibration_from(structure: Structure, statistics: Statistics) -> Calibration:
    grids = choose_grids(structure, statistics)
    weights = {
        name: round_weights(conv, structure.network, grids[conv.source], statistics.tensors[conv.source])
        for name, conv in structure.layers.items()
    }
    return Calibration(grids, weights, fingerprint_of(structure))
