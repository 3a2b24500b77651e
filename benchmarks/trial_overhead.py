"""What a trial costs beyond running its kernel, over loopback, for each task of a model.

usage: python -m benchmarks.trial_overhead [MODEL] [--stock]

The overhead is the host's wall time for one `measure`, less the time in the kernel. A task's first trial also sends
its reference and makes its inputs, so it is shown apart. Every trial sends a library that the board has not seen.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace

from tests.rig import Rig
from tunefarm.boards.session.connect import Place, wait_for_board
from tunefarm.compiler.build import build_candidate
from tunefarm.compiler.graph.partition import find_tasks
from tunefarm.compiler.reference import checks_of
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.model import ModelSpec
from tunefarm.core.runner import Runner, Timing
from tunefarm.core.tuning import Task
from tunefarm.models import load_model

TRIALS = 10


def overheads_ms(runner: Runner, task: Task) -> list[float]:
    device = runner.board.device
    build = build_candidate(task, space_for(task, device).default(), device)
    request = checks_of(task).varied.request(build, Timing(1, 1), 60)
    found = []
    for number in range(1 + TRIALS):
        started = time.perf_counter()
        measured = runner.measure(replace(request, library=build.library + bytes([number])))
        found.append(1000 * (time.perf_counter() - started - measured.phases_s["run"]))
        if measured.outcome != "ok":
            sys.exit(f"{task.name}: {measured.error}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="yolov3-tiny")
    parser.add_argument("--stock", action="store_true", help="through a stock TVM server, not an agent's own port")
    options = parser.parse_args()
    tasks = find_tasks(load_model(ModelSpec(options.model)))
    with tempfile.TemporaryDirectory() as folder, Rig(folder) as rig:
        start = rig.stock_server if options.stock else rig.agent
        board = start("overhead", env={"TUNEFARM_CPU_ONLY": "1"})
        place = Place("overhead", server=board.address, seeded_only=True)
        with closing(wait_for_board(place, lease_s=1800, say=print)) as runner:
            print(f"{runner.board.device.label}, load {os.getloadavg()[0]:.1f}\n{'task':44} first ms  later ms")
            medians = []
            for task in tasks:
                first, *later = overheads_ms(runner, task)
                medians.append(statistics.median(later))
                print(f"{task.name:44} {first:8.1f}  {medians[-1]:8.1f}")
    print(f"later trials: median {statistics.median(medians):.1f} ms, worst task {max(medians):.1f} ms")


if __name__ == "__main__":
    main()
