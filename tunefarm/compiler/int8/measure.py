"""How far a model's answers move when it is quantised. No measure needs labels."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tunefarm.compiler.int8.running import Tensors
from tunefarm.core.arrays import Array

DEFAULT_MAX_LOSS = 0.05


class Movement(NamedTuple):
    """On one sample. Several samples' loss is their summed amounts over their summed weights."""

    amount: float
    weight: float
    """How much there was to move, such as the sum of the boxes' scores."""


@dataclass(frozen=True)
class Measure:
    subject: str
    """What it says that int8 moves: `the boxes`."""
    compare: Callable[[Tensors, Tensors], Movement]
    """Takes the quantised model's outputs, and then the float model's."""
    finds_enough: Callable[[Iterable[Tensors]], bool] = lambda _: True
    """Whether these outputs of the float model give it enough to judge by."""


def loss_of(movements: Collection[Movement]) -> float:
    """From 0 to 1."""
    weight = sum(each.weight for each in movements)
    return sum(each.amount for each in movements) / weight if weight else 0.0


def of_outputs(unordered: Collection[str] = ()) -> Measure:
    """For any model. The outputs in `unordered` are sorted first, since near ties swap their rows."""
    return Measure("the outputs", partial(_outputs_moved, unordered))


def _outputs_moved(unordered: Collection[str], got: Tensors, wanted: Tensors) -> Movement:
    errors = [
        _error(*(np.sort(side[name], None) if name in unordered else side[name] for side in (got, wanted)))
        for name in wanted
    ]
    return Movement(max(errors), 1.0)


def _error(got: Array, wanted: Array) -> float:
    """The RMS error as a share of the values' spread; for whole numbers, the share of them that change."""
    if wanted.dtype.kind != "f":
        return np.count_nonzero(got != wanted) / max(wanted.size, 1)
    finite = np.isfinite(wanted)
    if not finite.any():
        return 0.0
    exact = wanted[finite].astype(np.float64)
    error = float(np.sqrt(np.square(got[finite] - exact).mean()))
    # A single value has no spread, and may be near 0 by chance. It is taken for a score or a logit.
    spread = float(exact.std()) or max(abs(float(exact[0])), 1.0)
    return error / spread if error < spread else 1.0
