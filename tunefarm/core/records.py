"""What the store holds, as frozen values. Times named `_at` are seconds since the Unix epoch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from tunefarm.core.device import Device
from tunefarm.core.model import ModelSpec
from tunefarm.core.model_timing import ModelTiming
from tunefarm.core.runner import Sensors
from tunefarm.core.settings import JobSettings
from tunefarm.core.tuning import Outcome, Resources, Schedule


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    PAUSED = "paused"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


SAMPLES_FILE, CALIBRATION_FILE = "samples.npz", "calibration.safetensors"
"""In a job's folder."""

ACTIVE_STATES = (JobState.QUEUED, JobState.RUNNING, JobState.WAITING)
"""A job in one of these wants a process to drive it."""


class TrialKind(StrEnum):
    SEARCH = "search"
    """The only kind that spends budget."""
    DEFAULT = "default"
    RECHECK = "recheck"
    """A result from elsewhere, measured on this device: after `--retarget` or `history import`."""


@dataclass(frozen=True)
class Job:
    id: int
    name: str
    state: JobState
    reason: str
    """What it waits for, or why it stopped."""
    folder: Path
    model: ModelSpec
    """With paths relative to `folder`."""
    settings: JobSettings
    trials_budget: int
    device: Device | None
    """None until the first board is admitted."""
    created_at: float
    heartbeat_at: float | None
    elapsed_s: float
    """Time spent tuning, without pauses and waits."""
    revisions: Mapping[str, int]
    """Of each variant when the job last ran; 1 where none is named. Trials of other revisions do not count for it."""
    timing: ModelTiming | None
    """From the checked runs of the whole model that end the job."""
    wrong_output: str | None
    """How the whole model failed that check, until it passes one."""
    rank_correlation: float | None
    crashes: int
    """Its processes that have died since the last stored trial."""

    def lost_file(self) -> str | None:
        """What to tell the user if the job's model or calibration is gone. A built-in's name has no suffix."""
        names = [self.model.source if Path(self.model.source).suffix else None, self.model.weights]
        if self.settings.precision == "int8" and (self.folder / SAMPLES_FILE).exists():
            names.append(CALIBRATION_FILE)
        for path in (self.folder / name for name in names if name):
            if not path.exists():
                return (
                    f"Job {self.name} cannot end without {path}, which is gone. Put it back and resume the job, "
                    "or submit the model again: the new job takes over this one's trials."
                )
        return None


@dataclass(frozen=True)
class Trial:
    job_id: int
    workload: str
    kind: TrialKind
    schedule: Schedule
    outcome: Outcome
    id: int = 0
    measured_at: float = 0.0
    error: str | None = None
    latency_ms: float | None = None
    """The incumbent's, times their ratio. With no incumbent, the median sample."""
    samples_ms: Sequence[float] = ()
    drift: float = 1.0
    """The median sample over `latency_ms`: how much slower the board ran than when it timed the task's first trial."""
    beaten: bool = False
    """It was not clearly faster than its incumbent, or has since lost inside the model."""
    board: str | None = None
    variant_hash: str | None = None
    code_hash: str | None = None
    trace: str | None = None
    predicted_ms: float | None = None
    phases_s: Mapping[str, float] = field(default_factory=dict)
    sensors: Sensors = field(default_factory=Sensors)
    resources: Resources | None = None


@dataclass(frozen=True)
class Standing:
    """A verified trial as it competes for export."""

    trial_id: int
    schedule: Schedule
    latency_ms: float
    code_hash: str | None


@dataclass(frozen=True)
class TaskResult:
    """Where a task stands. Status, export, figures and pages all take their numbers from this."""

    best: Standing | None
    default: Standing | None
    """It is `best` itself when the two are the same code."""
    recent_gain: float | None


@dataclass(frozen=True)
class Event:
    id: int
    at: float
    kind: str
    """A JobState when the job entered it; else `board_joined`, `board_lost`, `board_refused`, `board_set_aside`,
    `task_stopped` or `note`."""
    message: str
    job: str | None
    board: str | None

    def line(self, with_job: bool = False) -> str:
        parts = [self.job if with_job else None, self.kind.replace("_", " ")]
        if self.message.lower().rstrip(".") != self.kind:
            parts += [self.board if self.board and self.board not in self.message else None, self.message]
        return ": ".join(part for part in parts if part)


@dataclass(frozen=True)
class BoardStatus:
    name: str
    key: str | None
    address: str
    kind: str
    device: str
    simulated: bool
    state: str
    """`working`, `idle`, `lost`, `refused` or `set aside`."""
    temp_c: float | None
    trials_per_hour: int
    """Those of the last hour."""
    last_fault: str | None
    last_seen_at: float


@dataclass(frozen=True)
class TaskStatus:
    name: str
    workload: str
    weight: int
    """How many times the model runs it."""
    flops: int
    trials: int
    baseline_ms: float | None
    best_ms: float | None
    recent_gain: float | None
    """The share of its latency that the last quarter of the job's trials removed."""
    stopped: str | None


@dataclass(frozen=True)
class JobStatus:
    """`status --json`, field for field."""

    id: int
    name: str
    model: str
    state: JobState
    reason: str
    key: str | None
    device: str | None
    simulated: bool
    trials_done: int
    trials_budget: int
    baseline_ms: float | None
    latency_ms: float | None
    """The sums of the default kernels and of the best, each as often as the model runs it."""
    model_ms: float | None
    recent_gain: float | None
    rank_correlation: float | None
    elapsed_s: float
    remaining_s: float | None
    boards: tuple[str, ...]
    tasks: tuple[TaskStatus, ...]
    model_range_ms: tuple[float, float] | None = None
    default_model_ms: float | None = None
    speedup: float | None = None
    speedup_range: tuple[float, float] | None = None
    """These four and `model_ms` are ModelTiming's."""
    precision: str = "float32"
    expected_gain: float | None = None
    """A rough forecast of the share of the sum of kernels that as many trials again would remove."""
