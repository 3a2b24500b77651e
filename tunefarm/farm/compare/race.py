"""A comparison from start to end: write the bundles, make each engine ready, time them in turn, keep the result."""

import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from tunefarm.boards.catalog.description import EITHER
from tunefarm.boards.catalog.jetsons import WITH_DLA
from tunefarm.boards.session.connect import THIS_MACHINE, Place
from tunefarm.core.comparison import Comparison, EngineRow
from tunefarm.core.device import Device
from tunefarm.core.errors import BoardRefused, InputError, JobConflict, TunefarmError
from tunefarm.core.pairs import gain_of, sample_of
from tunefarm.core.records import Job, Standing
from tunefarm.core.runner import Board
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.cores import HostCores, default_builders
from tunefarm.farm.builders.local import EXPORT_TIMEOUT_S, LocalBuilders
from tunefarm.farm.compare.contestants import Contestant, OnnxRuntime, OurBundle
from tunefarm.farm.compare.same_board import SameBoard
from tunefarm.farm.compare.tensorrt import TensorRt, cancel_build
from tunefarm.farm.tuning.choice import choose, default_lineup
from tunefarm.farm.tuning.kernels import KernelMaker, job_model, same_code
from tunefarm.models import load_model
from tunefarm.models.for_peers import is_quantised, peer_model
from tunefarm.store.database import Database
from tunefarm.store.jobs import job_tasks
from tunefarm.store.measurements import keep_measurement
from tunefarm.store.status import job_status

TURNS = 6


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
    source, precision = job_model(database, job), job.settings.precision
    choice = choose(database, job, job_tasks(database, job.id))
    is_untuned = not any(isinstance(one, Standing) for one in choice.lineup.values())
    defaults = choice.lineup if is_untuned else default_lineup(database, job)
    first = OurBundle("tunefarm", precision, build_s=job.elapsed_s or None, folder=folder / "tuned")
    with LocalBuilders(default_builders() if job.trials_budget == 0 else 1, EXPORT_TIMEOUT_S) as builders:
        maker = KernelMaker(database, source.device, builders.call_all)
        tuned = maker.kernels(choice.lineup)
        builders.submit(calls.write_bundle, source, tuned, None, first.folder).result()
        if defaults is None:
            note = "A default schedule does not work, or is untried."
            return [first, Contestant("tunefarm-default", precision, note=note)], False
        default = tuned if is_untuned else maker.kernels(defaults)
        second = OurBundle("tunefarm-default", precision, folder=folder / "default", beside=first.folder)
        if not (same := same_code(default, tuned)):
            builders.submit(calls.write_bundle, source, default, None, second.folder).result()
    return [first, second], same


def peers_of(model: bytes, precision: str, device: Device) -> list[Contestant]:
    """The other engines for a job of this precision. A quantised file has no float form to give them."""
    quantised = is_quantised(model)
    narrow = ["int8"] if quantised or precision == "int8" else []
    tensorrt = narrow if quantised else ["float32", "float16", *narrow]
    runtime = narrow if quantised else ["float32", *narrow]
    peers: list[Contestant] = [TensorRt("tensorrt", each, model=model, is_quantised=quantised) for each in tensorrt]
    if WITH_DLA.intersection(device.model.split(EITHER)):
        peers.append(TensorRt("tensorrt-dla", tensorrt[-1], model=model, is_quantised=quantised))
    return [*peers, *(OnnxRuntime("onnxruntime", each, model=model, is_quantised=quantised) for each in runtime)]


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
        for entrant in (one for one in entrants[:: -1 if turn % 2 else 1] if not one.failed):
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
    samples = [
        sample_of([theirs.median_ms], [ours.median_ms]) if theirs.sample is None else theirs.sample
        for theirs, ours in zip(entrant.turns, tuned.turns, strict=True)
    ]
    gain = gain_of(samples)
    return replace(row, ratio=gain.ratio, ratio_range=(gain.low, gain.high))


def compare_job(database: Database, job: Job, place: Place | None, say: Callable[[str], None]) -> Comparison:
    """With no place, on this machine. The result is kept for the job's report."""
    if job.wrong_output:
        raise JobConflict(f"Job {job.name} cannot be compared until it is resumed and passes. {job.wrong_output}")
    device, trials_done = job_model(database, job).device, job_status(database, job).trials_done
    with tempfile.TemporaryDirectory(prefix="tunefarm-") as scratch:
        (tuned, default), same = _ours(database, job, Path(scratch))
        model = peer_model(job.model, job.folder, load_model(job.model, base=job.folder))
        with _leased(job, place, say) as leased:
            board = leased.board
            _check_fit(job, board)
            peers = peers_of(model, job.settings.precision, board.device)
            entrants = [tuned, *peers] if same else [tuned, default, *peers]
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
