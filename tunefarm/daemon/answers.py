"""What the API answers with, beyond the store's own records. The server and its client share these."""

from dataclasses import dataclass
from typing import Any

CALIBRATION_S = 7200
"""How long a request may take that calibrates a model."""
WARNINGS_HEADER = "Tunefarm-Warnings"


@dataclass(frozen=True)
class Health:
    version: str
    active_jobs: int
    max_upload_mb: int
    precisions: tuple[str, ...]
    heads: tuple[str, ...]
    features: tuple[str, ...]


@dataclass(frozen=True)
class TrialPage:
    trials: list[dict[str, Any]]
    next_after_id: int | None


@dataclass(frozen=True)
class Problem:
    detail: str
