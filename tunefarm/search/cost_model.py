"""One XGBoost model for all of a job's tasks, so that what one layer teaches guides its siblings."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
import xgboost

from tunefarm.core.tuning import Resources

SAMPLE_LIMIT = 3000
_LEAST_ROWS = 8
_ROUNDS = 80
_TOTAL_STEP = 12.0
_FAILURE_PENALTY = 1.5
_PRIOR = 0.05
"""How much the belief that estimates are right weighs, in squared logarithms."""
_PARAMETERS = {
    "objective": "reg:squarederror",
    "max_depth": 6,
    "min_child_weight": 0.2,
    "lambda": 0.5,
    "subsample": 0.9,
    "colsample_bytree": 0.7,
    "max_bin": 64,
    "nthread": 1,
    "verbosity": 0,
}


@dataclass(frozen=True)
class Example:
    workload: str
    features: Sequence[float]
    latency_ms: float | None
    """None for a candidate that failed."""
    resources: Resources | None = None


class CostModel:
    """Predicts the logarithm of a time over that of its task's first example, which is as a rule the default.

    So the trees spend nothing on how tasks differ. They start from the first feature, which is the estimate of that
    same logarithm, as far as the examples bear it out.

    What ptxas reports is among its features. A draft has not been compiled, so a second model, trained on the
    candidates that were, fills those in. It does so for training too, since trees split on exact values.
    """

    def __init__(self, tasks: int, seed: int) -> None:
        self.rows_per_task = max(32, SAMPLE_LIMIT // max(1, tasks))
        self._seed = seed
        self._rng = random.Random(seed)
        self._examples: defaultdict[str, list[Example]] = defaultdict(list)
        self._first_ms: dict[str, float] = {}
        self._trust = 1.0
        self._unlearnt = 0
        self._booster: xgboost.Booster | None = None
        self._ptxas: xgboost.Booster | None = None

    @property
    def trained(self) -> bool:
        return self._booster is not None

    def add(self, example: Example) -> None:
        kept = self._examples[example.workload]
        kept.append(example)
        if example.latency_ms:
            self._first_ms.setdefault(example.workload, example.latency_ms)
        self._unlearnt += 1
        if len(kept) > self.rows_per_task:
            # The fastest quarter always stays: it is among those that the ranking matters.
            kept.sort(key=lambda one: one.latency_ms or math.inf)
            del kept[self._rng.randrange(len(kept) // 4, len(kept))]

    def refit_if_stale(self) -> None:
        """Fits less often as the sample grows, which keeps the cost a trial level."""
        size = sum(map(len, self._examples.values()))
        if self._unlearnt < max(4, size // 40):
            return
        rows = [row for workload, ms in self._first_ms.items() for row in _training_rows(self._examples[workload], ms)]
        if len(rows) < _LEAST_ROWS:
            return
        examples, labels, weights = zip(*rows, strict=True)
        features = np.array([one.features for one in examples], dtype=np.float32)
        compiled = [place for place, one in enumerate(examples) if one.resources]
        reported = np.log1p([astuple(examples[place].resources) for place in compiled])
        self._ptxas = self._fit(features[compiled], reported, _ROUNDS // 3) if compiled else None
        self._trust = _slope(features[:, 0], np.array(labels), np.array(weights))
        self._booster = self._fit(self._completed(features), labels - self._trust * features[:, 0], _ROUNDS, weights)
        self._unlearnt = 0

    def _fit(
        self, features: np.ndarray, labels: np.ndarray, rounds: int, weights: Sequence[float] | None = None
    ) -> xgboost.Booster:
        data = xgboost.DMatrix(features, label=labels, weight=weights, nthread=1)
        return xgboost.train({**_PARAMETERS, "eta": _TOTAL_STEP / rounds, "seed": self._seed}, data, rounds)

    def _completed(self, features: np.ndarray) -> np.ndarray:
        return np.hstack([features, self._ptxas.inplace_predict(features)]) if self._ptxas else features

    def predict_ms(self, workload: str, features: Sequence[Sequence[float]]) -> list[float]:
        """For a task that has no time yet, only their order means anything."""
        assert self._booster is not None
        if not features:
            return []
        table = np.array(features, dtype=np.float32)
        logs = self._booster.inplace_predict(self._completed(table)) + self._trust * table[:, 0]
        return [math.exp(value) * self._first_ms.get(workload, 1) for value in logs.tolist()]


def _slope(estimates: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    centred = estimates - np.average(estimates, weights=weights)
    return float(np.clip(((weights * centred) @ labels + _PRIOR) / ((weights * centred) @ centred + _PRIOR), 0, 1))


def _training_rows(examples: Sequence[Example], first_ms: float) -> list[tuple[Example, float, float]]:
    latencies = [one.latency_ms for one in examples if one.latency_ms]
    # A failure counts as a little worse than the slowest success: enough to steer away, too little to warp the fit.
    best_ms, failed_ms = min(latencies), max(latencies) * _FAILURE_PENALTY
    rows = []
    for one in examples:
        latency_ms = one.latency_ms or failed_ms
        rows.append((one, math.log(latency_ms / first_ms), max(0.1, best_ms / latency_ms)))
    return rows


def rank_correlation(tasks: Sequence[Sequence[tuple[float, float]]]) -> float | None:
    """Spearman's, of (predicted, measured) pairs within each task, averaged by the number of pairs.

    Pooling the tasks would flatter the model, since any model knows that a large layer is slower than a small one.
    """
    total = count = 0.0
    for pairs in tasks:
        if len(pairs) < 5:
            continue
        predicted, measured = (_ranks(column) for column in zip(*pairs, strict=True))
        if predicted.std() and measured.std():
            total += float(np.corrcoef(predicted, measured)[0, 1]) * len(pairs)
            count += len(pairs)
    return total / count if count else None


def _ranks(values: Sequence[float]) -> np.ndarray:
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2
