"""Numbers as people read them. One that is missing, as None or NaN, is a dash."""

import math

MISSING = "–"


def number(value: float | None, unit: str = "") -> str:
    """Three significant digits, and never an exponent."""
    if value is None or not math.isfinite(value):
        return MISSING
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}{unit}"


def percent(share: float | None, decimals: int = 0) -> str:
    return MISSING if share is None or not math.isfinite(share) else f"{share:.{decimals}%}"


def time_unit(seconds: float) -> tuple[str, int]:
    """The unit that suits a length of time, and the seconds in it."""
    return ("s", 1) if seconds < 120 else ("min", 60) if seconds < 3 * 3600 else ("h", 3600)


def duration(seconds: float) -> str:
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"
    unit, size_s = time_unit(seconds)
    value = seconds / size_s
    return f"{value:,.{0 if value >= 10 else 1}f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
