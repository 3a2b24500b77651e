"""What a variant is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, Protocol

from tunefarm.compiler.graph.definition import Definition
from tunefarm.core.device import Device
from tunefarm.core.tuning import Schedule

Knobs = Mapping[str, int]


class Knob(NamedTuple):
    least: int = 1
    most: int = 1 << 20
    neutral: int | None = None
    """The value that gives the loops from before the knob was added. Schedules leave it out, so their hashes stay."""


class Traits(NamedTuple):
    """A candidate as its knobs imply it. What does not apply to a variant is zero."""

    cycles: float
    """The estimate of its time. Only the order that it gives has to be roughly right; measurements correct it."""
    work: float = 1
    """Operations done, padding included, over those of the plain algorithm."""
    tile_rows: float = 0
    tile_columns: float = 0
    """Pixels and channels that one thread holds in registers."""
    block_rows: float = 0
    block_columns: float = 0
    """The same for one job of a CPU, or one block of a GPU."""
    step: float = 0
    """The unrolled length of the sum."""
    registers: float = 0
    """A share of a CPU's vector registers; the count for a GPU thread."""
    reuse: float = 0
    """Operations for each load in the innermost loop."""
    row_waste: float = 0
    column_waste: float = 0
    jobs: float = 0
    balance: float = 0
    """The share of the cores' time that the jobs fill."""
    parallel: float = 0
    staged: float = 0
    prefetch: float = 0
    by_channel: float = 0
    finish_vectors: float = 0
    """The registers that a CPU takes through an activation at once."""
    inner_footprint: float = 0
    """What the innermost loops reuse, over the first-level cache; shared memory over its limit on a GPU."""
    outer_footprint: float = 0
    """What a job reuses, over the second-level cache."""
    weight_footprint: float = 0
    memory_share: float = 0
    """Of the estimate, the part that waits for memory."""
    threads: float = 0
    occupancy: float = 0
    added_weights: float = 0
    """The values that packing adds to the task's weights. This one must be exact."""


class Factors(NamedTuple):
    """Members that are too many to list: each legal way to take one entry from every factor."""

    each: Sequence[Sequence[Knobs]]
    """A factor lists the settings of its own knobs. Knobs that are tied closely belong in one."""
    keeps: Callable[[Knobs], bool] = lambda knobs: True
    """Whether a legal combination is worth proposing. At least one in a hundred of all should pass."""


class Choices(Protocol):
    """One variant, applied to one task on one device. It is always given every knob."""

    def members(self) -> list[dict[str, int]] | Factors:
        """The legal settings that are worth proposing. No two of them give the same code."""

    def is_legal(self, knobs: Knobs) -> bool:
        """Whether the loops are right with these knobs. It must not depend on an estimate."""

    def estimate(self, knobs: Knobs) -> Traits: ...


@dataclass(frozen=True)
class Variant:
    name: str
    revision: int
    """Raised whenever the same knobs come to give other loops, or stop being legal."""
    accepts: Callable[[Any], bool]
    """Takes a task's operator, which is None for a generic task."""
    knobs: Mapping[str, Knob]
    choices: Callable[[Any, Any, Device], Choices]
    """Takes a task's definition, its operator and the device."""
    loops: str
    """The function from choices and knobs to a Kernel, as `module:name`. Only builders import it."""
    offered: Callable[[Definition, Device], bool] = lambda definition, device: True
    """Whether it suits the task's number types and the device's instructions."""

    def schedule(self, knobs: Knobs) -> Schedule:
        stated = {name: value for name, value in knobs.items() if value != self.knobs[name].neutral}
        return Schedule(self.name, stated, self.revision)

    def completed(self, knobs: Knobs) -> dict[str, int]:
        """With the neutral values that a schedule leaves out."""
        neutral = {name: knob.neutral for name, knob in self.knobs.items() if knob.neutral is not None}
        return {**neutral, **knobs}

    def in_range(self, knobs: Knobs) -> bool:
        return knobs.keys() == self.knobs.keys() and all(
            knob.least <= knobs[name] <= knob.most for name, knob in self.knobs.items()
        )


def combinations(fixed: Knobs, **choices: Sequence[int]) -> list[dict[str, int]]:
    return [{**fixed, **dict(zip(choices, values, strict=True))} for values in product(*choices.values())]
