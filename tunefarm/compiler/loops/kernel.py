"""A candidate in TVM's terms: an unscheduled function, and the trace that schedules it."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import tvm_ffi
from tvm import s_tir, tirx

from tunefarm.core.operands import Packing


@dataclass(frozen=True)
class Kernel:
    _function: tirx.PrimFunc
    packings: Mapping[str, Packing]
    """By the name of the task's argument."""
    _apply: Callable[[s_tir.Schedule], None]

    @property
    def function(self) -> tirx.PrimFunc:
        """Serial loops. For our own variants it already has the tile sizes, since the weights' layout depends on them.

        A copy each time, because a schedule rewrites nested blocks in place.
        """
        return s_tir.renew_defs(self._function)

    def scheduled(self) -> s_tir.Schedule:
        """Its `mod["main"]` is what gets compiled, and its `trace` leads there from `function`."""
        schedule = s_tir.Schedule(self.function, error_render_level="fast")
        self._apply(schedule)
        return schedule

    @property
    def hash(self) -> str:
        described = (tvm_ffi.structural_hash(self._function), sorted(self.packings.items()))
        return hashlib.sha256(repr(described).encode()).hexdigest()[:16]
