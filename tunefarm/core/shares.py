"""Shares as people write them. Commands import this at their start, so it needs no pydantic."""

import re


def share_in(text: str) -> float | None:
    """The share from 0 to 1 that a text such as 0.05 or 5% states. None for any other text."""
    found = re.fullmatch(r"\s*((?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*(%?)\s*", text.lower())
    if not found:
        return None
    share = float(found[1]) / (100 if found[2] else 1)
    return share if share <= 1 else None
