"""The quantised model that an int8 job runs: its own by the calibration in its folder, or that of a QDQ file."""

from collections.abc import Collection
from pathlib import Path

from tunefarm.compiler.int8.calibration import Calibration
from tunefarm.compiler.int8.qdq import is_quantised, lower_qdq
from tunefarm.compiler.int8.rewrite import quantised
from tunefarm.core.errors import InputError
from tunefarm.core.model import Model
from tunefarm.core.records import CALIBRATION_FILE


def keep_calibration(folder: Path, calibration: Calibration) -> None:
    """Its last bits depend on the host, and a job must export the same bytes wherever its folder is taken."""
    (folder / CALIBRATION_FILE).write_bytes(calibration.to_bytes())


def is_calibrated(folder: Path) -> bool:
    """Whether the job quantised its model itself."""
    return (folder / CALIBRATION_FILE).exists()


def int8_model(model: Model, folder: Path, kept: Collection[str], calibration: bytes | None = None) -> Model:
    """`calibration` is in place of the job's own."""
    if is_quantised(model):
        lowering = lower_qdq(model)
        if lowering.model is None:
            raise InputError(" ".join((*lowering.notes, "Submit it as a new job.")))
        return lowering.model
    if not (calibration or is_calibrated(folder)):
        raise InputError(
            f"The job's calibration, {folder / CALIBRATION_FILE}, is gone. Restore it, or submit the model again."
        )
    return quantised(model, Calibration.from_bytes(calibration or (folder / CALIBRATION_FILE).read_bytes()), kept)
