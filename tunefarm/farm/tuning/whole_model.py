"""The end of every job: the tuned model must beat the default one, and is then checked and timed on fresh samples."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tunefarm.boards.session.profiling import profile_on_board
from tunefarm.core.errors import BoardLost, BoardRefused, HostFault, OutOfRange, TunefarmError
from tunefarm.core.model_timing import ModelTiming, timed_alone, timed_in_pairs
from tunefarm.core.pairs import Verdict, gain_of, sample_of, verdict
from tunefarm.core.records import Job, Standing
from tunefarm.core.runner import Board
from tunefarm.core.tuning import Task
from tunefarm.farm.fleet.admitted_board import AdmittedBoard
from tunefarm.farm.fleet.board_work import BoardWork, Followup
from tunefarm.farm.tuning import timing
from tunefarm.farm.tuning.choice import Lineup, choose, default_lineup
from tunefarm.farm.tuning.kernels import KernelMaker, same_code
from tunefarm.farm.tuning.merging import forget_merges
from tunefarm.farm.tuning.pairing import Kernels, Sample, WholeModels, WrongOutput
from tunefarm.farm.tuning.pipeline import Pipeline
from tunefarm.store import events, jobs, results
from tunefarm.store.database import Database
from tunefarm.store.measurements import keep_measurement

_PROFILE_S = 0.3
_PROFILE_LIMIT_S = 60
_PROFILE_TRIES = 2


def gains(samples: Sequence[Sample]) -> list[float]:
    """Of the second model over the first, in the form that the rule takes."""
    return [sample_of(sample.times_ms[0][:, 0], sample.times_ms[1][:, 0]) for sample in samples]


def enough_to_decide(samples: Sequence[Sample], spent_s: float) -> bool:
    return timing.enough_of_contest([(1.0, gains(samples))], spent_s, whole=True)


def enough_to_report(samples: Sequence[Sample], spent_s: float) -> bool:
    return timing.enough_to_report(gains(samples), spent_s)


def _last_ms(samples: Sequence[Sample]) -> list[float]:
    return [float(np.median(sample.times_ms[-1])) for sample in samples]


def _why_defaults_stay(samples: Sequence[float]) -> str:
    gain = gain_of(samples)
    figure = f"{gain.ratio:.3f}× as fast as with the defaults (95% interval {gain.low:.3f} to {gain.high:.3f})"
    cause = "" if verdict(samples) == Verdict.LOSES else " That is too close to call, or the board too noisy."
    return f"With the tuned kernels the whole model ran {figure}.{cause} So the job keeps the defaults."


class _LastPhase:
    def __init__(self, models: WholeModels, maker: KernelMaker) -> None:
        self._models, self._maker = models, maker
        self.notes: list[str] = []

    def alone(self, kernels: Kernels, same_as_default: bool = False) -> ModelTiming:
        samples = self._models.sample([kernels], lambda samples, _: timing.enough_alone(len(samples)))
        return timed_alone(_last_ms(samples), same_as_default)

    def against_defaults(self, tuned: Kernels, lineup: Lineup | None) -> tuple[ModelTiming, Kernels]:
        """The timing, and the kernels that it is of."""
        if lineup is None:
            self.notes.append("There is no speed-up to report, since a default schedule does not work.")
            return self.alone(tuned), tuned
        default = self._maker.kernels(lineup)
        if same_code(default, tuned):
            return self.alone(tuned, same_as_default=True), tuned
        try:
            deciding = gains(self._models.sample([default, tuned], enough_to_decide))
            fresh = self._models.sample([default, tuned], enough_to_report) if verdict(deciding) == Verdict.WINS else []
        except HostFault:
            raise
        except TunefarmError as error:
            measured = self.alone(tuned)
            cause = str(error).rstrip(".")
            self.notes.append(f"There is no speed-up to report, since the model failed beside its defaults: {cause}.")
            return measured, tuned
        if fresh:
            return timed_in_pairs(_last_ms(fresh), gains(fresh)), tuned
        self.notes.append(_why_defaults_stay(deciding))
        return self.alone(default, same_as_default=True), default

    def profile(self, kernels: Kernels, pipeline: Pipeline) -> dict[str, Any] | None:
        """For the report's roofline. A job does not fail for the want of it."""
        (folder,) = self._models.pair([kernels]).folders
        profiles: list[dict[str, Any]] = []

        def measure(board: AdmittedBoard) -> Followup:
            try:
                with board.quiet():
                    profiles.append(profile_on_board(board.runner, folder, energy=False, span_s=_PROFILE_S))
            except (BoardLost, BoardRefused):
                raise
            except TunefarmError as error:
                return give_up(board.runner.board, str(error))
            return lambda: None

        def give_up(board: Board, cause: str) -> Followup:
            return partial(self.notes.append, f"The model was not profiled on {board.name}. {cause}")

        pipeline.measure(BoardWork(measure, give_up, _PROFILE_LIMIT_S, _PROFILE_TRIES))
        pipeline.drain()
        return profiles[-1] if profiles else None


def time_whole_model(
    database: Database,
    job: Job,
    pipeline: Pipeline,
    models: WholeModels,
    maker: KernelMaker,
    winners: Mapping[Task, Standing],
    shared: bool,
) -> None:
    """The `winners` of a `shared` history stand, and are not compared with the defaults."""
    choice = choose(database, job, jobs.job_tasks(database, job.id), preferred=winners)
    lineup, phase = choice.lineup, _LastPhase(models, maker)
    tuned: Kernels = maker.kernels(lineup)
    phase.notes += [*choice.warnings, *maker.warnings]
    defaults = default_lineup(database, job)
    try:
        measured, kernels = (phase.alone(tuned), tuned) if shared else phase.against_defaults(tuned, defaults)
    except WrongOutput as error:
        message = f"Each kernel is right alone, but the whole model's {error}. Do not deploy it; please report this."
        jobs.set_wrong_output(database, job.id, message)
        raise TunefarmError(message) from error
    except OutOfRange as error:
        raise OutOfRange(f"The whole model cannot be timed, since even seeded inputs overflow it. {error}") from error
    phase.notes += filter(None, [models.pair([kernels]).tests[0].caution])
    profile = None if shared else phase.profile(kernels, pipeline)
    if defaults and kernels is not tuned:
        lineup = defaults
        forget_merges(database, job)
    for note in phase.notes:
        events.note_once(database, job.id, note)
    keep_measurement(database, job.id, "profile", profile)
    timed = {task.workload: one for task, one in lineup.items() if isinstance(one, Standing)}
    results.finish(database, job, timed, measured)
    keep_measurement(database, job.id, "shared_winners", None)
