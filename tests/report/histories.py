"""Small jobs whose every number is known."""

from dataclasses import replace
from itertools import count

from sqlalchemy import insert, update

from benchmarks.synthetic_history import DEVICE
from tunefarm import Results
from tunefarm.core.model import ModelSpec
from tunefarm.core.records import Trial, TrialKind
from tunefarm.core.runner import Board
from tunefarm.core.settings import JobSettings
from tunefarm.core.tuning import Outcome, Schedule, Task
from tunefarm.store import jobs, schema, standings
from tunefarm.store.devices import note_board
from tunefarm.store.measurements import keep_measurement
from tunefarm.store.results import finish, task_results
from tunefarm.store.trials import add_trial

START = 1_700_000_000.0
TRICKY = "$x_{<img src=x onerror=alert(1)>$ \\$ 表"
"""Not valid as mathtext, live as HTML, and not all in matplotlib's font."""
OTHER_DEVICE = replace(DEVICE, power_mode="5W")
_knobs = count()


class History:
    """A job with the tasks `a` and `b`; the model runs `b` twice. Times are seconds after START."""

    def __init__(self, database, name="job", task_names=("a", "b"), board_name="left", device=DEVICE):
        self.database, self.device, self.now_s = database, device, 0
        tasks = [Task("a", task_names[0], 1, 10**8, "{}"), Task("b", task_names[1], 2, 0, "{}")]
        self.job = jobs.add_job(
            database, name, "job", ModelSpec("m.onnx"), JobSettings(trials=100), tasks, device=device
        )
        self.board = device and Board("board", board_name, "127.0.0.1:9090", "agent", device, False)
        if device:
            note_board(database, self.job.id, "key", self.board, "idle")
        with database.writing() as connection:
            connection.execute(update(schema.events).where(schema.events.c.job_id == self.job.id).values(at=START - 50))

    def event(self, at_s, kind, message="", board=None):
        row = {"job_id": self.job.id, "at": START + at_s, "kind": kind, "message": message, "board": board}
        with self.database.writing() as connection:
            connection.execute(insert(schema.events).values(row))

    def state(self, at_s, state, reason=""):
        self.event(at_s, state, reason)
        with self.database.writing() as connection:
            this = schema.jobs.c.id == self.job.id
            connection.execute(update(schema.jobs).where(this).values(state=state, reason=reason))

    def trial(self, task, latency_ms, kind=TrialKind.SEARCH, at_s=None, **fields):
        self.now_s = self.now_s + 1 if at_s is None else at_s
        outcome = Outcome.OK if latency_ms else Outcome.RUN_ERROR
        trial = Trial(
            self.job.id, task, kind, Schedule("direct", {"n": next(_knobs)}), outcome, board="board", **fields
        )
        if kind == TrialKind.DEFAULT:
            jobs.set_defaults(self.database, self.job.id, {task: trial.schedule})
        add_trial(self.database, replace(trial, latency_ms=latency_ms, measured_at=START + self.now_s), self.device)

    def defaults(self, a_ms=10.0, b_ms=4.0):
        self.trial("a", a_ms, TrialKind.DEFAULT)
        self.trial("b", b_ms, TrialKind.DEFAULT)
        return self

    def clock(self, elapsed_s):
        jobs.heartbeat(self.database, self.job.id, elapsed_s, None)

    def time_again(self, task, latencies_ms):
        """Inside the model, by trial id. The fastest wins."""
        trial_id = min(latencies_ms, key=latencies_ms.get)
        with self.database.reading() as connection:
            winner = replace(standings.standing(connection, trial_id), latency_ms=latencies_ms[trial_id])
        samples_ms = {id_: [ms] for id_, ms in latencies_ms.items()}
        standings.record_contest(self.database, self.job, winner, latencies_ms, samples_ms, "board")

    def finish(self, timing):
        with self.database.reading() as connection:
            bests = {workload: one.best for workload, one in task_results(connection, self.job).items() if one.best}
        finish(self.database, self.job, bests, timing)
        return self

    def profile(self, calls_ms):
        """Each call is (task, ms)."""
        calls = [{"task": task, "ms": ms, "bytes": 10**6, "bound": "memory"} for task, ms in calls_ms]
        peaks = {"gflops": 100, "bandwidths": [{"bytes": 10**7, "gb_per_s": 10}]}
        keep_measurement(self.database, self.job.id, "profile", {"peaks": peaks, "kernels": calls})
        return self

    def retarget(self):
        self.device = OTHER_DEVICE
        jobs.set_device(self.database, self.job.id, OTHER_DEVICE)

    def read(self):
        return Results(self.database.folder).job(self.job.id)


def tricky(database):
    """A failed job in which every text from a user or a board is TRICKY."""
    history = History(database, TRICKY, (TRICKY, "b\x1b"), TRICKY, replace(DEVICE, model=TRICKY))
    history.state(0, "running")
    history.defaults().trial("a", None, error=TRICKY, phases_s={"board": 2, f"board.{TRICKY}": 1})
    history.event(4, "board_lost", TRICKY, "board")
    history.state(5, "failed", TRICKY)
    return history
