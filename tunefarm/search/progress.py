"""How one task's search stands, and from that, how much of the budget it deserves."""

import math
import re
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from tunefarm.core.tuning import Schedule, Space, Task

FAILURE_LIMIT = 16
LEADERS = 4
NO_GAIN = "brought no gain"
EXHAUSTED = "every schedule in its space has been measured"
_GAIN = 0.99
_WINDOW = 16
_MOST_MEASURED = 200


@dataclass(frozen=True)
class Limits:
    trials: int
    trials_per_task: int | None = None
    early_stopping: int | None = None


@dataclass
class TaskProgress:
    task: Task
    space: Space
    seen: set[str] = field(default_factory=set)
    """Hashes of the schedules that are measured, here or in the history, or on their way to a board."""
    code_hashes: set[str] = field(default_factory=set)
    """Of the code that those schedules compiled to."""
    hints: list[Schedule] = field(default_factory=list)
    """Proposed first, whatever the cost model thinks."""
    leaders: list[tuple[float, Schedule]] = field(default_factory=list)
    best_ms: float = math.inf
    spent: int = 0
    awaited: dict[str, Schedule] = field(default_factory=dict)
    """By hash, those that have been proposed and have no result yet."""
    measured: list[tuple[Schedule, float | None]] = field(default_factory=list)
    """A sample of the results; None for a failure."""
    exhausted: bool = False
    allows: Callable[[Schedule], bool] = lambda _: True
    """Whether a schedule may be proposed."""
    forecasts: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=256))
    _since_gain: int = 0
    _bests_ms: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    _failures: Counter[str] = field(default_factory=Counter)
    _any_success: bool = False

    @property
    def pending(self) -> int:
        return len(self.awaited)

    def remember(self, schedule: Schedule, latency_ms: float | None) -> None:
        """Keeps the faster half, and the newest of the rest."""
        self.measured.append((schedule, latency_ms))
        if len(self.measured) > _MOST_MEASURED:
            by_speed = sorted(range(len(self.measured)), key=lambda at: self.measured[at][1] or math.inf)
            del self.measured[min(by_speed[_MOST_MEASURED // 2 :])]

    def note(self, latency_ms: float | None, failure: str = "", spends: bool = True) -> None:
        if spends:
            self.spent += 1
            self._bests_ms.append(self.best_ms)
            self._since_gain = 0 if latency_ms and latency_ms < self.best_ms * _GAIN else self._since_gain + 1
            self._any_success |= latency_ms is not None
            if not self._any_success:
                self._failures[re.sub(r"\b\d[\d.,]*", "N", failure.partition("\n")[0])[:160]] += 1
        self.best_ms = min(self.best_ms, latency_ms or math.inf)

    def rank(self, schedule: Schedule, latency_ms: float) -> None:
        self.leaders = sorted([*self.leaders, (latency_ms, schedule)], key=lambda entry: entry[0])[:LEADERS]

    def stop_reason(self, limits: Limits) -> str | None:
        if self.pending:
            return None
        if not self._any_success and self._failures.total() >= FAILURE_LIMIT:
            grouped = "; ".join(f"{count} × {cause}" for cause, count in self._failures.most_common(4))
            return f"all of its {self._failures.total()} candidates failed: {grouped}"
        if limits.early_stopping and self._since_gain >= limits.early_stopping:
            last = "trial" if self._since_gain == 1 else f"{self._since_gain} trials"
            return f"its last {last} {NO_GAIN}"
        return EXHAUSTED if self.exhausted else None

    def allowance(self, limits: Limits) -> int:
        """How many more trials may start now, if none of those under way turns out well."""
        room = [0 if self.exhausted else limits.trials]
        if limits.trials_per_task:
            room.append(limits.trials_per_task - self.spent - self.pending)
        if limits.early_stopping:
            room.append(limits.early_stopping - self._since_gain - self.pending)
        if not self._any_success:
            room.append(FAILURE_LIMIT - self._failures.total() - self.pending)
        return max(0, min(room))

    def promise_ms(self) -> float:
        """What one more trial should take off the model's latency.

        Returns diminish with the trials spent; a task that has gained lately is likely to gain again.
        """
        if self.best_ms == math.inf:
            return math.inf
        earlier_ms = next((ms for ms in self._bests_ms if ms < math.inf), self.best_ms)
        lately = max(0.0, 1 - self.best_ms / earlier_ms) / _WINDOW / (1 + self.pending)
        by_age = 0.5 / math.pow(self.spent + self.pending + 4, 1.5)
        return self.task.calls * self.best_ms * (by_age + 0.25 * lately)
