"""What it means for a bundle's outputs to agree with its model's, for each kind of model."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from tunefarm.bundle import host_runtime
from tunefarm.core.arrays import Array
from tunefarm.device.onboard.boxes import Decoder, overlaps
from tunefarm.device.onboard.detect_options import MAX_BOXES, MAX_OVERLAP, MIN_SCORE
from tunefarm.device.onboard.ends import heads_of

Outputs = Mapping[str, Array]
Measure = Literal["boxes", "classes", "values"]

_SCORE_MARGIN = 0.05
"""Rounding takes a box across any threshold, so its counterpart may be this far below."""
_SAME_BOX_IOU = 0.75
_MOST_UNSUPPRESSED = 5000
_VALUE_TOLERANCE = 0.01


class Count(NamedTuple):
    agreeing: int
    compared: int


class Judge(NamedTuple):
    measure: Measure
    compare: Callable[[Outputs, Outputs], Count]
    """Takes the bundle's outputs for one picture, then the model's."""
    decoder: Decoder | None = None
    """For a model that finds boxes, which can be scored against labels."""


def judge_for(graph: Mapping[str, Any]) -> Judge:
    head = graph.get("head")
    if head and head["kind"] == "classifier" and head["classes"] == 1:
        # Its top class is always the same one, whatever the score.
        return Judge("values", count_values)
    if head and head["kind"] == "classifier":
        return Judge("classes", lambda got, wanted: count_top_class(got, {head["output"]: wanted[head["output"]]}))
    if heads_of(graph):
        decoder = Decoder.of_graph(host_runtime(), graph)
        return Judge("boxes", partial(count_boxes, decoder), decoder)
    match [output["shape"] for output in graph["outputs"]]:
        case [[1, classes] | [1, classes, 1, 1]] if classes > 1:
            return Judge("classes", count_top_class)
    return Judge("values", count_values)


def count_boxes(decoder: Decoder, got: Outputs, wanted: Outputs) -> Count:
    """Compares the model's confident boxes, and those of the bundle that the model lacks."""
    kept, expected = _found_in(decoder, wanted, got)
    backed, given = _found_in(decoder, got, wanted)
    return Count(kept, expected + given - backed)


def _found_in(decoder: Decoder, one: Outputs, other: Outputs) -> Count:
    confident = decoder.boxes(one, MIN_SCORE, MAX_OVERLAP, MAX_BOXES)
    found = np.zeros(len(confident.scores), bool)
    # Rounding also decides which of two tied boxes suppresses the other, so suppressed ones are counterparts too.
    # In a crowd their list is cut short, and may then lack boxes that suppression keeps.
    for max_overlap, most in ((MAX_OVERLAP, 2 * MAX_BOXES), (1.0, _MOST_UNSUPPRESSED)):
        if not found.all():
            others = decoder.boxes(other, MIN_SCORE - _SCORE_MARGIN, max_overlap, most)
            same_class = confident.classes[:, None] == others.classes
            found |= (same_class & (overlaps(confident, others, decoder.size) >= _SAME_BOX_IOU)).any(axis=1)
    return Count(int(found.sum()), len(found))


def count_top_class(got: Outputs, wanted: Outputs) -> Count:
    ((name, expected),) = wanted.items()
    scores = got[name].ravel()
    # By score and not by index, since float16 scores can tie for first place.
    agrees = not np.isnan(scores).any() and expected.ravel()[scores.argmax()] == expected.max()
    return Count(int(agrees), 1)


def count_values(got: Outputs, wanted: Outputs) -> Count:
    agreeing = compared = 0
    for name, expected in wanted.items():
        tolerance = _VALUE_TOLERANCE if expected.dtype.kind == "f" else 0.0
        values, reference = got[name].astype(np.float64), expected.astype(np.float64)
        # One output may hold both pixels and probabilities, so its largest value is no scale for the rest.
        floor = tolerance * min(1.0, np.abs(reference[np.isfinite(reference)]).max(initial=0))
        # Most of a detector's scores are near 0 whatever its weights, and would drown the few that matter.
        counted = ~((np.abs(values) <= floor) & (np.abs(reference) <= floor))
        agreeing += int(np.isclose(values[counted], reference[counted], tolerance, floor, equal_nan=True).sum())
        compared += int(counted.sum())
    return Count(agreeing, compared)
