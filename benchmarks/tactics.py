"""What each part of the search adds, on recorded trials.

python -m benchmarks.tactics record FILE      times a random sample of three layers' spaces here, beside their defaults
python -m benchmarks.tactics replay FILE      searches those records with parts turned off, with no board

The FILE to replay may also be the report.json of the hardware kit.
"""

import argparse
import json
import random
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.layers import LAYERS, this_machine
from tunefarm.compiler.graph.partition import find_tasks
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.model import ModelSpec
from tunefarm.core.runner import Runner, Timing
from tunefarm.core.tuning import Schedule, Task
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.cores import default_builders
from tunefarm.farm.builders.local import Builders, LocalBuilders
from tunefarm.farm.kit.scope import rated_devices
from tunefarm.models import load_model
from tunefarm.search.progress import Limits
from tunefarm.search.proposals import Proposal, Tactics
from tunefarm.search.search import Search

RANDOM = Tactics(cost_model=False, uncertainty=False)
STEPS = {
    "random choice": RANDOM,
    "XGBoost alone": replace(RANDOM, cost_model=True),
    "and uncertainty (a job's search)": Tactics(),
    "all but XGBoost": Tactics(cost_model=False),
}
_NEAREST = 8


def record_task(task: Task, size: int, runner: Runner, builders: Builders) -> dict:
    device, rng = runner.board.device, random.Random(0)
    space = space_for(task, device)
    drawn = (space.default(), *(space.sample(rng) for _ in range(20 * size)))
    schedules = list({one.hash: one for one in drawn}.values())[:size]
    builds = builders.call_all([partial(calls.build_candidate, task, one, device) for one in schedules])
    check = calls.checks_of(task).varied
    requests = [check.request(one, Timing(), 10) for one in builds]
    default_ms = statistics.median(runner.measure(requests[0]).samples_ms)
    passes = [[runner.measure(replace(one, incumbent=requests[0])).ratios for one in requests] for _ in range(2)]
    trials = [
        {
            "variant": schedule.variant,
            "knobs": dict(schedule.knobs),
            "features": [float(f"{value:.3g}") for value in space.features(schedule)],
            "latency_ms": round(default_ms * statistics.median(first + second), 4),
        }
        for schedule, first, second in zip(schedules, *passes, strict=True)
    ]
    return {"name": task.name, "flops": task.flops, "trials": trials}


def record(path: Path, size: int) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        this_machine() as runner,
        LocalBuilders(default_builders(), 60) as pool,
    ):
        tasks = [find_tasks(load_model(ModelSpec(str(layer.write_cfg(Path(folder))))))[0] for layer in LAYERS]
        recorded = [record_task(task, size, runner, pool) for task in tasks]
        path.write_text(json.dumps({"device": runner.board.device.label, "tasks": recorded}, separators=(",", ":")))


def recorded_tasks(file: dict) -> list[dict]:
    """A kit's report holds no features, so they are worked out for the device whose estimates it used."""
    if "tasks" in file:
        return file["tasks"]
    rated = (f"sm_{file['estimated_for']['arch']}", file["estimated_for"]["sms"])
    device = next(one for one in rated_devices() if (one.gpu.arch, one.gpu.sms) == rated)
    model, found = load_model(ModelSpec(file["timed_model"])), []
    tasks = {task.workload: task for precision in ("float32", "float16") for task in find_tasks(model, precision)}
    for layer in file["layers"]:
        task = tasks[layer["workload"]]
        space = space_for(task, device)
        timed = [(Schedule(one["variant"], one["knobs"], one["revision"]), one) for one in layer["trials"]]
        timed = [(schedule, one) for schedule, one in timed if one["latency_ms"] and space.applies(schedule)]
        timed.sort(key=lambda pair: not pair[1]["default"])
        trials = [{**one, "features": space.features(schedule)} for schedule, one in timed]
        found += [{"name": task.name, "flops": task.flops, "trials": trials}] if trials else []
    return found


class RecordedSpace:
    """The recorded schedules alone. They are a sample, so a schedule's neighbours are the nearest that it holds."""

    def __init__(self, recorded: dict) -> None:
        self.schedules = [Schedule(one["variant"], one["knobs"]) for one in recorded["trials"]]
        self.trials = {one.hash: trial for one, trial in zip(self.schedules, recorded["trials"], strict=True)}

    def _nearest(self, to: Schedule) -> list[Schedule]:
        def differences(one: Schedule) -> int:
            return (one.variant != to.variant) + sum(to.knobs.get(name) != value for name, value in one.knobs.items())

        return sorted(self.schedules, key=differences)

    def default(self) -> Schedule:
        return self.schedules[0]

    def sample(self, rng: random.Random) -> Schedule:
        return rng.choice(self.schedules)

    def neighbours(self, schedule: Schedule) -> Sequence[Schedule]:
        return self._nearest(schedule)[1 : 1 + _NEAREST]

    def everything(self) -> Sequence[Schedule]:
        return self.schedules

    def features(self, schedule: Schedule) -> Sequence[float]:
        return self.trials[schedule.hash]["features"]


def replay(recorded: Sequence[dict], tactics: Tactics, trials_per_task: int, seed: int) -> float:
    """The best that the search found over the best that was recorded, averaged over the tasks."""
    spaces = {Task(one["name"], one["name"], 1, one["flops"], ""): RecordedSpace(one) for one in recorded}
    search = Search(list(spaces.items()), Limits(trials_per_task * len(spaces), trials_per_task), seed, tactics)

    def observe(proposal: Proposal, spends: bool = True) -> None:
        search.observe(proposal, spaces[proposal.task].trials[proposal.schedule.hash]["latency_ms"], spends=spends)

    for task, space in spaces.items():
        observe(Proposal(task, space.default(), space.features(space.default())), spends=False)
    while proposals := search.propose(4):
        for proposal in proposals:
            observe(proposal)
    return statistics.mean(
        search.tasks[task.workload].best_ms / min(one["latency_ms"] for one in space.trials.values())
        for task, space in spaces.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "replay"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--size", type=int, default=200, help="schedules to record for each layer")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    if options.action == "record":
        record(options.file, options.size)
        return
    recorded, budgets = recorded_tasks(json.loads(options.file.read_bytes())), (8, 16, 32)
    print(f"| Search | {' | '.join(f'{budget} trials a task' for budget in budgets)} |\n|-|-|-|-|")
    for name, tactics in STEPS.items():
        means = [statistics.mean(replay(recorded, tactics, n, seed) for seed in range(options.seeds)) for n in budgets]
        print(f"| {name} | {' | '.join(f'{mean:.3f}' for mean in means)} |", flush=True)


if __name__ == "__main__":
    main()
