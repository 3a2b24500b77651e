"""The search on real timings: `benchmarks/recorded.json`, made by `python -m benchmarks.tactics record`."""

import json
import statistics
from dataclasses import replace
from pathlib import Path

from benchmarks import tactics


def test_the_cost_model_alone_beats_random_choice_on_a_convolution():
    convolution = json.loads(Path(tactics.__file__).with_name("recorded.json").read_text())["tasks"][:1]

    def mean_result(how):
        return statistics.mean(tactics.replay(convolution, how, 32, seed) for seed in range(3))

    assert mean_result(replace(tactics.RANDOM, cost_model=True)) < mean_result(tactics.RANDOM)
