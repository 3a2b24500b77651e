"""A comparison from start to end: write the bundles, make each engine ready, time them in turn, keep the result."""

import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from tunefarm.boards.session.connect import THIS_MACHINE, Place
from tunefarm.core.comparison import Comparison, EngineRow
from tunefarm.core.errors import BoardRefused, InputError, JobConflict, TunefarmError
from tunefarm.core.model_timing import timed_in_turn
from tunefarm.core.records import Job
from tunefarm.core.runner import Board
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.cores import HostCores, default_builders
from tunefarm.farm.builders.local import EXPORT_TIMEOUT_S, LocalBuilders
from tunefarm.farm.compare.contestants import Contestant, OnnxRuntime, OurBundle
from tunefarm.farm.compare.same_board import SameBoard
from tunefarm.farm.compare.tensorrt import TensorRt, cancel_build
from tunefarm.farm.tuning.selection import Selection, job_model, same_code
from tunefarm.models import load_model
from tunefarm.models.for_peers import peer_model
from tunefarm.store.database import Database
from tunefarm.store.measurements import keep_measurement
from tunefarm.store.status import job_status

TURNS = 5


@contextmanager
def _leased(job: Job, place: Place | None, say: Callable[[str], None]) -> Iterator[SameBoard]:
    if place is None and job.settings.board:
        raise InputError(f"Job {job.name} was made with no board. Name one with --key or --server-address.")
    if job.device is None:
        raise InputError(f"Job {job.name} has not met a board yet, so nothing is being compared for it.")
    with closing(SameBoard(place or THIS_MACHINE, job.device, say)) as board:
        yield board


def stop_build(job: Job, place: Place | None, say: Callable[[str], None]) -> str:
    with _leased(job, place, say) as board:
        stopped = board.do(cancel_build)
    return f"Stopped the build on {board.board.name}." if stopped else f"{board.board.name} is building nothing."


def _check_fit(job: Job, board: Board) -> None:
    assert job.device is not None
    found, wanted = board.device.traits(), job.device.traits()
    if wrong := [
        f"{name} is {found[name]}, not {wanted[name]}" for name in ("triple", "arch") if found[name] != wanted[name]
    ]:
        raise InputError(
            f"Job {job.name} is for {job.device.label}, and its kernels cannot run on {board.name}: its "
            f"{' and its '.join(wrong)}. Name such a board with --key."
        )


def _ours(database: Database, job: Job, folder: Path) -> tuple[list[Contestant], bool]:
    """The tuned bundle and the default one, and whether they are the same code."""
    with LocalBuilders(default_builders() if job.trials_budget == 0 else 1, EXPORT_TIMEOUT_S) as builders:
        selection = Selection(database, job, builders.call_all)
        tuned = selection.best()
        default = selection.defaults() if any(result.best for result in selection.results.values()) else tuned
        same = default is not None and same_code(default, tuned)
        for name, kernels in {"tuned": tuned, "default": None if same else default}.items():
            if kernels:
                builders.submit(calls.write_bundle, selection.model, kernels, None, folder / name).result()
    precision = job.settings.precision
    first = OurBundle("tunefarm", precision, build_s=job.elapsed_s or None, folder=folder / "tuned")
    if default is None:
        return [
            first,
            Contestant("tunefarm-default", precision, note="A default schedule does not work, or is untried."),
        ], False
    return [first, OurBundle("tunefarm-default", precision, folder=folder / "default")], same


def _race(board: SameBoard, entrants: Sequence[Contestant], quiet: Callable[[], AbstractContextManager[None]]) -> None:
    @contextmanager
    def on_its_own_account(entrant: Contestant) -> Iterator[None]:
        try:
            yield
        except BoardRefused:
            raise
        except TunefarmError as error:
            entrant.note, entrant.failed = str(error), True

    for entrant in entrants:
        with on_its_own_account(entrant):
            entrant.prepare(board)
    for turn in range(TURNS):
        board.say(f"Timing each engine on {board.board.name}: turn {turn + 1} of {TURNS}.")
        for entrant in (one for one in entrants if not one.failed):
            with on_its_own_account(entrant), quiet():
                entrant.turns.append(board.do(entrant.turn))


def _row(entrant: Contestant, tuned: Contestant, simulated: bool) -> EngineRow:
    row = EngineRow(entrant.engine, entrant.precision, entrant.note, simulated)
    if entrant.failed:
        return row
    turns_ms, energy = [turn.median_ms for turn in entrant.turns], entrant.turns[0].energy
    row = replace(
        row,
        median_ms=statistics.median(turns_ms),
        range_ms=(min(turns_ms), max(turns_ms)),
        build_s=entrant.build_s,
        memory_bytes=max((turn.memory_bytes for turn in entrant.turns if turn.memory_bytes), default=None),
        energy_mj=energy["energy_mj"],
        idle_mw=energy["idle_mw"],
    )
    if tuned.failed:
        return row
    tuned_ms = [turn.median_ms for turn in tuned.turns]
    ratio, paired = statistics.median(turns_ms) / statistics.median(tuned_ms), timed_in_turn(tuned_ms, turns_ms)
    assert paired.speedup and paired.speedup_range
    low, high = (ratio * end / paired.speedup for end in paired.speedup_range)
    return replace(row, ratio=ratio, ratio_range=(low, high))


def compare_job(database: Database, job: Job, place: Place | None, say: Callable[[str], None]) -> Comparison:
    """With no place, on this machine. The result is kept for the job's report."""
    if job.wrong_output:
        raise JobConflict(f"Job {job.name} cannot be compared until it is resumed and passes. {job.wrong_output}")
    device, trials_done = job_model(database, job).device, job_status(database, job).trials_done
    with tempfile.TemporaryDirectory(prefix="tunefarm-") as scratch:
        (tuned, default), same = _ours(database, job, Path(scratch))
        model = peer_model(job.model, job.folder, load_model(job.model, base=job.folder))
        peers: list[Contestant] = [TensorRt("tensorrt", precision, model=model) for precision in ("float32", "float16")]
        peers.append(OnnxRuntime("onnxruntime", model=model))
        entrants = [tuned, *peers] if same else [tuned, default, *peers]
        with _leased(job, place, say) as leased:
            board = leased.board
            _check_fit(job, board)
            cores = HostCores(database.folder, 1, threading.Event())
            _race(leased, entrants, cores.timing if board.is_host else nullcontext)
    simulated = device.simulated or board.device.simulated
    first, *others = (_row(entrant, tuned, simulated) for entrant in entrants)
    if same:
        note = first.note or "The same kernels as the tuned bundle, so it was timed once."
        others.insert(0, replace(first, engine="tunefarm-default", note=note, build_s=None))
    comparison = Comparison(board.name, board.device.label, time.time(), trials_done, (first, *others))
    keep_measurement(database, job.id, "comparison", asdict(comparison))
    return comparison
