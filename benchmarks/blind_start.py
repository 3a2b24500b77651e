"""How soon a search recovers on a chip that the estimates get wrong, beside random search.

    python -m benchmarks.blind_start MODEL [--trials 100 200 400] [--best BUNDLE]

Every estimate is replaced by seeded noise, so the defaults are arbitrary. Real kernels are then built and timed here,
each beside its task's leader. After each number of trials, the whole model of the leaders is timed in pairs against
the best known bundle: `--best`, or else the one that the true estimates choose. Layers are merged as in it.
"""

import argparse
import hashlib
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.layers import this_machine
from benchmarks.models import BenchModel, gain_text
from benchmarks.tactics import RANDOM
from tunefarm.bundle import read_graph
from tunefarm.compiler.graph.describe import count_flops
from tunefarm.compiler.variants.registry import VARIANTS
from tunefarm.compiler.variants.space import space_for
from tunefarm.compiler.variants.variant import Knobs, Traits
from tunefarm.core.pairs import Verdict, gain_of, verdict
from tunefarm.core.runner import Runner, Timing
from tunefarm.core.tuning import Build, Task
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.cores import default_builders
from tunefarm.farm.builders.local import Builders, LocalBuilders
from tunefarm.farm.tuning.trial import time_candidate
from tunefarm.search.progress import Limits
from tunefarm.search.proposals import Proposal, Tactics
from tunefarm.search.search import Search

_SPREAD = 4
"""The scrambled estimates of one task lie within this factor."""
_BATCH = 12


class Scrambled:
    """A variant's choices, with estimates that say nothing."""

    def __init__(self, choices: Any, definition: Any, *rest: Any) -> None:
        self._own, self._flops = choices(definition, *rest), max(1, count_flops(definition))
        self.members, self.is_legal = self._own.members, self._own.is_legal

    def estimate(self, knobs: Knobs) -> Traits:
        digest = hashlib.sha256(repr((self._flops, sorted(knobs.items()))).encode()).digest()
        cycles = self._flops * _SPREAD ** (int.from_bytes(digest[:4]) / 2**32)
        return self._own.estimate(knobs)._replace(cycles=cycles, memory_share=0)


def scramble_estimates() -> None:
    """Of this process. Builders need none."""
    for name, variant in VARIANTS.items():
        VARIANTS[name] = replace(variant, choices=partial(Scrambled, variant.choices))
    space_for.cache_clear()


class Tuner:
    """A job's search and its rule for leaders, with no store."""

    def __init__(self, model: BenchModel, runner: Runner, builders: Builders, tactics: Tactics, trials: int) -> None:
        self._model, self._runner, self._builders = model, runner, builders
        spaces = [(task, space_for(task, model.device)) for task in model.tasks]
        self._search = Search(spaces, Limits(trials), 0, tactics)
        self._checks = {task: calls.checks_of(task).varied for task in model.tasks}
        self._leaders: dict[Task, tuple[Build, float]] = {}
        self._try([Proposal(task, one.default(), one.features(one.default())) for task, one in spaces], spends=False)

    def leaders_after(self, budgets: Sequence[int]) -> Iterator[dict[Task, Build]]:
        for budget in budgets:
            while proposals := self._search.propose(min(_BATCH, budget - self._search.spent)):
                self._try(proposals, spends=True)
            yield {task: build for task, (build, _) in self._leaders.items()}

    def _try(self, proposals: Sequence[Proposal], spends: bool) -> None:
        builds = [partial(calls.build_candidate, one.task, one.schedule, self._model.device) for one in proposals]
        for proposal, build in zip(proposals, self._builders.call_all(builds), strict=True):
            self._search.observe(proposal, self._latency_ms(proposal.task, build), spends=spends)

    def _latency_ms(self, task: Task, build: Build) -> float:
        request = self._checks[task].request(build, Timing(), 60)
        if task not in self._leaders:
            self._leaders[task] = build, statistics.median(self._runner.measure(request).samples_ms)
            return self._leaders[task][1]
        leader, leader_ms = self._leaders[task]
        request = replace(request, incumbent=self._checks[task].request(leader, Timing(), 60))
        _, samples = time_candidate(self._runner.measure, request)
        latency_ms = leader_ms / gain_of(samples).ratio
        if verdict(samples) == Verdict.WINS:
            self._leaders[task] = build, latency_ms
        return latency_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a .cfg, an .onnx or a built-in name")
    parser.add_argument("--trials", type=int, nargs="+", default=[0, 100, 200, 400, 800])
    parser.add_argument("--random-trials", type=int, default=1 << 30, help="where random search stops")
    parser.add_argument("--best", type=Path, help="a tuned bundle of the model")
    parser.add_argument("--samples", type=int, default=6)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        this_machine() as runner,
        LocalBuilders(default_builders(), 120) as builders,
    ):
        merged = [kernel["name"] for kernel in read_graph(options.best)["kernels"]] if options.best else []
        model = BenchModel(options.model, runner.board.device, merged)
        best = options.best or model.write(model.defaults(), Path(scratch, "best"))
        scramble_estimates()
        print("| Search | Trials | The model's time over the best known |\n|-|-:|-|")
        for name, tactics, most in (("a job's", Tactics(), 1 << 30), ("random", RANDOM, options.random_trials)):
            budgets = [budget for budget in sorted(options.trials) if budget <= most]
            tuner = Tuner(model, runner, builders, tactics, budgets[-1])
            for budget, leaders in zip(budgets, tuner.leaders_after(budgets), strict=True):
                found = model.write(leaders, Path(scratch, "found"))
                print(f"| {name} | {budget} | {gain_text(runner, found, best, options.samples)[1]} |", flush=True)


if __name__ == "__main__":
    main()
