"""A job's precision: the model that it runs, what it must keep in float32, and what the user is told."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.int8.guard import Guarded, guarded
from tunefarm.compiler.int8.qdq import is_quantised, lower_qdq
from tunefarm.compiler.int8.rewrite import quantised
from tunefarm.compiler.rounding.policies import POLICIES
from tunefarm.core.device import Device
from tunefarm.core.errors import InputError
from tunefarm.core.model import Model
from tunefarm.core.precision import Precision
from tunefarm.core.records import Job
from tunefarm.core.settings import JobSettings
from tunefarm.core.steps import Steps
from tunefarm.farm.builders.calls import Recalibration
from tunefarm.farm.builders.int8_measures import measure_for
from tunefarm.farm.builders.int8_models import is_calibrated, keep_calibration
from tunefarm.farm.builders.samples import kept_samples, survey_inputs
from tunefarm.farm.fleet.int8_boards import quantised_file_note
from tunefarm.farm.jobs.sample_folder import read_samples
from tunefarm.models import load_model


@dataclass(frozen=True)
class PrecisionChoice:
    precision: Precision
    model: Model
    """As the job runs it."""
    kept: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class PrecisionChooser:
    """For a new job. It leaves the samples and the calibration in the job's `folder`."""

    model: Model
    settings: JobSettings
    samples: str | None
    shared: Collection[str] | None
    """What the job behind a shared history kept in float32, if there is one."""
    folder: Path
    steps: Steps

    def choose(self, device: Device | None) -> PrecisionChoice:
        """`device` is the target, as far as it is known before a board is met."""
        if is_quantised(self.model):
            return self._of_quantised_file(device)
        choice = self._calibrated() if self.settings.precision == "int8" else self._surveyed()
        if choice.kept.intersection(self.shared or ()):
            return _with_notes(choice, "What the history's own job kept in float32 is kept here too.")
        return choice

    def _surveyed(self) -> PrecisionChoice:
        model, precision = self.model, self.settings.precision
        network = Network(model.onnx)
        notes = read_samples(self.samples, model, network, precision, self.folder, self.steps) if self.samples else []
        inputs = partial(survey_inputs, model, network, self.folder)
        found = POLICIES[precision].survey(model, network, inputs, self.shared or ())
        notes += filter(None, [*found.kept_notes, found.verdict])
        return PrecisionChoice(precision, model, found.kept, tuple(notes))

    def _calibrated(self) -> PrecisionChoice:
        model = self.model
        if not model.has_weights:
            raise InputError(
                f"Int8 is calibrated on the trained weights of {model.name}. Give them with --weights, "
                "and pictures with --samples FOLDER."
            )
        if not self.samples and model.ends.picture:
            raise InputError(
                "Int8 is calibrated on pictures like those that the model will see. Give a folder of 32 or more "
                "with --samples FOLDER. They need no labels."
            )
        notes = read_samples(self.samples or "", model, Network(model.onnx), "int8", self.folder, self.steps)
        try:
            found = _guarded(model, self.folder, self.settings, self.shared, self.steps)
        except InputError as error:
            raise InputError(" ".join((*notes, str(error)))) from error
        notes += _assumed_input(model)
        keep_calibration(self.folder, found.calibration)
        as_run = quantised(model, found.calibration, found.kept)
        return PrecisionChoice("int8", as_run, found.kept, (*notes, *found.notes))

    def _of_quantised_file(self, device: Device | None) -> PrecisionChoice:
        """It is in int8 unless the user says otherwise, or that gains nothing."""
        settings = self.settings
        if note := quantised_file_note(device):
            return _with_notes(self._surveyed(), note)
        if settings.precision != "int8" and "precision" in settings.model_fields_set:
            note = f"This model is quantised. In {settings.precision} it gains no speed; --precision int8 does."
            return _with_notes(self._surveyed(), note)
        lowering = lower_qdq(self.model)
        notes = lowering.notes
        if settings.precision == "int8" and lowering.model is None:
            remedy = "Submit the model from before it was quantised, with --samples FOLDER."
            raise InputError(" ".join((*notes, remedy)))
        if lowering.model is None:
            return _with_notes(self._surveyed(), *notes)
        if self.samples or settings.max_loss:
            notes += ("The file has its own scales, so --samples and --max-loss are not used.",)
        return PrecisionChoice("int8", lowering.model, notes=notes)


def _assumed_input(model: Model) -> list[str]:
    """A note for a model whose preprocessing nothing states. Its user may well prepare the inputs in another way."""
    picture = model.ends.picture
    if picture is None or model.heads or model.ends.head:
        return []
    ends = picture.values_of(0) + picture.values_of(255)
    return [
        f"The input is calibrated for {picture.channels.upper()} values from {min(ends):.3g} to {max(ends):.3g}, and "
        "others are clipped. If your program prepares it otherwise, submit again with --mean and --std, or --head."
    ]


def _with_notes(choice: PrecisionChoice, *notes: str) -> PrecisionChoice:
    return replace(choice, notes=(*notes, *choice.notes))


def _guarded(model: Model, folder: Path, settings: JobSettings, kept: Collection[str] | None, steps: Steps) -> Guarded:
    """`kept` is the choice that kernels have been tuned for, if any have."""
    with kept_samples(folder, model, Network(model.onnx)) as samples:
        if not samples:
            raise InputError(f"The job's samples are gone from {folder}. Submit the model again, with --samples.")
        return guarded(model, samples, measure_for(model), settings.max_loss, kept or (), steps, tuned=kept is not None)


def recalibrated(job: Job, model: Model, kept: Collection[str], steps: Steps) -> Recalibration | None:
    """For the job's model with an export's weights and preprocessing. None if the job needs no new calibration."""
    if not is_calibrated(job.folder):
        return None
    own = load_model(job.model, base=job.folder)
    if (own.onnx, own.ends.picture) == (model.onnx, model.ends.picture):
        return None
    found = _guarded(model, job.folder, job.settings, kept, steps)
    return Recalibration(found.calibration.to_bytes(), found.kept, ("The model was calibrated anew.", *found.notes))
