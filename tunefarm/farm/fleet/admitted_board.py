"""An admitted board, on which the known-answer kernel shows whether a failure is a candidate's own."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from tunefarm.core.errors import BoardLost
from tunefarm.core.runner import Measurement, MeasureRequest, Runner
from tunefarm.core.tuning import Outcome
from tunefarm.farm.fleet.health import BoardHealth

Quiet = Callable[[], AbstractContextManager[None]]
"""Keeps the host's builds off the cores of a board that is this machine."""


def measure_quietly(runner: Runner, quiet: Quiet, request: MeasureRequest) -> Measurement:
    with quiet():
        started = time.monotonic()
        result = runner.measure(request)
        if result.killed:
            raise BoardLost(f"Something on it ended the work. {result.error}")
        phases_s = {f"board.{name}": seconds for name, seconds in result.phases_s.items()}
        return replace(result, phases_s={"board": time.monotonic() - started, **phases_s})


@dataclass
class AdmittedBoard:
    runner: Runner
    quiet: Quiet
    health: BoardHealth
    known_answer: MeasureRequest
    proven: MeasureRequest | None = None
    """The last candidate that went well."""

    def measure(self, request: MeasureRequest) -> Measurement:
        return measure_quietly(self.runner, self.quiet, request)

    def measure_confirmed(self, request: MeasureRequest) -> Measurement:
        """A failure stands only if it recurs with no incumbent, between two good runs of the known-answer kernel."""
        alone = replace(request, incumbent=None)
        result = self.measure(request)
        if result.outcome != Outcome.OK:
            self._require_known_answer()
            result = self.measure(alone)
        if result.outcome != Outcome.OK:
            self._require_known_answer()
        else:
            self.proven = alone
        return result

    def _require_known_answer(self) -> None:
        result = self.measure(self.known_answer)
        if result.outcome != Outcome.OK:
            raise BoardLost(f"The known-answer kernel, which it ran before, ended in {result.outcome}: {result.error}")
