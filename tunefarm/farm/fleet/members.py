"""Which boards a job accepts, and its record of each."""

import math
import threading
import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from tunefarm.boards.catalog.description import NO_GPU
from tunefarm.boards.catalog.profiles import disagreements, profile
from tunefarm.core.device import Device
from tunefarm.core.errors import BoardRefused
from tunefarm.core.records import Job
from tunefarm.core.runner import Board, Runner
from tunefarm.core.settings import JobSettings
from tunefarm.farm.builders.cores import HostCores
from tunefarm.farm.fleet.admission import Admission
from tunefarm.farm.fleet.admitted_board import AdmittedBoard, Quiet, measure_quietly
from tunefarm.farm.fleet.health import BoardHealth
from tunefarm.farm.fleet.int8_boards import for_precision
from tunefarm.store import devices, events, jobs
from tunefarm.store.database import Database


def disagreement(board: Board, settings: JobSettings) -> str | None:
    """How a board differs from `--board` and `--arch`, or is a Jetson that would be tuned without its GPU."""
    device = board.device
    if (device.jetpack or "Jetson" in device.model) and any(note.startswith(NO_GPU) for note in board.notes):
        return "To tune a Jetson's CPU on purpose, start its agent with --cpu-only."
    if settings.arch and not (device.gpu and device.gpu.arch == settings.arch):
        return f"It has {device.gpu.arch if device.gpu else 'no usable GPU'}, but the job asks for {settings.arch}."
    if settings.board and (found := disagreements(settings.board, device)):
        return f"It is not a {settings.board}: {'; '.join(found)}."
    return None


class Members:
    """Called from every board's thread."""

    def __init__(self, database: Database, job: Job, admission: Admission, cores: HostCores) -> None:
        self.job = job
        """The first board to be admitted gives it its device."""
        self.shares_host = False
        """A real board is this machine, so builds and timings must take turns."""
        self._database, self._admission, self._cores = database, admission, cores
        self._health: defaultdict[str, BoardHealth] = defaultdict(BoardHealth)
        self._present: set[str] = set()
        self._said: set[tuple[str, str]] = set()
        self._first_board = threading.Lock()

    def admit(self, runner: Runner) -> AdmittedBoard:
        board = runner.board
        health = self._health[board.identity]
        if (rest_s := health.resting_until_s - time.monotonic()) > 0:
            raise BoardRefused(f"It is set aside, for up to {math.ceil(rest_s / 60)} min, since it keeps going down.")
        on_host = board.is_host and not board.device.simulated
        quiet: Quiet = self._cores.timing if on_host else nullcontext
        measure = partial(measure_quietly, runner, quiet)
        try:
            if problem := disagreement(board, self.job.settings):
                raise BoardRefused(" ".join((*board.notes, problem)))
            with self._first_board if self.job.device is None else nullcontext():
                admitted = self._admission.admit(self._target(board), measure, self.job.device, board.identity)
                self.shares_host |= on_host
                self._arrived(replace(board, device=admitted.device))
                if self.job.device is None:
                    jobs.set_device(self._database, self.job.id, admitted.device)
                    self.job = replace(self.job, device=admitted.device)
        except BoardRefused as error:
            self.turned_down(board, str(error))
            raise
        return AdmittedBoard(runner, quiet, health, admitted.known_answer)

    def _target(self, board: Board) -> Device:
        """What the board says of itself, with the compiler that the job's profile chose."""
        # A later board is given the features of the job's device, when it is admitted.
        device = board.device if self.job.device else for_precision(board.device, self.job.settings.precision)
        if name := self.job.settings.board:
            return replace(device, cpu=replace(device.cpu, cross_compiler=profile(name).cpu.cross_compiler))
        return device

    def _arrived(self, board: Board) -> None:
        news = " ".join((f"Board {board.name} joined: {board.device.label}.", *board.notes))
        self._note(board, "working", None if board.identity in self._present else ("board_joined", news))
        self._present.add(board.identity)

    def released(self, board: Board) -> None:
        self._note(board, "idle")

    def lost(self, board: Board, cause: str) -> str:
        """Returns what a waiting job should say."""
        self._present.discard(board.identity)
        health = self._health[board.identity]
        message = f"Board {board.name} was lost. {cause}"
        self._note(board, "lost", ("board_lost", message))
        if rest_s := health.note_loss(time.monotonic()):
            message = (
                f"Board {board.name} went down {health.losses} times in a row, whatever it ran, and is set aside for "
                f"{rest_s:g} s. A weak power supply or cable is the likely cause (on a Nano, try `sudo nvpmodel -m 1`)"
                "; else it is the link."
            )
            self._note(board, "set aside", ("board_set_aside", message))
        return message

    def turned_down(self, board: Board | None, reason: str) -> None:
        """Logs each refusal once, although the tracker offers the board again every few seconds."""
        said = (board.identity if board else "", reason)
        if said in self._said:
            return
        self._said.add(said)
        if board:
            self._note(board, "refused", ("board_refused", f"Board {board.name} is not used. {reason}"))
        else:
            events.log_event(self._database, self.job.id, "board_refused", reason)

    def _note(self, board: Board, state: str, event: tuple[str, str] | None = None) -> None:
        devices.note_board(self._database, self.job.id, self.job.settings.key, board, state, event)
