"""What a user can say about a job: on the command line, in a job file, or through the API."""

import re
from datetime import time
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from tunefarm.core.byte_sizes import ByteSize
from tunefarm.core.config import AddressText, Seconds, Strict
from tunefarm.core.device import Device
from tunefarm.core.precision import Precision

DEFAULT_TRIALS = 1000
Count = Annotated[int, Field(gt=0, le=10**9)]


def parse_hours(text: str) -> tuple[time, time]:
    found = re.fullmatch(r"\s*([01]?\d|2[0-3]):([0-5]\d)\s*[-–]\s*([01]?\d|2[0-3]):([0-5]\d)\s*", text)
    if not found:
        raise ValueError(f"{text!r} is not a span of hours; write it as 22:00-07:00")
    start, end = time(int(found[1]), int(found[2])), time(int(found[3]), int(found[4]))
    if start == end:
        raise ValueError(f"{text!r} starts when it ends; leave it out to run at all hours")
    return start, end


class JobSettings(Strict):
    key: str | None = Field(default=None, pattern=r"^[^\s:]+$")
    tracker: AddressText | None = None
    server_address: AddressText | None = None
    trust_stock_servers: bool | None = None
    """None leaves it to the farm config, as that stands whenever the job runs."""
    board: str | None = None
    arch: str | None = Field(default=None, pattern=r"^sm_\d+$")
    precision: Precision = "float32"
    max_weights: ByteSize | None = None

    trials: int | None = Field(default=None, ge=0, le=10**9)
    trials_per_task: Count | None = None
    early_stopping: Count | None = None
    until_converged: bool = False
    time_limit: Seconds | None = None
    seed: int = Field(default=0, ge=0, lt=2**31)
    history: bool = True

    builders: Annotated[int, Field(gt=0, le=256)] | str | None = None
    """A number of local processes, or a Dask scheduler's address."""
    priority: int = Field(default=1, ge=1, le=10)
    hours: str | None = None

    build_timeout: Seconds = 60
    run_timeout: Seconds = 10
    """The least that a candidate gets. A task whose default schedule is slow gets more."""
    repeats: int = Field(default=3, gt=0, le=100)
    min_sample_ms: float = Field(default=10, gt=0, le=10_000)

    @field_validator("builders", mode="before")
    @classmethod
    def _builders(cls, value: Any) -> Any:
        if isinstance(value, str) and value.startswith(("tcp://", "tls://")):
            return value
        if value is not None and not (str(value).isdecimal() and 0 < int(value) <= 256):
            raise ValueError(f"{value!r} is neither a number from 1 to 256 nor a Dask address such as tcp://HOST:8786")
        return value and int(value)

    @field_validator("hours")
    @classmethod
    def _hours(cls, text: str | None) -> str | None:
        return text and "{:%H:%M}-{:%H:%M}".format(*parse_hours(text))

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.key and self.server_address:
            raise ValueError("key and server_address both say where the board is; give one of them")
        return self

    def stored(self) -> dict[str, Any]:
        """A precision that nobody chose is left out, so that `precision_advice` still knows it."""
        return self.model_dump(mode="json", exclude={"precision"} - self.model_fields_set)

    def precision_advice(self, device: Device | None) -> str | None:
        if "precision" in self.model_fields_set or not (device and device.gpu):
            return None
        return "This job is in float32. On a GPU, a job submitted with --precision float16 is usually faster."

    def budget(self, tasks: int) -> int:
        if self.trials is not None:
            return self.trials
        return self.trials_per_task * tasks if self.trials_per_task else DEFAULT_TRIALS

    def allows(self, now: time) -> bool:
        if not self.hours:
            return True
        start, end = parse_hours(self.hours)
        return start <= now < end if start < end else now >= start or now < end
