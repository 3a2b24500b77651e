"""A real job, run by the daemon on three real servers of this machine, while things are broken at random.

All traffic stays on loopback. The run fails unless the job ends with exactly its budget, no stored trial lost or
measured twice, no fault stored as a kernel's failure, and a bundle that gives the reference's outputs.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import tunefarm
from tests.rig.farm import Rig
from tests.rig.processes import Process, eventually
from tunefarm.compiler.reference import model_outputs
from tunefarm.core.arrays import TOLERANCES, make, relative_error
from tunefarm.core.model import ModelSpec
from tunefarm.core.operands import Operand
from tunefarm.core.records import TrialKind
from tunefarm.core.settings import JobSettings
from tunefarm.farm.jobs import control
from tunefarm.farm.jobs.export import export_job
from tunefarm.farm.jobs.options import ExportOptions
from tunefarm.farm.jobs.submit import create_job
from tunefarm.models import load_model
from tunefarm.store import jobs
from tunefarm.store.database import Database
from tunefarm.store.events import list_events
from tunefarm.store.ownership import is_owned
from tunefarm.store.trials import all_trials, trial_page

KEY = "faults"
KINDS = ("kill", "suspend", "stall", "cut", "tracker", "builder", "job", "daemon")
_CHANCES = (4, 3, 3, 4, 1.5, 1.5, 0.7, 0.7)
_LONG_S = 13.0
"""Past the host's deadline for a silent board."""
_SETTLE_S = 180


@dataclass
class Report:
    faults: Counter[str] = field(default_factory=Counter)
    after_board_s: list[float] = field(default_factory=list)
    after_daemon_s: list[float] = field(default_factory=list)
    boards_lost: int = 0
    trials: int = 0


class Storm:
    def __init__(self, rig: Rig, database: Database, model: ModelSpec, seed: int) -> None:
        self._database, self._rng = database, random.Random(seed)
        self.report = Report()
        self.tracker = rig.tracker()
        self.boards = [start(KEY, self.tracker, relayed=True) for start in (rig.agent, rig.agent, rig.stock_server)]
        # The budget is set when the faults are over, so that the job cannot end before them.
        settings = JobSettings(key=KEY, tracker=str(self.tracker.address), trials=10**6, seed=seed)
        self.job = create_job(database, model, settings, KEY)
        command = [sys.executable, "-m", "tunefarm", "daemon", "--port", "0", "--results", database.folder]
        self.daemon = rig.process("daemon", command)
        self.seen: list[dict] = []
        self._mending: dict[Process, tuple[float, Callable[[], None]]] = {}

    def new_trials(self) -> list[dict]:
        fresh = trial_page(self._database, self.job.id, self.seen[-1]["id"] if self.seen else 0, kinds=tuple(TrialKind))
        self.seen += fresh
        return fresh

    def await_trial(self) -> float:
        """The seconds until a board has measured one more."""
        started = time.time()
        fresh = eventually(
            lambda: self.mend() or [one for one in self.new_trials() if one["measured_at"] > started and one["board"]],
            lambda: f"a trial: {jobs.find_job(self._database, self.job.id).reason}",
            _SETTLE_S,
        )
        return fresh[0]["measured_at"] - started

    def mend(self, everything: bool = False) -> None:
        for part, (due_s, repair) in list(self._mending.items()):
            if everything or time.monotonic() >= due_s:
                del self._mending[part]
                repair()
        for board in self.boards:
            # A reset at the wrong moment ends a stock server's listener, which its service manager would restart.
            if not (board.running or board in self._mending):
                board.start()

    def strike(self, kind: str) -> bool:
        """False if there was nothing to break just now."""
        whole = [board for board in self.boards if board not in self._mending]
        if kind in ("builder", "job"):
            return self._kill_child("tunefarm.farm.builders.process" if kind == "builder" else "tunefarm.daemon")
        if kind == "daemon":
            psutil.Process(self.daemon.pid).kill()
            self.daemon.restart()
            self.mend(everything=True)
            self.report.after_daemon_s.append(self.await_trial())
        elif kind == "tracker" and self.tracker not in self._mending:
            self._break(self.tracker, "kill", self._rng.uniform(0.5, 4))
        elif kind != "tracker" and whole:
            self._break(self._rng.choice(whole), kind, self._rng.choice((0.5, 2, 5, _LONG_S)))
        else:
            return False
        return True

    def _break(self, part: Process, kind: str, for_s: float) -> None:
        link = part.link
        damage, repair = {
            "kill": (part.kill, part.start),
            "suspend": (part.suspend, part.resume),
            "stall": (link and link.stall, link and link.resume),
            "cut": (link and link.cut, lambda: None),
        }[kind]
        damage()
        self._mending[part] = (time.monotonic() + for_s, repair)

    def _kill_child(self, module: str) -> bool:
        for process in self.daemon.family()[1:]:
            with suppress(psutil.Error):
                words = process.cmdline()
                if "python" in words[0] and any(word.startswith(module) for word in words):
                    process.kill()
                    return True
        return False

    def rage(self, faults: int, gap_s: float) -> None:
        """Each kind once, then at random."""
        waiting = list(KINDS)
        while self.report.faults.total() < faults:
            kind = waiting[0] if waiting else self._rng.choices(KINDS, _CHANCES)[0]
            if self.strike(kind):
                self.report.faults[kind] += 1
                del waiting[:1]
                if kind == "job":
                    self.await_trial()
            calm_until = time.monotonic() + self._rng.uniform(0.2, 1.8) * gap_s
            while time.monotonic() < calm_until:
                self.mend(), self.new_trials(), time.sleep(0.1)
        self.mend(everything=True)

    def outage(self, kind: str, returning: Process) -> None:
        """Takes every board away until the job waits, brings one back, and times the next trial."""
        self.await_trial()
        for board in self.boards:
            self._break(board, kind, _SETTLE_S)
        eventually(lambda: jobs.job_state(self._database, self.job.id) == "waiting", "the job to wait")
        self._mending.pop(returning)[1]()
        self.report.after_board_s.append(self.await_trial())
        self.report.faults[kind] += len(self.boards)
        self.mend(everything=True)

    def finish(self, more_trials: int) -> int:
        control.pause(self._database, self.job)
        eventually(lambda: not is_owned(self.job.folder), "the job to pause")
        self.new_trials()
        budget = sum(one["kind"] == "search" for one in self.seen) + more_trials
        control.resume(self._database, self.job, {"trials": budget})
        eventually(lambda: jobs.job_state(self._database, self.job.id) in ("done", "failed"), "the end", 900)
        return budget


def check(database: Database, storm: Storm, model: ModelSpec, budget: int) -> None:
    job = jobs.find_job(database, KEY)
    stored = list(all_trials(database, job.id, tuple(TrialKind)))
    assert job.state == "done", job.reason
    assert sum(one["kind"] == "search" for one in stored) == budget
    assert stored[: len(storm.seen)] == storm.seen, "a stored trial was lost or changed"
    assert len({(one["task"], one["schedule_hash"]) for one in stored}) == len(stored), "a trial was measured twice"
    assert not [one["error"] for one in stored if one["outcome"] != "ok"]
    export_job(database, job, database.folder / "bundle", ExportOptions(random_weights=True))
    with tunefarm.Bundle(database.folder / "bundle") as bundle:
        inputs = {name: make(Operand(port.shape, 9, 0, 1)) for name, port in bundle.inputs.items()}
        outputs = bundle.run(inputs)
    for name, reference in model_outputs(load_model(model), inputs).items():
        assert relative_error(outputs[name], reference) <= TOLERANCES["float32"], name
    storm.report.trials = budget
    storm.report.boards_lost = sum(event.kind == "board_lost" for event in list_events(database, job.id))


def run(folder: Path, model: ModelSpec, faults: int, outages: int, gap_s: float, seed: int) -> Report:
    with Rig(folder / "rig") as rig, Database(folder / "results", "create") as database:
        storm = Storm(rig, database, model, seed)
        storm.await_trial()
        storm.rage(faults, gap_s)
        cases = [(kind, board) for kind in ("kill", "stall", "suspend") for board in storm.boards[1:]]
        for kind, board in cases[:outages]:
            storm.outage(kind, board)
        check(database, storm, model, storm.finish(more_trials=10))
    return storm.report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="yolov3-tiny")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--outages", type=int, default=6, help="times that every board is away at once")
    parser.add_argument("--gap", type=float, default=1.5, help="the mean seconds between faults")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report = run(Path(folder), ModelSpec(options.model), options.faults, options.outages, options.gap, options.seed)
    print(f"{report.faults.total()} faults {dict(report.faults)}; {report.boards_lost} leases lost")
    print(f"{report.trials} trials, as budgeted; none lost, repeated or blamed; the bundle matches")
    for name, times_s in (("a board's return", report.after_board_s), ("the daemon's restart", report.after_daemon_s)):
        if times_s:
            print(f"From {name} to a trial: median {statistics.median(times_s):.1f} s, worst {max(times_s):.1f} s")


if __name__ == "__main__":
    main()
