"""An admitted board, on which the known-answer kernel shows how fast it is running, and whether it works."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

from tunefarm.core.errors import BoardLost
from tunefarm.core.runner import Measurement, MeasureRequest, Runner
from tunefarm.core.tuning import Outcome
from tunefarm.farm.fleet.health import BoardHealth, has_drifted, next_level

_CHECK_EVERY_S = 0.5
_CHECK_SHARE = 0.04
_NORM_S = 1.0
_FEWEST_NORM_READINGS, _MOST_NORM_READINGS = 3, 60


class AdmittedBoard:
    def __init__(self, runner: Runner, quiet: Callable[[], AbstractContextManager[None]], health: BoardHealth) -> None:
        self.runner, self.quiet, self.health = runner, quiet, health
        self.proven: MeasureRequest | None = None
        """The last candidate that went well."""
        self._reference: MeasureRequest | None = None
        self._norm_ms = 1.0
        self._next_check_s = 0.0

    def measure(self, request: MeasureRequest) -> Measurement:
        with self.quiet():
            started = time.monotonic()
            result = self.runner.measure(request)
            if result.killed:
                raise BoardLost(f"Something on it ended the work. {result.error}")
            phases_s = {f"board.{name}": seconds for name, seconds in result.phases_s.items()}
            return replace(result, phases_s={"board": time.monotonic() - started, **phases_s})

    def measure_confirmed(self, request: MeasureRequest) -> Measurement:
        """A failure stands only if it happens again, between two good runs of the known-answer kernel."""
        result = self.measure(request)
        if result.outcome != Outcome.OK:
            self._reference_ms()
            result = self.measure(request)
        if result.outcome != Outcome.OK:
            self._reference_ms()
        return result

    def calibrate(self, reference: MeasureRequest, norm_ms: float | None, keep_norm: Callable[[float], float]) -> None:
        """A device with no norm yet gets this board's. `keep_norm` answers with another's, if that came first."""
        self._reference = reference
        self._norm_ms = norm_ms or keep_norm(self._usual_ms())
        self.check_drift()

    def steady(self, request_for: Callable[[float], MeasureRequest], best_ms: float) -> tuple[Measurement, float]:
        """Measures between two looks at the drift, and once more if the board changed speed in between."""
        if self._check_due():
            self.check_drift()
        for _ in range(2):
            drift = self.health.drift
            request = request_for(drift)
            result = self.measure_confirmed(request)
            if result.outcome != Outcome.OK:
                break
            self.proven = request
            if self._check_due() or statistics.median(result.samples_ms) / drift < best_ms:
                self.check_drift()
            if self.health.drift == drift:
                break
        return result, min(drift, self.health.drift)

    def check_drift(self) -> None:
        started = time.monotonic()
        first = self._reference_ms() / self._norm_ms
        if has_drifted(self.health.drift, first):
            self.health.drift = next_level(self.health.drift, first, self._reference_ms() / self._norm_ms)
        now = time.monotonic()
        self._next_check_s = now + min(30.0, max(_CHECK_EVERY_S, (now - started) / _CHECK_SHARE))

    def _usual_ms(self) -> float:
        """Every latency on the device is scaled by this for good, so it must outlast a slow or a fast spell."""
        ends_s = time.monotonic() + _NORM_S
        readings_ms = [self._reference_ms() for _ in range(_FEWEST_NORM_READINGS)]
        while len(readings_ms) < _MOST_NORM_READINGS and time.monotonic() < ends_s:
            readings_ms.append(self._reference_ms())
        return statistics.median(readings_ms)

    def _check_due(self) -> bool:
        return time.monotonic() >= self._next_check_s

    def _reference_ms(self) -> float:
        assert self._reference is not None
        result = self.measure(self._reference)
        if result.outcome != Outcome.OK:
            raise BoardLost(f"The known-answer kernel, which it ran before, ended in {result.outcome}: {result.error}")
        return min(result.samples_ms)
