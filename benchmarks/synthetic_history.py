"""Fills a results folder with a made-up job, labelled as simulated: trials, boards, temperatures and outages.

    python -m benchmarks.synthetic_history DIR --trials 8000

Its timings come from a formula. It is for measuring and testing what reads a history, never for tuning.
"""

import argparse
import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sqlalchemy import insert, update

from tunefarm.core.device import Cpu, Device, Gpu, tvm_version
from tunefarm.core.model import ModelSpec
from tunefarm.core.records import Job, JobState, Trial, TrialKind
from tunefarm.core.runner import Board, Sensors
from tunefarm.core.settings import JobSettings
from tunefarm.core.tuning import Outcome, Schedule, Task
from tunefarm.store import schema
from tunefarm.store.database import Database
from tunefarm.store.devices import note_board
from tunefarm.store.jobs import add_job, find_job, set_defaults
from tunefarm.store.trials import trial_row

DEVICE = Device(
    "synthetic board",
    Cpu("aarch64-linux-gnu", "cortex-a57", 4, "2.27"),
    Gpu("sm_53", 1, "10.2"),
    simulated=True,
    tvm_version=tvm_version(),
)
TRIAL_S = 2.0
FAILURES = {
    Outcome.REJECTED: "The kernel needs 71,680 bytes of shared memory; the device has 49,152.",
    Outcome.RUN_TIMEOUT: "The kernel was still running after 10 s.",
    Outcome.WRONG_RESULT: "output 0 differs from the reference at 96 of 43,264 elements.",
}
TRACE_BYTES = 600


def made_up_tasks(count: int) -> list[Task]:
    tasks = []
    for index in range(count):
        stage, size = index % 6, 3 if index % 4 < 3 else 1
        side, inputs, outputs = 416 >> stage, 8 << stage, (16 << stage) + 8 * (index // 6)
        name = f"conv {size}×{size} {inputs}→{outputs} @{side}×{side}"
        flops = 2 * size**2 * inputs * outputs * side**2
        tasks.append(Task(f"{index:016x}", name, 2 if index % 5 == 4 else 1, flops, "{}"))
    return tasks


@dataclass
class _Story:
    """The rows of one job, on a clock that starts at zero."""

    job: Job
    tasks: Sequence[Task]
    boards: Sequence[Board]
    rng: random.Random
    now_s: float = 0.0
    tuning_s: float = 0.0
    trials: list[dict[str, Any]] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)

    def event(self, kind: str, message: str, board: Board | None = None) -> None:
        row = {"job_id": self.job.id, "at": self.now_s, "kind": kind, "message": message}
        self.events.append({**row, "board": board and board.identity})

    def interrupt(self, state: JobState, reason: str, length_s: float) -> None:
        lost = self.boards if state == JobState.WAITING else ()
        for board in lost:
            self.event("board_lost", "The connection went silent.", board)
        self.event(state, reason)
        self.now_s += length_s
        for board in lost:
            self.event("board_joined", "It is back.", board)
        self.event(JobState.RUNNING, "Running.")

    def trial(self, index: int, kind: TrialKind, progress: float) -> None:
        rng, task, board = self.rng, self.tasks[index], self.rng.randrange(len(self.boards))
        self.now_s += TRIAL_S / len(self.boards)
        self.tuning_s += TRIAL_S / len(self.boards)
        floor_ms = max(task.flops, 10**6) / (60e6 + 25e6 * (index % 4))
        left = math.exp(-progress * (2 + index % 5))
        slowdown = 2.5 + index % 3 if kind == TrialKind.DEFAULT else 1 + 2 * left + rng.lognormvariate(left - 0.5, 1)
        temp_c = 42 + 6 * board % 30 + 22 * (1 - math.exp(-progress * 6)) + 5 * math.sin(progress * 25 + board)
        drift = 1.25 if temp_c > 78 else 1.0
        samples_ms = [floor_ms * slowdown * drift * rng.gauss(1, 0.01) for _ in range(3)]
        failed = kind == TrialKind.SEARCH and rng.random() < 0.02 + 0.1 * left
        outcome = rng.choices(list(FAILURES), (6, 2, 1))[0] if failed else Outcome.OK
        phases_s = {"propose": 0.02, "build": 0.9, "build.schedule": 0.25, "build.compile": 0.55}
        measured = outcome != Outcome.REJECTED
        trial = Trial(
            job_id=self.job.id,
            workload=task.workload,
            kind=kind,
            schedule=Schedule("direct", {"tile": len(self.trials), "unroll": rng.choice((0, 16, 64))}),
            outcome=outcome,
            measured_at=self.now_s,
            error=FAILURES.get(outcome),
            latency_ms=None if failed else statistics.median(samples_ms) / drift,
            samples_ms=() if failed else samples_ms,
            drift=drift,
            board=self.boards[board].identity if measured else None,
            predicted_ms=floor_ms * slowdown * rng.lognormvariate(0, 0.1 + 0.4 * left) if progress > 0.05 else None,
            phases_s={**phases_s, "board": 1.8, "board.run": 1.2, "board.compile": 0.4} if measured else phases_s,
            sensors=Sensors(temp_c=round(temp_c, 1), throttled=drift > 1) if measured else Sensors(),
        )
        self.trials.append({**trial_row(trial, DEVICE), "trace": bytes(TRACE_BYTES)})

    def tell(self, trials: int) -> None:
        self.event(JobState.RUNNING, "Running.")
        for board in self.boards:
            self.event("board_joined", "Admitted.", board)
        for index in range(len(self.tasks)):
            self.trial(index, TrialKind.DEFAULT, 0)
        length_s = trials * TRIAL_S / len(self.boards)
        shares = [task.flops**0.5 + 1 for task in self.tasks]
        for number, index in enumerate(self.rng.choices(range(len(self.tasks)), shares, k=trials)):
            if number == trials * 3 // 10:
                self.interrupt(JobState.WAITING, "The tracker does not answer.", 0.1 * length_s)
            if number == trials * 7 // 10:
                self.interrupt(JobState.PAUSED, "Paused.", 0.05 * length_s)
            self.trial(index, TrialKind.SEARCH, number / trials)
        self.event(JobState.DONE, "The budget is spent.")


def fill(
    folder: Path, trials: int, name: str = "synthetic", tasks: int | Sequence[Task] = 13, boards: int = 4, seed: int = 0
) -> Job:
    """Adds a finished job. `tasks` is how many to make up, or the tasks themselves."""
    job_tasks = made_up_tasks(tasks) if isinstance(tasks, int) else tasks
    farm = [
        Board(f"synthetic-{n}", f"synthetic-{n}", f"127.0.0.1:{9090 + n}", "agent", DEVICE, False)
        for n in range(boards)
    ]
    settings = JobSettings(key="synthetic", trials=trials, seed=seed, history=False)
    with Database(folder, "create") as database:
        job = add_job(database, name, name, ModelSpec("synthetic"), settings, job_tasks, device=DEVICE)
        for board in farm:
            note_board(database, job.id, settings.key, board, "idle")
        story = _Story(job, job_tasks, farm, random.Random(seed))
        story.tell(trials)
        defaults = [row for row in story.trials if row["kind"] == TrialKind.DEFAULT]
        set_defaults(database, job.id, {row["workload"]: Schedule(row["variant"], row["knobs"]) for row in defaults})
        start = time.time() - story.now_s
        with database.writing() as connection:
            connection.execute(update(schema.events).where(schema.events.c.job_id == job.id).values(at=start))
            connection.execute(insert(schema.events), [{**row, "at": start + row["at"]} for row in story.events])
            rows = [{**row, "measured_at": start + row["measured_at"]} for row in story.trials]
            connection.execute(insert(schema.trials), rows)
            ended = {"state": JobState.DONE, "created_at": start, "elapsed_s": story.tuning_s}
            connection.execute(update(schema.jobs).where(schema.jobs.c.id == job.id).values(ended))
        return find_job(database, job.id)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--name", default="synthetic")
    for option, default in (("trials", 8000), ("tasks", 13), ("boards", 4), ("seed", 0)):
        parser.add_argument(f"--{option}", type=int, default=default)
    job = fill(**vars(parser.parse_args()))
    print(f"Added the simulated job {job.name}, with {job.trials_budget:,} trials.")


if __name__ == "__main__":
    main()
