"""What resuming and proposing cost in a space of a million members, beside today's spaces. No board takes part.

The large space is a stand-in for a fused pair of layers: a real variant's knobs, legality and estimate, twice over.
The space's code, the search and the store are the real ones. Timings of schedules come from a formula.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tests.farm.synthetic import true_ms
from tunefarm.boards.catalog.profiles import profile
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.partition import find_tasks
from tunefarm.compiler.variants.registry import VARIANTS, revisions
from tunefarm.compiler.variants.space import space_for
from tunefarm.compiler.variants.variant import Choices, Factors, Knob, Knobs, Traits, combinations
from tunefarm.core.device import Device
from tunefarm.core.model import ModelSpec
from tunefarm.core.records import Trial, TrialKind
from tunefarm.core.settings import JobSettings
from tunefarm.core.tuning import Outcome, Task
from tunefarm.farm.tuning.restore import restore
from tunefarm.search.search import BATCH
from tunefarm.store import jobs
from tunefarm.store.database import Database
from tunefarm.store.trials import add_trial

_SECOND = "second_"


class Pair:
    """Two tiled products in one block, so with as many threads. They work on bands, which are whole tiles of both."""

    def __init__(self, layer: Choices, names: list[str], bands: int) -> None:
        self._layer, self._names, self._bands = layer, names, bands

    def _halves(self, knobs: Knobs) -> list[Knobs]:
        return [{name: knobs[prefix + name] for name in self._names} for prefix in ("", _SECOND)]

    def members(self) -> Factors:
        first = self._layer.members()
        assert not isinstance(first, Factors)
        second = [{_SECOND + name: value for name, value in knobs.items()} for knobs in first]
        return Factors([first, second, combinations({}, band=[4 * (1 + step) for step in range(self._bands)])])

    def is_legal(self, knobs: Knobs) -> bool:
        halves = self._halves(knobs)
        same_threads = len({half["threads_down"] * half["threads_across"] for half in halves}) == 1
        return same_threads and all(knobs["band"] % one["rows"] == 0 and self._layer.is_legal(one) for one in halves)

    def estimate(self, knobs: Knobs) -> Traits:
        first, second = map(self._layer.estimate, self._halves(knobs))
        mismatch = max(first.block_rows, second.block_rows) / min(first.block_rows, second.block_rows)
        cycles = (first.cycles + second.cycles) * mismatch**0.05 * (1 + 2 / knobs["band"] + knobs["band"] / 200)
        return first._replace(cycles=cycles, added_weights=first.added_weights + second.added_weights)


@contextmanager
def only_pairs(bands: int) -> Iterator[None]:
    single = VARIANTS["gpu_staged"]

    def choices(*arguments: Any) -> Pair:
        return Pair(single.choices(*arguments), list(single.knobs), bands)

    knobs = {**single.knobs, **{_SECOND + one: knob for one, knob in single.knobs.items()}, "band": Knob()}
    others = {other: replace(variant, accepts=lambda _: False) for other, variant in VARIANTS.items()}
    space_for.cache_clear()
    try:
        with patch.dict(VARIANTS, {**others, single.name: replace(single, knobs=knobs, choices=choices)}):
            yield
    finally:
        space_for.cache_clear()


def conv_task(channels: int, filters: int, side: int) -> Task:
    g = Graph()
    return find_tasks(g.model(g.last(g.conv(g.image(1, channels, side, side), channels, filters))))[0]


def costs_ms(task: Task, device: Device, trials: int, seed: int) -> tuple[float, float]:
    """CPU time: of a proposal over so many trials, and of a resume after them, up to its first proposals."""
    with tempfile.TemporaryDirectory() as folder, Database(Path(folder), "create") as database:
        settings, spent_s = JobSettings(trials=10**6, seed=seed), 0.0
        job = jobs.add_job(database, "j", "j", ModelSpec("j"), settings, [task], device=device, revisions=revisions())
        search = restore(database, job)
        while search.spent < trials:
            started = time.process_time()
            proposals = search.propose(BATCH)
            spent_s += time.process_time() - started
            for one in proposals:
                latency_ms = true_ms(task, one.schedule)
                search.observe(one, latency_ms)
                trial = Trial(job.id, task.workload, TrialKind.SEARCH, one.schedule, Outcome.OK, latency_ms=latency_ms)
                add_trial(database, trial, device)
        space_for.cache_clear()
        started = time.process_time()
        restore(database, job).propose(BATCH)
        return 1000 * spent_s / search.spent, 1000 * (time.process_time() - started)


def list_all(task: Task, device: Device) -> tuple[int, float, float]:
    """The members; the default's estimate over the best of all; and the seconds that estimating them all takes."""
    space, started = space_for(task, device), time.process_time()
    cycles = [space.estimate(schedule).cycles for schedule in space.everything()]
    return len(cycles), space.estimate(space.default()).cycles / min(cycles), time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--list-all", action="store_true", help="count the members, and check the default; slow")
    options, task, nano = parser.parse_args(), conv_task(128, 256, 52), profile("jetson-nano")
    cases = {
        "today's, a Nano's CPU": (replace(nano, gpu=None), nullcontext()),
        "today's, a Nano's GPU": (nano, nullcontext()),
        "a pair on a Nano's GPU": (nano, only_pairs(bands=6)),
    }
    for name, (device, variants) in cases.items():
        with variants:
            if options.list_all:
                print(
                    "{}: {:,} members; default {:.3f} of the best estimate; {:.1f} s".format(
                        name, *list_all(task, device)
                    )
                )
                continue
            proposing, resuming = zip(
                *(costs_ms(task, device, options.trials, n) for n in range(options.seeds)), strict=True
            )
        spans = (f"{statistics.median(ms):.0f} ms ({min(ms):.0f} to {max(ms):.0f})" for ms in (proposing, resuming))
        print("{}: a proposal {}, a resume {}".format(name, *spans), flush=True)


if __name__ == "__main__":
    main()
