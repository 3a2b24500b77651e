"""From the samples' statistics to each tensor's grid and each layer's integer weights."""

from collections.abc import Callable, Collection

import numpy as np

from tunefarm.compiler.graph.check_inputs import model_inputs
from tunefarm.compiler.int8.calibration import Calibration, Grid, IntegerWeights, fingerprint_of
from tunefarm.compiler.int8.rewrite import quantised
from tunefarm.compiler.int8.running import Tensors
from tunefarm.compiler.int8.statistics import Statistics, TensorStatistics
from tunefarm.compiler.int8.structure import Structure, by_filter, filters_of
from tunefarm.core.arrays import make
from tunefarm.core.model import Model

Progress = Callable[[str, int, int], None]
"""Is told what is being done, how much of it is done, and how much there is."""

_STEPS = 255
_LARGEST_WEIGHT = 127


def calibrate(model: Model, samples: Collection[Tensors], progress: Progress = lambda *_: None) -> Calibration:
    """It reads the samples once, one at a time, and judges neither them nor the result."""
    structure = Structure(model)
    statistics = Statistics(structure)
    for done, sample in enumerate(samples, 1):
        statistics.add(sample)
        progress("Calibrating", done, len(samples))
    return calibration_from(structure, statistics)


def quantised_blindly(model: Model, kept: Collection[str] = ()) -> Model:
    """Calibrated on seeded values. It has the right tasks, for timing and testing them, but poor answers."""
    operands = model_inputs(Structure(model).network)
    return quantised(model, calibrate(model, [{name: make(each) for name, each in operands.items()}]), kept)


def calibration_from(structure: Structure, statistics: Statistics) -> Calibration:
    network = structure.network
    forms = structure.forms()
    grids: dict[str, Grid] = {}
    for name in (name for name in (*network.inputs, *network.producer) if name in forms.coded):
        if name in structure.moves and forms.only_codes(name):
            move = structure.moves[name]
            parts = zip(*(grids[source] for source in move.sources), strict=True)
            grids[name] = Grid(*(np.concatenate(part)[move.channels] for part in parts))
        else:
            grids[name] = _grid(statistics.tensors[name])
    weights = {}
    for name, conv in structure.layers.items():
        step = by_filter(grids[conv.source].step, conv)[:, :, None, None]
        exact = filters_of(conv, network).astype(np.float64) * step
        scale = np.maximum(np.abs(exact).max((1, 2, 3)) / _LARGEST_WEIGHT, 1e-20)
        codes = np.rint(exact / scale[:, None, None, None])
        lost = (exact - codes * scale[:, None, None, None]) / step
        bias = np.ravel(network.constants.get(conv.bias, 0))
        bias = bias + (lost.sum((2, 3)) * by_filter(statistics.tensors[conv.source].mean, conv)).sum(1)
        weights[name] = IntegerWeights(codes.astype(np.int8), scale.astype(np.float32), bias.astype(np.float32))
    return Calibration(grids, weights, fingerprint_of(structure))


def _grid(seen: TensorStatistics) -> Grid:
    low = np.maximum(seen.below.largest, 0)
    width = np.maximum(seen.above.largest, 0) + low
    step = np.maximum(width, max(width.max() / 256, 1e-10)) / _STEPS
    return Grid(step.astype(np.float32), (np.rint(low / step) - 128).astype(np.float32))
