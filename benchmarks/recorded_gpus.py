"""Replays a job's search on whole schedule spaces that were timed on real GPUs, so the optimum is known.

    python -m benchmarks.recorded_gpus FILE... [--trials 25 50 100] [--seeds 10] [--json]

A FILE is CSV, perhaps compressed: a column for each knob, and `time_ms`, which is empty where a schedule failed. The
knobs are the only features. `best_over_optimum` is the mean over the files and the seeds,
after the largest number of trials.
"""

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from benchmarks.tactics import RANDOM
from tunefarm.core.tuning import Schedule, Task
from tunefarm.search.progress import Limits
from tunefarm.search.proposals import Tactics
from tunefarm.search.search import BATCH, Search

SEARCHES = {"random choice": RANDOM, "XGBoost alone": Tactics(uncertainty=False), "a job's search": Tactics()}


class WholeSpace:
    def __init__(self, path: Path) -> None:
        table = pd.read_csv(path).dropna(how="all")
        times_ms = pd.to_numeric(table.pop("time_ms"))
        if not (times_ms > 0).any():
            raise ValueError("no row has a time")
        self.optimum_ms = times_ms[times_ms > 0].min()
        whole = pd.api.types.is_integer_dtype
        table = table.apply(lambda knob: knob if whole(knob) else pd.factorize(knob, sort=True)[0])
        self._names, rows = list(table), list(table.itertuples(index=False, name=None))
        self._times_ms = {row: time_ms if time_ms > 0 else None for row, time_ms in zip(rows, times_ms, strict=True)}
        self._rows, self._settings = list(self._times_ms), [sorted(set(column)) for column in zip(*rows, strict=True)]

    def _schedule(self, row: tuple[int, ...]) -> Schedule:
        return Schedule("recorded", dict(zip(self._names, row, strict=True)))

    def time_ms(self, schedule: Schedule) -> float | None:
        return self._times_ms[self.features(schedule)]

    def sample(self, rng: random.Random) -> Schedule:
        return self._schedule(rng.choice(self._rows))

    def neighbours(self, schedule: Schedule) -> Sequence[Schedule]:
        row = self.features(schedule)
        moves = ((*row[:at], value, *row[at + 1 :]) for at, values in enumerate(self._settings) for value in values)
        return [self._schedule(move) for move in moves if move != row and move in self._times_ms]

    def everything(self) -> Iterator[Schedule]:
        return map(self._schedule, self._rows)

    def features(self, schedule: Schedule) -> tuple[int, ...]:
        return tuple(schedule.knobs.values())


def replay(space: WholeSpace, tactics: Tactics, trials: int, seed: int) -> list[float]:
    """The best so far over the optimum, after each trial."""
    search, found = Search([(Task("task", "task", 1, 1, ""), space)], Limits(trials), seed, tactics), []
    while proposals := search.propose(BATCH):
        for proposal in proposals:
            search.observe(proposal, space.time_ms(proposal.schedule))
            found.append(search.tasks["task"].best_ms / space.optimum_ms)
    return found


def measure(spaces: dict[str, WholeSpace], tactics: Tactics, budgets: Sequence[int], seeds: int) -> dict:
    started = time.process_time()
    runs = {name: [replay(one, tactics, max(budgets), seed) for seed in range(seeds)] for name, one in spaces.items()}
    every = [run for own in runs.values() for run in own]
    by_seed = [statistics.mean(run[-1] for run in same) for same in zip(*runs.values(), strict=True)]
    return {
        "best_over_optimum": statistics.mean(by_seed),
        "standard_error": statistics.stdev(by_seed) / seeds**0.5 if seeds > 1 else None,
        "proposal_ms": 1000 * (time.process_time() - started) / sum(map(len, every)),
        "by_trials": {budget: statistics.mean(run[:budget][-1] for run in every) for budget in budgets},
        "by_file": {name: statistics.mean(run[-1] for run in own) for name, own in runs.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--trials", type=int, nargs="+", default=[25, 50, 100])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--json", action="store_true", help="a job's search, with random choice's figure beside it")
    options, spaces = parser.parse_args(), {}
    if min(*options.trials, options.seeds) < 1:
        parser.error("--trials and --seeds must be at least 1")
    for path in options.files:
        try:
            spaces[str(path)] = WholeSpace(path)
        except (OSError, ValueError, KeyError) as error:
            sys.exit(f"{path} cannot be used ({error}). Give a CSV file with a column for each knob, and time_ms.")
    if options.json:
        ours, chance = (measure(spaces, each, options.trials, options.seeds) for each in (Tactics(), RANDOM))
        print(json.dumps({**ours, "random_best_over_optimum": chance["best_over_optimum"]}))
        return
    print("| Search |", *(f"{budget} trials |" for budget in options.trials), "Standard error | A proposal |")
    print("|-" * (3 + len(options.trials)) + "|")
    for name, tactics in SEARCHES.items():
        result = measure(spaces, tactics, options.trials, options.seeds)
        means = (f"{mean:.3f} |" for mean in result["by_trials"].values())
        print(
            f"| {name} |", *means, f"{result['standard_error'] or 0:.3f} | {result['proposal_ms']:.1f} ms |", flush=True
        )


if __name__ == "__main__":
    main()
