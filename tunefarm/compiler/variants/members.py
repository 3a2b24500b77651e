"""One variant's members for one task: all of them listed, or too many to list and so sampled and mutated."""

import heapq
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

from tunefarm.compiler.variants.variant import Choices, Factors, Knobs, Traits, Variant
from tunefarm.core.tuning import Schedule

T = TypeVar("T")
_Place = tuple[int, ...]
"""A member of a product, as its entry in each factor."""
_Cost = Callable[[Traits], tuple[float, ...]]

_PROMISING = 1.6
"""Members estimated within this factor of their variant's best are proposed before any of the others."""
_FEWEST_PROMISING = 8
_MOST_LISTED = 3000
_RANDOM_STARTS = 64
_TRIES = 100
"""For each member that is wanted at random, since most combinations may be illegal."""
_BEST_ENTRIES = 64
_SPARE_LOOKS = 3000
_DESCENT = 300
"""How many members a descent looks at."""
_MOST_KEPT = 256


def _distance(one: Knobs, other: Knobs) -> float:
    return sum(abs(math.log2((value + 0.5) / (other[name] + 0.5))) for name, value in one.items() if name in other)


def ever_smaller(ranked: Iterable[tuple[Traits, T]]) -> list[tuple[Traits, T]]:
    """The first, and each whose weights are smaller than those of all before it."""
    found: list[tuple[Traits, T]] = []
    for traits, member in ranked:
        if not found or traits.added_weights < found[-1][0].added_weights:
            found.append((traits, member))
    return found


class Members:
    """Those given, the most promising first."""

    def __init__(self, variant: Variant, choices: Choices, estimated: Iterable[tuple[Traits, Knobs]]) -> None:
        self.variant, self.choices = variant, choices
        ranked = sorted(estimated, key=lambda pair: pair[0].cycles)
        self.ranked = [(traits.cycles, knobs) for traits, knobs in ranked]
        self.ever_smaller = ever_smaller(ranked)
        self.best_cycles = self.ranked[0][0] if self.ranked else math.inf
        self._promising = {self._values(knobs): variant.schedule(knobs) for _, knobs in self.ranked[: self._count()]}
        self.schedules = list(self._promising.values())

    @cached_property
    def _all(self) -> dict[tuple[int, ...], Knobs]:
        return {self._values(knobs): knobs for _, knobs in self.ranked}

    @cached_property
    def _settings(self) -> list[list[int]]:
        return [sorted(set(values)) for values in zip(*self._all, strict=True)]

    def _count(self) -> int:
        return max(_FEWEST_PROMISING, sum(cycles <= self.best_cycles * _PROMISING for cycles, _ in self.ranked))

    def _values(self, knobs: Knobs) -> tuple[int, ...]:
        completed = self.variant.completed(knobs)
        return tuple(completed.get(name, -1) for name in self.variant.knobs)

    def sample(self, rng: random.Random) -> Schedule:
        return rng.choice(self.schedules)

    def nearest(self, knobs: Knobs) -> Schedule:
        completed = self.variant.completed
        wanted = completed(knobs)
        if exact := self._all.get(self._values(knobs)):
            return self.variant.schedule(exact)
        return min(self.schedules, key=lambda schedule: _distance(completed(schedule.knobs), wanted))

    def neighbours(self, knobs: Knobs) -> list[Schedule]:
        """Promising or not, so that the search can walk to what the estimates get wrong."""
        values, found = self._values(knobs), []
        for place, settings in enumerate(self._settings):
            for setting in settings:
                other = self._all.get((*values[:place], setting, *values[place + 1 :]))
                if other and setting != values[place]:
                    found.append(self.variant.schedule(other))
        return found

    def varied(self, count: int) -> list[Schedule]:
        """Promising members that differ from one another in at least two knobs, as far as there are any."""
        chosen: list[tuple[int, ...]] = []
        for least in (2, 1):
            for values in self._promising:
                differences = (sum(a != b for a, b in zip(values, other, strict=True)) for other in chosen)
                if len(chosen) < count and all(difference >= least for difference in differences):
                    chosen.append(values)
        return [self._promising[values] for values in chosen]

    def unranked(self) -> Iterator[Schedule]:
        """The members that `ranked` lacks."""
        return iter(())


class _Factor:
    def __init__(self, entries: Sequence[Knobs]) -> None:
        self.entries, self._names = entries, list(entries[0])
        self._indices = {self._values(entry): index for index, entry in enumerate(entries)}

    def _values(self, knobs: Knobs) -> tuple[int, ...]:
        return tuple(knobs.get(name, -1) for name in self._names)

    def index(self, knobs: Knobs) -> int | None:
        return self._indices.get(self._values(knobs))

    @cached_property
    def adjacent(self) -> dict[int, list[int]]:
        """For each entry, those in which one knob has its next smaller or larger setting."""
        found, ascending = defaultdict(list), sorted(self._indices.items())
        for knob in range(len(self._names)):
            previous: dict[tuple[int, ...], int] = {}
            for values, index in ascending:
                if (others := values[:knob] + values[knob + 1 :]) in previous:
                    found[index].append(previous[others])
                    found[previous[others]].append(index)
                previous[others] = index
        return found


class _Product:
    """The legal combinations of some factors."""

    def __init__(self, variant: Variant, choices: Choices, factors: Factors) -> None:
        self._variant, self._choices, self._keeps = variant, choices, factors.keeps
        self.factors = [_Factor(entries) for entries in factors.each]

    def member(self, place: _Place) -> Knobs | None:
        knobs = self._variant.completed({})
        for factor, index in zip(self.factors, place, strict=True):
            knobs.update(factor.entries[index])
        return knobs if self._choices.is_legal(knobs) and self._keeps(knobs) else None

    def place(self, knobs: Knobs, otherwise: _Place) -> _Place:
        """`otherwise` stands in for each factor that has no entry with these knobs."""
        indices = (factor.index(knobs) for factor in self.factors)
        return tuple(other if index is None else index for index, other in zip(indices, otherwise, strict=True))

    def places(self) -> Iterator[_Place]:
        return itertools.product(*(range(len(factor.entries)) for factor in self.factors))

    def any_place(self, rng: random.Random) -> _Place:
        return tuple(rng.randrange(len(factor.entries)) for factor in self.factors)

    def around(self, place: _Place) -> list[_Place]:
        return [
            (*place[:at], index, *place[at + 1 :])
            for at, factor in enumerate(self.factors)
            for index in factor.adjacent[place[at]]
        ]


def _by_time(traits: Traits) -> tuple[float, ...]:
    return (traits.cycles,)


def _by_size(traits: Traits) -> tuple[float, ...]:
    return traits.added_weights, traits.cycles


class _Scout:
    """Looks for the best estimates and smallest weights, always alike. Its work grows with the sum of the factors."""

    def __init__(self, product: _Product, choices: Choices) -> None:
        self._product, self._choices = product, choices
        self._seen: set[_Place] = set()
        self.found: dict[_Place, tuple[Traits, Knobs]] = {}
        rng = random.Random(0)
        drawn = (product.any_place(rng) for _ in range(_RANDOM_STARTS * _TRIES))
        if list(itertools.islice(filter(self._is_member, drawn), _RANDOM_STARTS)):
            self._sweep(_by_time)
            for cost in (_by_time, _by_size):
                self._sweep(cost, _BEST_ENTRIES)
                self._descend(cost)

    def _is_member(self, place: _Place) -> bool:
        if place not in self._seen:
            self._seen.add(place)
            if knobs := self._product.member(place):
                self.found[place] = self._choices.estimate(knobs), knobs
        return place in self.found

    def _sweep(self, cost: _Cost, most: int | None = None) -> None:
        """Tries each factor's entries, or the `most` best so far, beside the best partner with which each is legal."""
        for at, factor in enumerate(self._product.factors):
            ranked = sorted(self.found, key=lambda place: cost(self.found[place][0]))
            entries = list(dict.fromkeys(place[at] for place in ranked))[:most] if most else range(len(factor.entries))
            partners = list(dict.fromkeys((place[:at], place[at + 1 :]) for place in ranked))
            # A few partners serve nearly all entries. The others are searched only until that has cost too much.
            useful, spare_looks = [0], _SPARE_LOOKS
            for index in entries:
                for looks, rank in enumerate(itertools.chain(useful, range(min(spare_looks, len(partners))))):
                    before, after = partners[rank]
                    spare_looks -= looks >= len(useful)
                    if self._is_member((*before, index, *after)):
                        useful = sorted({*useful, rank})
                        break

    def _descend(self, cost: _Cost) -> None:
        """Looks around the cheapest member that it has not yet looked around, so it also leaves a local minimum."""
        waiting, most = [(cost(traits), place) for place, (traits, _) in self.found.items()], len(self._seen) + _DESCENT
        heapq.heapify(waiting)
        while waiting and len(self._seen) < most:
            for place in self._product.around(heapq.heappop(waiting)[1]):
                if place not in self._seen and self._is_member(place):
                    heapq.heappush(waiting, (cost(self.found[place][0]), place))


class _Sampled(Members):
    """Only what the scout found is ranked. The others are reached by crossing and mutating those."""

    def __init__(self, variant: Variant, choices: Choices, product: _Product) -> None:
        found = _Scout(product, choices).found
        super().__init__(variant, choices, found.values())
        self._product, self._scouted = product, set(found)
        self._parents = sorted(found, key=lambda place: found[place][0].cycles)[: super()._count()]

    def _count(self) -> int:
        return min(_MOST_KEPT, super()._count())

    def _schedules(self, places: Iterable[_Place]) -> Iterator[Schedule]:
        return map(self.variant.schedule, filter(None, map(self._product.member, places)))

    def _child(self, rng: random.Random) -> _Place:
        """Each factor's entry is from a parent of its own, and then one knob may take a step."""
        place = tuple(self._parents[int(len(self._parents) * rng.random() ** 2)][at] for at in self._factors)
        return rng.choice([place, *self._product.around(place)])

    @property
    def _factors(self) -> range:
        return range(len(self._product.factors))

    def sample(self, rng: random.Random) -> Schedule:
        return next(self._schedules(self._child(rng) for _ in range(_TRIES)), None) or super().sample(rng)

    def nearest(self, knobs: Knobs) -> Schedule:
        return next(self._schedules([self._place(knobs)]), None) or super().nearest(knobs)

    def neighbours(self, knobs: Knobs) -> list[Schedule]:
        return list(self._schedules(self._product.around(self._place(knobs))))

    def _place(self, knobs: Knobs) -> _Place:
        completed = self.variant.completed(knobs)
        if -1 not in (exact := self._product.place(completed, (-1,) * len(self._factors))):
            return exact
        close = self._product.place(self.variant.completed(super().nearest(knobs).knobs), exact)
        return self._product.place(completed, close)

    def unranked(self) -> Iterator[Schedule]:
        return self._schedules(place for place in self._product.places() if place not in self._scouted)


def members_of(variant: Variant, choices: Choices) -> Members:
    offered = choices.members()
    listed: Iterable[Knobs]
    if not isinstance(offered, Factors):
        listed = map(variant.completed, offered)
    elif not (size := math.prod(map(len, offered.each))):
        listed = ()
    elif size > _MOST_LISTED:
        return _Sampled(variant, choices, _Product(variant, choices, offered))
    else:
        product = _Product(variant, choices, offered)
        listed = filter(None, map(product.member, product.places()))
    return Members(variant, choices, ((choices.estimate(knobs), knobs) for knobs in listed))
