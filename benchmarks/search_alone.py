"""The two searches in one schedule space, stock's: how soon does ours reach stock's result on a channels-last layer?

Ours runs with the builder pool, the runner and the timing policy of a job. Afterwards stock's winner and each schedule
that led our search are timed again, in turn, so that neither side's own records decide.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import stock, stock_space
from benchmarks.layers import LAYERS, Layer, this_machine
from tunefarm.core.runner import MeasureRequest, Runner, Timing
from tunefarm.core.settings import JobSettings
from tunefarm.core.tuning import Build, Outcome, Task
from tunefarm.farm.builders.cores import default_builders
from tunefarm.farm.builders.local import LocalBuilders
from tunefarm.farm.tuning.timing import timing
from tunefarm.search.progress import Limits
from tunefarm.search.search import Search


class Stopwatch:
    def __init__(self, layer: Layer, runner: Runner) -> None:
        self._runner, self._expected = runner, stock_space.expected(layer)

    def latency_ms(self, build: Build, how: Timing) -> float | None:
        request = MeasureRequest(
            build.library, stock_space.KERNEL, build.inputs, build.outputs, self._expected, how, 10
        )
        result = self._runner.measure(request)
        return statistics.median(result.samples_ms) if result.outcome == Outcome.OK else None

    def in_turn_ms(self, builds: Sequence[Build]) -> list[float]:
        rounds = [[self.latency_ms(build, Timing(1, 30)) for build in builds] for _ in range(11)]
        return [statistics.median(column) for column in zip(*rounds, strict=True)]


def run_stock(layer: Layer, runner: Runner, trials: int, seed: int) -> tuple[float, Build]:
    device, function = runner.board.device, stock_space.function(layer)
    target = stock.target_for(device)
    with tempfile.TemporaryDirectory() as folder, stock.farm(Path(folder)) as arguments:
        started = time.monotonic()
        database = stock.ms.tune_tir(function, target, max_trials_global=trials, seed=seed, **arguments)
        tuning_s = time.monotonic() - started
        scheduled = stock.ms.tir_integration.compile_tir(database, function, target)
    return tuning_s, stock_space.build_scheduled(layer, scheduled.mod["main"], device)


def run_ours(layer: Layer, runner: Runner, limit_s: float, seed: int) -> list[tuple[float, int, Build]]:
    """Each new leader, with the seconds and the trials that had passed."""
    started, device, watch = time.monotonic(), runner.board.device, Stopwatch(layer, runner)
    task = Task("layer", str(layer), 1, layer.flops, "")
    search = Search([(task, stock_space.StockSpace(layer, device))], Limits(10**6), seed)
    progress, leaders, codes = search.tasks[task.workload], [], set()
    with LocalBuilders(default_builders(), 60) as builders:
        while (elapsed_s := time.monotonic() - started) < limit_s:
            proposals = search.propose(6 * builders.workers, elapsed_s / limit_s)
            futures = [builders.submit(stock_space.build, layer, one.schedule, device) for one in proposals]
            builds = [None if future.exception() else future.result() for future in futures]
            for proposal, build in zip(proposals, builds, strict=True):
                if build and build.code_hash in codes:
                    search.withdraw(proposal)
                    continue
                codes.add(build and build.code_hash)
                latency_ms = build and watch.latency_ms(build, timing(JobSettings(), progress.best_ms, 1))
                if latency_ms and latency_ms < progress.best_ms:
                    leaders.append((time.monotonic() - started, progress.spent + 1, build))
                search.observe(proposal, latency_ms)
    return leaders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=len(LAYERS), help="how many of the three layers")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=192)
    parser.add_argument("--share", type=float, default=0.3, help="of stock's time, that ours may take")
    options = parser.parse_args()
    with this_machine() as runner:
        for layer in LAYERS[: options.layers]:
            shares = []
            for seed in range(1, options.seeds + 1):
                stock_s, winner = run_stock(layer, runner, options.trials, seed)
                leaders = run_ours(layer, runner, options.share * stock_s, seed)
                stock_ms, *ours_ms = Stopwatch(layer, runner).in_turn_ms([winner, *(one[2] for one in leaders)])
                reached = next((one for one, ms in zip(leaders, ours_ms, strict=True) if ms <= stock_ms), None)
                shares.append(reached[0] / stock_s if reached else float("inf"))
                verdict = f"reached after {reached[0]:.0f} s and {reached[1]} trials" if reached else "not reached"
                print(
                    f"{layer} seed {seed}: stock {stock_ms:.2f} ms in {stock_s:.0f} s; {verdict}; "
                    f"ours ends at {ours_ms[-1]:.2f} ms",
                    flush=True,
                )
            print(f"{layer}: median share of stock's time {statistics.median(shares):.2f}", flush=True)


if __name__ == "__main__":
    main()
