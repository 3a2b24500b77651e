"""Which kernel each task ends with. The fastest trials challenge its incumbent inside the whole model, in rounds."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from tunefarm.core.errors import HostFault, TunefarmError
from tunefarm.core.records import Standing
from tunefarm.core.tuning import Task
from tunefarm.farm.tuning.choice import DEEPEST, measured_options
from tunefarm.farm.tuning.contest import Result, contest, noise_note
from tunefarm.farm.tuning.kernels import KernelMaker
from tunefarm.farm.tuning.pairing import WholeModels
from tunefarm.farm.tuning.trial import Trials
from tunefarm.farm.tuning.weights import Option, WeightBound
from tunefarm.store import events, standings

_CONTENDER = 1.1
"""A trial that takes, alone, so many times the incumbent's time has no hope in the model."""


def _standing(option: Option) -> Standing:
    assert option.standing is not None
    return option.standing


def _standings(options: Mapping[Task, Option]) -> dict[Task, Standing]:
    return {task: _standing(one) for task, one in options.items()}


@dataclass
class _Entrants:
    """One task's."""

    incumbent: Option
    waiting: list[Option]
    """The challengers that have not had their round, the fastest alone first."""
    led_alone: list[Option]
    """They have lost unless they win here."""
    timed: list[tuple[Option, Result]] = field(default_factory=list)

    def winner(self) -> Option:
        """Its time is the incumbent's, over what it gained in the model."""
        won = [(one, result.gain) for one, result in self.timed if result.wins]
        best, gain = max(won, key=lambda pair: pair[1], default=(self.incumbent, 1.0))
        return best._replace(standing=replace(_standing(best), latency_ms=_standing(self.incumbent).latency_ms / gain))


class KernelContest:
    def __init__(self, trials: Trials, rounds: int) -> None:
        """The challengers are built and checked here, on a board."""
        self._trials, self._caps, self._rounds = trials, trials.restored.caps, rounds
        self._bound = WeightBound(list(self._caps), trials.device, trials.job.settings.max_weights)
        self._entrants = {task: self._entrants_of(task, one) for task, one in self._incumbents().items()}
        offered = [(task, _standing(one)) for task, entrants in self._entrants.items() for one in entrants.waiting]
        verified = trials.verifier.verify(offered)
        for entrants in self._entrants.values():
            entrants.waiting = [one for one in entrants.waiting if _standing(one).trial_id in verified]

    def _within_cap(self, task: Task, ranked: Iterable[Standing]) -> Iterator[Option]:
        options = measured_options(self._trials.database, self._trials.device, task, ranked)
        return (one for one in options if one.size_bytes <= self._caps[task])

    def _incumbents(self) -> dict[Task, Option]:
        """The defaults, or an earlier contest's winners. Empty unless every task has a kernel that works."""
        job = self._trials.job
        defaults, holders = {}, {}
        for task in self._caps:
            with self._trials.database.reading() as connection:
                default = standings.default(connection, job, task.workload)
                ranked = [default] if default else standings.leaders(connection, job, task.workload, DEEPEST)
                winners = standings.model_winners(connection, job, task.workload)
            if not (base := next(self._within_cap(task, ranked), None)):
                return {}
            defaults[task] = base
            holders[task] = next(self._within_cap(task, winners), base)
        return defaults | self._bound.affordable(defaults, holders)

    def _entrants_of(self, task: Task, incumbent: Option) -> _Entrants:
        job, held = self._trials.job, _standing(incumbent)
        with self._trials.database.reading() as connection:
            untested = standings.untested_in_model(connection, job, task.workload, _CONTENDER * held.latency_ms)
            unbeaten = standings.unbeaten(connection, job, task.workload)
        distinct = {one.code_hash: one for one in untested if one.code_hash != held.code_hash}
        waiting = list(islice(self._within_cap(task, distinct.values()), self._rounds))
        return _Entrants(incumbent, waiting, list(self._within_cap(task, unbeaten)))

    def run(self, models: WholeModels, maker: KernelMaker) -> dict[Task, Standing]:
        """Each task's winner. All rounds meet the same incumbents, so each needs only one new bundle."""
        incumbents = _standings({task: one.incumbent for task, one in self._entrants.items()})
        noise = ""
        for _ in range(self._rounds):
            if not (entered := self._next_round()):
                break
            pair = maker.kernels(incumbents), maker.kernels(incumbents | _standings(entered))
            try:
                results = contest(models, *pair, entered)
            except HostFault:
                raise
            except TunefarmError as error:
                self._note(f"A round of challengers was not timed inside the whole model: {error}")
                break
            noise = noise or noise_note(results)
            for task, result in results.items():
                self._entrants[task].timed.append((self._entrants[task].waiting.pop(0), result))
        return self._record(noise)

    def _next_round(self) -> dict[Task, Option]:
        """As many as fit the bound beside the winners so far, so that any of them may join those."""
        winners = {task: one.winner() for task, one in self._entrants.items()}
        return self._bound.affordable(winners, {task: one.waiting[0] for task, one in self._entrants.items() if one.waiting})

    def _record(self, noise: str) -> dict[Task, Standing]:
        winners = _standings({task: one.winner() for task, one in self._entrants.items()})
        contested = {task: one for task, one in self._entrants.items() if one.timed}
        for task, entrants in contested.items():
            last = entrants.timed[-1][1]
            samples_ms = {_standing(one).trial_id: result.new_ms for one, result in entrants.timed}
            samples_ms[_standing(entrants.incumbent).trial_id] = last.old_ms
            losers = {*samples_ms, *(_standing(one).trial_id for one in entrants.led_alone)}
            standings.record_contest(self._trials.database, self._trials.job, winners[task], losers, samples_ms, last.board)
        if contested:
            won = sum(winners[task] != one.incumbent.standing for task, one in contested.items())
            tasks = "1 task" if len(contested) == 1 else f"{len(contested)} tasks"
            self._note(f"{tasks} had challengers. Inside the whole model, one was clearly faster in {won}.{noise}")
        return winners

    def _note(self, message: str) -> None:
        events.log_event(self._trials.database, self._trials.job.id, "note", message)
