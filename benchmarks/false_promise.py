"""Why a search promises more than a model gains: how much of it is luck, and how much the setting.

    python -m benchmarks.false_promise MODEL [--layers 6] [--schedules 100]

Schedules of the model's slowest layers are timed three ways: alone, alone beside the default, and inside the model
beside the default model. Each way is taken twice, so that a choice made on one pass is judged on the other.
"""

import argparse
import itertools
import random
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.layers import this_machine
from benchmarks.models import BenchModel
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.pairs import sample_of
from tunefarm.core.runner import Runner, Timing
from tunefarm.core.tuning import Build, Schedule, Task
from tunefarm.farm.builders import calls
from tunefarm.farm.tuning.pairing import turns_of
from tunefarm.farm.tuning.weights import weight_bytes

_PASSES = 2
_SPAN_MS = 150


def schedules_of(task: Task, model: BenchModel, count: int) -> list[Schedule]:
    """The default first. Half have the best estimates, and half are drawn as a search draws them."""
    space, rng = space_for(task, model.device), random.Random(0)
    drawn = (space.sample(rng) for _ in range(20 * count))
    listed = (space.default(), *itertools.islice(space.everything(), count // 2), *drawn)
    return list({one.hash: one for one in listed}.values())[:count]


def slowest_layers(model: BenchModel, calls_ms: np.ndarray, count: int, schedules: int) -> list[Task]:
    """No two are neighbours, so that each meets the default kernels on both sides."""
    chosen: list[Task] = []
    for task in sorted(model.tasks, key=lambda one: -calls_ms[model.places(one)].sum()):
        taken = {place + step for one in chosen for place in model.places(one) for step in (-1, 1)}
        if taken.isdisjoint(model.places(task)) and len(schedules_of(task, model, schedules)) == schedules:
            chosen.append(task)
    return chosen[:count]


def gains_alone(runner: Runner, model: BenchModel, task: Task, builds: Sequence[Build]) -> np.ndarray:
    """The logarithms of each schedule's gain over the default: unpaired, and then paired."""
    check, all_bytes = calls.checks_of(task).varied, sum(weight_bytes(one, {}) for one in model.tasks)
    weights = {place: all_bytes for place, argument in enumerate(definition_of(task).inputs) if argument.weight}
    requests = [replace(check.request(build, Timing(), 60), reuse_bytes=weights) for build in builds]
    unpaired = np.log([statistics.median(runner.measure(request).samples_ms) for request in requests])
    paired = [np.log(runner.measure(replace(one, incumbent=requests[0])).ratios).mean() for one in requests]
    return np.array([unpaired[0] - unpaired, np.negative(paired)])


def gains_in_model(
    runner: Runner, model: BenchModel, default: Path, other: Path, tasks: Sequence[Task], swapped: bool
) -> list[list[float]]:
    """For each task: its own calls' gain, and that gain with what the following calls won or lost."""
    old, new = (
        one.times_ms
        for one in turns_of(runner, [default, other], model.inputs, _SPAN_MS, swapped=swapped, each_call=True)
    )
    found = []
    for own in map(model.places, tasks):
        after = [place + 1 for place in own if place + 1 < old.shape[1] and place + 1 not in own]
        old_ms, new_ms = old[:, own].sum(axis=1), new[:, own].sum(axis=1)
        shifted_ms = np.median(new[:, after].sum(axis=1) - old[:, after].sum(axis=1))
        found.append([sample_of(old_ms, new_ms), sample_of(old_ms, new_ms + shifted_ms)])
    return found


def _judged(chooser: np.ndarray, judge: np.ndarray) -> float:
    """Both have a row for each pass. Each pass chooses once, and is judged by the other."""
    return float(np.exp(np.mean([judge[1 - one, chooser[one].argmax()] for one in range(_PASSES)])))


def row_of(gains: np.ndarray) -> Mapping[str, float]:
    """`gains` go by way, pass and schedule."""
    unpaired, paired, own, with_next = gains
    return {
        "Alone: promised": float(np.exp(unpaired.max(axis=1).mean())),
        "in fresh pairs": _judged(unpaired, paired),
        "in the model": _judged(unpaired, with_next),
        "In pairs: promised": float(np.exp(paired.max(axis=1).mean())),
        "in fresh pairs ": _judged(paired, paired),
        "in the model ": _judged(paired, with_next),
        "Chosen in the model: its own calls": _judged(own, own),
        "with the next calls": _judged(own, with_next),
    }


def measure(runner: Runner, model: BenchModel, layers: int, count: int, scratch: Path) -> dict[Task, np.ndarray]:
    defaults = model.defaults()
    default = model.write(defaults, scratch / "default")
    calls_ms = np.median(runner.take_turns([default], model.inputs, 500, each_call=True)[0].times_ms, axis=0)
    tasks = slowest_layers(model, calls_ms, layers, count)
    built = model.build([(task, schedule) for task in tasks for schedule in schedules_of(task, model, count)])
    builds = {task: built[place * count : (place + 1) * count] for place, task in enumerate(tasks)}
    gains = np.zeros((len(tasks), 4, _PASSES, count))
    for number, (place, task) in itertools.product(range(_PASSES), enumerate(tasks)):
        gains[place, :2, number] = gains_alone(runner, model, task, builds[task])
    for index in range(count):
        other = model.write(defaults | {task: builds[task][index] for task in tasks}, scratch / "other")
        for number in range(_PASSES):
            gains[:, 2:, number, index] = gains_in_model(runner, model, default, other, tasks, swapped=bool(number))
    return dict(zip(tasks, gains, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a .cfg, an .onnx or a built-in name")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--schedules", type=int, default=100)
    parser.add_argument("--save", type=Path, help="an .npz file for every gain's logarithm")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, this_machine() as runner:
        model = BenchModel(options.model, runner.board.device)
        found = measure(runner, model, options.layers, options.schedules, Path(scratch))
    if options.save:
        np.savez(options.save, **{task.name: gains for task, gains in found.items()})
    rows = {task.name: row_of(gains) for task, gains in found.items()}
    columns = list(next(iter(rows.values())))
    rows["Geometric mean"] = {name: statistics.geometric_mean(row[name] for row in rows.values()) for name in columns}
    print(f"| Gain over the default | {' | '.join(columns)} |\n|-{'|-:' * len(columns)}|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{value:.3f}' for value in row.values())} |")


if __name__ == "__main__":
    main()
