"""When a board is fit for timing. Readings, waiting and the clock are passed in."""

from typing import Callable

from tunefarm.device.agent.sensors import Reading

WAIT_WITHIN_C = 5.0
RESUME_BELOW_C = 8.0
THROTTLES_WITHIN_C = 1.0
COOL_STEP_S = 0.5
COOL_PATIENCE_S = 10.0
"""A board that has not cooled at all in this long is as cool as it gets."""
WARM_PATIENCE_S = 0.3
"""A kernel that has not raised the clock in this long is too light ever to."""
WARM_LIMIT_S = 2.0
CLOCK_TOLERANCE = 0.97


def headroom_c(reading: Reading) -> float:
    if reading.temp_c is None or reading.temp_limit_c is None:
        return float("inf")
    return reading.temp_limit_c - reading.temp_c


def clock_is_up(reading: Reading) -> bool:
    if reading.gpu_clock_mhz is None or reading.gpu_max_clock_mhz is None:
        return True
    return reading.gpu_clock_mhz >= CLOCK_TOLERANCE * reading.gpu_max_clock_mhz


def was_throttled(before: Reading, after: Reading, on_gpu: bool) -> bool:
    if min(headroom_c(before), headroom_c(after)) <= THROTTLES_WITHIN_C:
        return True
    if not on_gpu or before.gpu_clock_mhz is None or after.gpu_clock_mhz is None:
        return False
    return after.gpu_clock_mhz < CLOCK_TOLERANCE * before.gpu_clock_mhz


def cool_down(
    read: Callable[[], Reading], sleep: Callable[[float], object], clock: Callable[[], float], limit_s: float
) -> Reading:
    """Waits while the board is near its limit and getting cooler, and returns the last reading."""
    reading = read()
    if headroom_c(reading) >= WAIT_WITHIN_C:
        return reading
    started = gained_at = clock()
    best_c = headroom_c(reading)
    while best_c < RESUME_BELOW_C and clock() - gained_at < COOL_PATIENCE_S and clock() - started < limit_s:
        sleep(COOL_STEP_S)
        reading = read()
        if headroom_c(reading) > best_c:
            best_c, gained_at = headroom_c(reading), clock()
    return reading


def warm_up(read: Callable[[], Reading], spin: Callable[[], object], clock: Callable[[], float]) -> Reading:
    """Keeps the GPU busy until its clock is at the top or stops rising, and returns the last reading."""
    reading = read()
    started = gained_at = clock()
    best_mhz = reading.gpu_clock_mhz or 0.0
    while not clock_is_up(reading) and clock() - gained_at < WARM_PATIENCE_S and clock() - started < WARM_LIMIT_S:
        spin()
        reading = read()
        if (reading.gpu_clock_mhz or 0.0) > best_mhz:
            best_mhz, gained_at = reading.gpu_clock_mhz or 0.0, clock()
    return reading
