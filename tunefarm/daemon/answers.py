"""What the API answers with, beyond the store's own records. The server and its client share these."""

from dataclasses import dataclass
from typing import Any

WARNINGS_HEADER = "Tunefarm-Warnings"


@dataclass(frozen=True)
class Health:
    version: str
    active_jobs: int
    max_upload_mb: int
    precisions: tuple[str, ...] = ("float32",)
    """A daemon that sends none knows no field of that name."""
    heads: tuple[str, ...] = ()
    """A daemon that sends none takes no head, mean, std or names."""
    features: tuple[str, ...] = ()
    """`history` and `tidy` stand for the routes of those commands, and `max_weights` for a bundle's."""


@dataclass(frozen=True)
class TrialPage:
    trials: list[dict[str, Any]]
    next_after_id: int | None


@dataclass(frozen=True)
class Problem:
    detail: str
