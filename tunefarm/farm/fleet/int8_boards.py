"""What int8 asks of a board: a GPU must have an int8 product, and a CPU's is used where it has one."""

from tunefarm.core.device import Device
from tunefarm.core.errors import InputError
from tunefarm.core.precision import Precision
from tunefarm.target.instructions import has_int8

_INT8_FEATURES = ("+avx512vnni", "+avxvnni", "+dotprod")


def for_precision(device: Device, precision: Precision) -> Device:
    """Only an int8 job's CPU gets the optional features, so that other jobs keep their history."""
    return device.using(_INT8_FEATURES) if precision == "int8" and not device.gpu else device


def _lacks_int8(device: Device | None) -> str | None:
    """Why int8 gains nothing on this device. None also for one that is not known yet."""
    if device and device.gpu and not has_int8(device.gpu):
        return f"A {device.label} has no int8 instructions, so int8 gains nothing there."
    return None


def check_int8(device: Device | None) -> None:
    """Refuses to give up accuracy for no gain."""
    if cause := _lacks_int8(device):
        raise InputError(f"{cause} Submit the model with --precision float16.")


def quantised_file_note(device: Device | None) -> str | None:
    """A file that is quantised already has no accuracy left to give up, so it runs on any board."""
    cause = _lacks_int8(device)
    return cause and f"{cause} The model from before it was quantised is faster, with --precision float16."
