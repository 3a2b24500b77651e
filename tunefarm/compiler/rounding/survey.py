"""What a float16 job must keep in float32, and how to say so."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tunefarm.compiler.graph.halves import stored_in_half
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.partition import partition
from tunefarm.compiler.rounding.emulation import Emulation
from tunefarm.compiler.rounding.losses import MOST_LOSS, Loss
from tunefarm.compiler.rounding.ranges import HEADROOM, LEAST_HEADROOM, Finding, Ranges
from tunefarm.core.arrays import Array
from tunefarm.core.model import Model

Samples = Sequence[Mapping[str, Array]]

_MOST_NAMED = 20
_SAMPLES_FOR_LOSS = 4


@dataclass(frozen=True)
class SurveyInputs:
    """What a model is run on, to find its ranges."""

    usual: Samples
    """Stand-ins for what the model will get. Real inputs may give larger values, so these must leave most headroom."""
    extreme: Samples
    samples: Samples = ()
    """The user's own pictures. Only they can show what rounding costs the model."""


@dataclass(frozen=True)
class Survey:
    kept: frozenset[str]
    kept_notes: tuple[str, ...]
    verdict: str
    """What the check was made on, and what it showed."""


def halves_of(network: Network, kept: Collection[str]) -> frozenset[str]:
    """What a float16 job stores in half. That includes the tensors inside any merge."""
    return stored_in_half(*partition(network, "float16", kept))


def _with(kept: Collection[str], findings: Iterable[Finding]) -> frozenset[str]:
    return frozenset({*kept, *(finding.name for finding in findings)})


def _out_of_range(emulation: Emulation, halves: frozenset[str], inputs: SurveyInputs, headroom: float) -> list[Finding]:
    ranges = Ranges(emulation, halves)
    for each in (*inputs.usual, *inputs.samples):
        emulation.run(each, observe=ranges.observe)
    found = [*ranges.too_large(headroom), *ranges.too_small()]
    for each in inputs.extreme:
        emulation.run(each, observe=ranges.observe)
    return [*ranges.too_large(LEAST_HEADROOM), *found]


def _by_layer(model: Model, findings: Iterable[Finding]) -> list[str]:
    reasons: dict[str, str] = {}
    for finding in findings:
        reasons.setdefault(model.places.get(finding.layer, finding.layer), finding.reason)
    return [f"{layer}: {reason}" for layer, reason in reasons.items()]


def _lossy(emulation: Emulation, kept: Collection[str], samples: Samples) -> tuple[list[Finding], float]:
    """What else to keep, and the loss that is left on the worst sample."""
    halves = halves_of(emulation.network, kept)
    losses = (Loss(emulation, inputs) for inputs in samples[:: -(-len(samples) // _SAMPLES_FOR_LOSS)])
    before, worst = max(((loss.of(halves), loss) for loss in losses), key=lambda pair: pair[0])
    if before <= MOST_LOSS:
        return [], before
    culprits = worst.culprits(halves)
    after = worst.of(halves_of(emulation.network, _with(kept, culprits)))
    # Where every layer adds its share, a few in float32 would cost speed and mend nothing.
    return (culprits, after) if after < max(before / 2, MOST_LOSS) else ([], before)


def _loss_note(samples: Samples, loss: float) -> str:
    pictures = f"{len(samples)} sample picture{'s' * (len(samples) > 1)}"
    note = f"On {pictures}, float16 moves the outputs by {loss:.2%}."
    if loss > MOST_LOSS:
        note += " That is much, and no few layers cause it. Check the bundle with `tunefarm accuracy`."
    return note


def _kept_notes(model: Model, found: Sequence[Finding], halves: Collection[str]) -> list[str]:
    """`halves` are what is left in float16 once all that was found is kept."""
    lines = _by_layer(model, (finding for finding in found if finding.name not in halves))
    notes = [f"Kept in float32, {line}." for line in lines[:_MOST_NAMED]]
    if len(lines) > _MOST_NAMED:
        notes.append(f"In all, {len(lines)} layers are kept in float32.")
    return notes + [
        f"At risk, {line}, and the file's output is float16. Export the model in float32 to avoid that."
        for line in _by_layer(model, (finding for finding in found if finding.name in halves))
    ]


def survey(model: Model, network: Network, inputs: SurveyInputs, kept: Collection[str] = ()) -> Survey:
    """What must stay in float32: `kept`, and whatever else is at risk."""
    emulation = Emulation(network)
    halves = halves_of(network, kept)
    found = _out_of_range(emulation, halves, inputs, HEADROOM)
    if inputs.samples:
        culprits, loss = _lossy(emulation, _with(kept, found), inputs.samples)
        found += culprits
        verdict = _loss_note(inputs.samples, loss)
    elif model.ends.picture:
        verdict = "Float16's range was checked on built-in pictures. --samples FOLDER also checks what it loses."
    else:
        verdict = "Float16's range was checked on seeded values from 0 to 1."
    left = halves_of(network, _with(kept, found)) if found else halves
    return Survey(_with(kept, found), tuple(_kept_notes(model, found, left)), verdict)


def stays_in_range(network: Network, inputs: SurveyInputs, kept: Collection[str]) -> bool:
    """Whether an earlier survey's choice still serves. It asks less headroom, so that retraining keeps the tuning."""
    found = _out_of_range(Emulation(network), halves_of(network, kept), inputs, LEAST_HEADROOM)
    return not found or {finding.name for finding in found} <= halves_of(network, _with(kept, found))
