"""The host at scale, with synthetic builds and boards behind a real tracker. No figure here is a board's.

How busy 32 boards are kept, and what `status`, resuming and each trial cost at 8,000 and at 80,000 stored trials.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
from sqlalchemy import insert

from tests.farm.synthetic import DEVICE, SyntheticBoard, SyntheticFarm, true_ms
from tests.rig.farm import Rig
from tests.rig.processes import eventually
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.address import Address
from tunefarm.core.model import ModelSpec
from tunefarm.core.records import Trial, TrialKind
from tunefarm.core.settings import JobSettings
from tunefarm.core.tuning import Outcome
from tunefarm.farm.jobs.driver import drive
from tunefarm.farm.jobs.submit import create_job
from tunefarm.store import jobs, schema
from tunefarm.store.database import Database
from tunefarm.store.trials import trial_row

_TRACE_BYTES = 400


def make_job(results: Path, tracker: Address, model: ModelSpec, stored: int) -> None:
    """A job that already has `stored` trials. A made-up hash sets them apart, since no space is that large."""
    with Database(results, "create") as database:
        settings = JobSettings(key=results.name, tracker=str(tracker), trials=10**8)
        job, rng = create_job(database, model, settings, "scale"), random.Random(0)
        jobs.set_device(database, job.id, DEVICE)
        rows = []
        for number, task in zip(range(stored), itertools.cycle(jobs.job_tasks(database, job.id))):
            sampled = space_for(task, DEVICE).sample(rng)
            trial = Trial(
                job.id,
                task.workload,
                TrialKind.SEARCH,
                sampled,
                Outcome.OK,
                latency_ms=true_ms(task, sampled) * rng.uniform(1.1, 1.2),
                code_hash=f"{number:064x}",
            )
            rows.append({**trial_row(trial, DEVICE), "schedule_hash": str(number), "trace": bytes(_TRACE_BYTES)})
        with database.writing() as connection:
            if rows:
                connection.execute(insert(schema.trials), rows)


@contextmanager
def running(results: Path, tracker: Address, boards: int, trial_s: float) -> Iterator[list[SyntheticBoard]]:
    stop = threading.Event()
    with (
        Database(results) as database,
        closing(SyntheticFarm(tracker, results.name)) as farm,
        ThreadPoolExecutor(1) as thread,
    ):
        fleet = [farm.add(SyntheticBoard(f"board{number}", trial_s=trial_s)) for number in range(boards)]
        parts = farm.parts(workers=boards, build_s=trial_s / 4)
        driven = thread.submit(drive, database, jobs.find_job(database, "scale"), stop=stop, parts=parts)
        try:
            yield fleet
        finally:
            stop.set()
            driven.result()


def busy_share(results: Path, tracker: Address, boards: int, trial_s: float, window_s: float) -> float:
    """Over a window that opens when the defaults are measured and every board has work."""
    with running(results, tracker, boards, trial_s) as fleet:
        eventually(lambda: all(board.busy for board in fleet), "every board to work", 300)
        opens = time.monotonic()
        time.sleep(window_s + 2 * trial_s)
    closes = opens + window_s
    spans = [span for board in fleet for span in board.busy]
    return sum(max(0.0, min(end, closes) - max(start, opens)) for start, end in spans) / (boards * window_s)


def resumed_costs(results: Path, tracker: Address, trials: int) -> dict[str, float]:
    """Runs in a new process, so that its memory is its own."""
    imports_s, started = time.process_time(), time.monotonic()
    command = [sys.executable, "-m", "tunefarm", "status", "scale", "--json", "--results", results]
    stored = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["trials_done"]
    status_s, started = time.monotonic() - started, time.monotonic()
    with running(results, tracker, 4, 0.0) as fleet:

        def measured() -> int:
            return sum(len(board.busy) for board in fleet)

        eventually(measured, "the first trial", 300)
        resume_s, cpu_s, before = imports_s + time.monotonic() - started, time.process_time(), measured()
        eventually(lambda: measured() >= before + trials, "more trials", 600)
        trial_ms = (time.process_time() - cpu_s) / (measured() - before) * 1000
        memory_mb = psutil.Process().memory_info().rss / 1e6
    return {"stored": stored, "status_s": status_s, "resume_s": resume_s, "trial_ms": trial_ms, "memory_mb": memory_mb}


def costs_at(folder: Path, tracker: Address, model: ModelSpec, stored: int, trials: int) -> dict[str, float]:
    results = folder / f"stored{stored}"
    make_job(results, tracker, model, stored)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(resumed_costs, results, tracker, trials).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--boards", type=int, default=32)
    parser.add_argument("--window", type=float, default=60, help="seconds")
    parser.add_argument("--stored", type=int, nargs="*", default=[8000, 80_000])
    options, model = parser.parse_args(), ModelSpec("yolov3-tiny")
    with tempfile.TemporaryDirectory() as name, Rig(Path(name, "rig")) as rig:
        folder, tracker = Path(name), rig.tracker(official=True).address
        make_job(folder / "busy", tracker, model, 0)
        share = busy_share(folder / "busy", tracker, options.boards, 2.0, options.window)
        print(f"{options.boards} synthetic boards at 2 s a trial: busy {share:.1%} of {options.window:g} s", flush=True)
        for stored in options.stored:
            print(
                "{stored:,} stored trials: status {status_s:.2f} s, resume {resume_s:.1f} s, "
                "{trial_ms:.1f} ms of CPU a trial, {memory_mb:.0f} MB".format(
                    **costs_at(folder, tracker, model, stored, 400)
                ),
                flush=True,
            )


if __name__ == "__main__":
    main()
