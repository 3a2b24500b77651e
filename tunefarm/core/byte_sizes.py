"""Sizes as people write them."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, Field


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*(?:([kmg])(i?))?b?\s*", value.lower())
    if not found:
        raise ValueError(f"{value!r} is not a size; write it as 300MB, 1.5GB or 256MiB")
    return int(Decimal(found[1]) * (1024 if found[3] else 1000) ** " kmg".index(found[2] or " "))


ByteSize = Annotated[int, BeforeValidator(_bytes), Field(gt=0, le=10**15)]


def size_text(size_bytes: int) -> str:
    """Rounded up, so that what has this size fits a bound of this text."""
    name, unit = ("MB", 10**6) if size_bytes >= 10**6 else ("kB", 10**3)
    return f"{-(-size_bytes * 10 // unit) / 10:.1f} {name}"
