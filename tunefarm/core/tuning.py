"""Tasks, the schedules that compute them, and what a build makes of the two."""

import hashlib
import json
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Literal, Protocol

from tunefarm.core.operands import Packing


class Outcome(StrEnum):
    OK = "ok"
    BUILD_ERROR = "build_error"
    BUILD_TIMEOUT = "build_timeout"
    REJECTED = "rejected"
    RUN_ERROR = "run_error"
    RUN_TIMEOUT = "run_timeout"
    WRONG_RESULT = "wrong_result"
    BOARD_CRASH = "board_crash"


@dataclass(frozen=True)
class Task:
    """One logical operator, with whatever is fused into it."""

    workload: str
    """A hash of the definition. The same layer has the same one in every model and on every device."""
    name: str
    """As a person knows it: `conv 3×3 512→1024 @13×13`. Unique within a model."""
    calls: int
    """How many times the model runs it."""
    flops: int
    definition: str
    """JSON with a format version, which only the compiler reads. It holds no trained weights."""

    @property
    def kernel(self) -> str:
        """The function's name in every candidate and in the export."""
        return f"k{self.workload}"


@dataclass(frozen=True)
class Schedule:
    """One way to compute a task: a variant, and the setting of its knobs."""

    variant: str
    """The algorithm and its layouts, such as `direct` or `winograd4`."""
    knobs: Mapping[str, int]
    """Without those at their neutral value."""
    revision: int = 1
    """Of the variant's loops."""

    @cached_property
    def hash(self) -> str:
        # The first revision is left out, as a neutral knob is: format 1 stored these hashes without it.
        parts = [self.variant, sorted(self.knobs.items()), *([self.revision] if self.revision > 1 else [])]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


class Space(Protocol):
    """The schedules of one task on one device. No method touches TVM."""

    def default(self) -> Schedule:
        """Valid and sensible without any measurement."""

    def starters(self) -> Sequence[Schedule]:
        """A few that suit the hardware, covering every variant, the most promising first."""

    def sample(self, rng: random.Random) -> Schedule:
        """One of the promising members."""

    def neighbours(self, schedule: Schedule) -> Sequence[Schedule]:
        """Members that are one knob away."""

    def everything(self) -> Iterable[Schedule]:
        """Every member, the most promising first. There may be millions, so they come one at a time."""

    def applies(self, schedule: Schedule) -> bool:
        """Whether today's loops compute this task rightly with it, be it a member or not."""

    def adapt(self, schedule: Schedule) -> Schedule | None:
        """The nearest promising member to a schedule of any task or revision. None for a foreign variant."""

    def features(self, schedule: Schedule) -> Sequence[float]:
        """Of one length and meaning for all tasks and variants, so that one model can learn from all of them."""


@dataclass(frozen=True)
class Resources:
    """The most that any of a candidate's GPU kernels uses, as ptxas reports it."""

    registers: int
    stack_bytes: int
    shared_bytes: int
    threads: int
    occupancy: float


@dataclass(frozen=True)
class DeviceCode:
    format: Literal["cuda", "ptx", "cubin"]
    code: bytes
    source: str
    functions: bytes
    """TVM's serialised table of the kernels' argument types and launch tags."""


@dataclass(frozen=True)
class KernelCode:
    """A compiled kernel before linking. The store keeps these, so that a bundle holds the code that was measured."""

    name: str
    host_object: bytes
    device: DeviceCode | None = None
    resources: Resources | None = None
    packings: Mapping[str, Packing] = field(default_factory=dict)
    """How it wants its weights laid out, by argument. With these, it runs whatever has become of its variant."""
    flops: int | None = None
    """What it really does, which padding adds to and Winograd's method takes from. Format 1 did not keep that."""

    @property
    def hash(self) -> str:
        return hashlib.sha256(self.host_object + (self.device.code if self.device else b"")).hexdigest()


@dataclass(frozen=True)
class Build:
    """A kernel that is ready for a board. It takes the task's inputs, then its outputs."""

    code: KernelCode
    library: bytes
    variant_hash: str | None = None
    """A hash of the variant's unscheduled function. Kept code that was only linked again has none, and no trace."""
    trace: str | None = None
    """TVM's schedule trace as JSON."""
    phases_s: Mapping[str, float] = field(default_factory=dict)
