"""Which kernel each task ends with. The fastest trials challenge its incumbent inside the whole model, in rounds."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from tunefarm.compiler.graph.plan import read_plan
from tunefarm.core.errors import HostFault, TunefarmError
from tunefarm.core.records import Standing
from tunefarm.core.tuning import Task
from tunefarm.farm.plans import job_plan
from tunefarm.farm.tuning.choice import DEEPEST, measured_options
from tunefarm.farm.tuning.contest import Result, contest, noise_note
from tunefarm.farm.tuning.kernels import KernelMaker
from tunefarm.farm.tuning.pairing import WholeModels
from tunefarm.farm.tuning.trial import Trials
from tunefarm.farm.tuning.weights import Option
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
    winner: Option | None = None

    def held(self) -> Option:
        return self.winner or self.incumbent

    def take(self, option: Option, gain: float) -> None:
        """Its time becomes the incumbent's, over what it gained in the model."""
        standing = replace(_standing(option), latency_ms=_standing(self.incumbent).latency_ms / gain)
        if standing.latency_ms < _standing(self.held()).latency_ms:
            self.winner = option._replace(standing=standing)

    def hopeful(self) -> Option | None:
        """With no winner, the challenger that seemed fastest, if it seemed faster than the incumbent."""
        option, result = max(self.timed, key=lambda pair: pair[1].gain, default=(None, None))
        return option if result and result.gain > 1 and not self.winner else None


class KernelContest:
    def __init__(self, trials: Trials, rounds: int) -> None:
        """The challengers are built and checked here, on a board."""
        self._trials, self._caps, self._rounds = trials, trials.caps, rounds
        self._bound = trials.bound
        self._plan = read_plan(job_plan(trials.database, trials.job))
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
        # Another algorithm is likelier than a near twin to fare otherwise in the model.
        firsts = {one.schedule.variant: one for one in reversed(distinct.values())}
        ranked = sorted(distinct.values(), key=lambda one: one not in firsts.values())
        waiting = list(islice(self._within_cap(task, ranked), self._rounds))
        return _Entrants(incumbent, waiting, list(self._within_cap(task, unbeaten)))

    def run(self, models: WholeModels, maker: KernelMaker) -> dict[Task, Standing]:
        """Each task's winner. Whatever goes wrong with a challenger's model leaves the winners so far."""
        noise = ""
        try:
            for _ in range(self._rounds):
                noise = noise_note(self._round(models, maker)) or noise
            if self._hopefuls_together(models, maker):
                noise = ""
        except HostFault:
            raise
        except TunefarmError as error:
            self._note(f"Some challengers were not timed inside the whole model: {error}")
        return self._record(noise)

    def _held(self) -> dict[Task, Option]:
        return {task: one.held() for task, one in self._entrants.items()}

    def _round(self, models: WholeModels, maker: KernelMaker) -> list[Result]:
        """Every round meets the same incumbents, so it needs only one new bundle."""
        waiting = {task: one.waiting[0] for task, one in self._entrants.items() if one.waiting}
        if not (entered := self._bound.affordable(self._held(), waiting)):
            return []
        incumbents = {task: one.incumbent for task, one in self._entrants.items()}
        old, new = (maker.kernels(_standings(side)) for side in (incumbents, incumbents | entered))
        results = contest(models, self._plan, old, new, [[task] for task in entered])
        for task, result in zip(entered, results, strict=True):
            entrants = self._entrants[task]
            entrants.timed.append((entrants.waiting.pop(0), result))
            if result.wins:
                entrants.take(entered[task], result.gain)
        return results

    def _hopefuls_together(self, models: WholeModels, maker: KernelMaker) -> bool:
        """Gains that are too small to show one by one may show in their sum, on fresh samples. Says if they did."""
        held = self._held()
        hopefuls = {task: option for task, one in self._entrants.items() if (option := one.hopeful())}
        if len(entered := self._bound.affordable(held, hopefuls)) < 2:
            return False
        old, new = (maker.kernels(_standings(side)) for side in (held, held | entered))
        (result,) = contest(models, self._plan, old, new, [entered])
        for task in entered if result.wins else ():
            self._entrants[task].take(entered[task], result.gain)
        return result.wins

    def _record(self, noise: str) -> dict[Task, Standing]:
        winners = _standings(self._held())
        contested = {task: one for task, one in self._entrants.items() if one.timed}
        # On a noisy board, those that did not win keep their chance.
        for task, entrants in (pair for pair in contested.items() if pair[1].winner or not noise):
            last = entrants.timed[-1][1]
            samples_ms = {_standing(one).trial_id: result.new_ms for one, result in entrants.timed}
            samples_ms[_standing(entrants.incumbent).trial_id] = last.old_ms
            losers = {*samples_ms, *(_standing(one).trial_id for one in entrants.led_alone)}
            standings.record_contest(
                self._trials.database, self._trials.job, winners[task], losers, samples_ms, last.board
            )
        if contested:
            won = sum(one.winner is not None for one in contested.values())
            tasks = "1 task" if len(contested) == 1 else f"{len(contested)} tasks"
            self._note(f"{tasks} had challengers. Inside the whole model, one was faster in {won}.{noise}")
        return winners

    def _note(self, message: str) -> None:
        events.log_event(self._trials.database, self._trials.job.id, "note", message)
