"""A classifier's head: which output holds the classes, and whether those are logits or scores."""

import math
from dataclasses import replace

import numpy as np

from tunefarm.core.ends import Preprocessing, WholeHead
from tunefarm.models.evidence import LAYERS, Evidence, Misfit, are_scores

_SCORING = frozenset({"HardSigmoid", "Sigmoid", "Softmax"})
_LOGARITHMS = frozenset({"Log", "LogSoftmax"})
_NORMS = frozenset({"LayerNormalization", "LpNormalization", "RMSNormalization", "ReduceL2"})


def class_readings(evidence: Evidence, picture: Preprocessing, classes: int) -> list[WholeHead]:
    """The heads that the outputs' shapes allow. With `classes` 0, a shape decides how many there are."""
    heads = []
    for name, shape in evidence.float_outputs(picture).items():
        count = math.prod(shape)
        if count == max(shape, default=1) and classes in (0, count):
            heads.append(WholeHead(name, "classifier", count))
    # Beside its scores, a classifier may give its logits, or the features from which those are made.
    scored = [head for head in heads if evidence.last_operators(head.output) <= _SCORING | _LOGARITHMS]
    layered = [head for head in heads if evidence.last_operators(head.output) <= LAYERS]
    return scored or layered or heads


def holds_features(evidence: Evidence, output: str) -> bool:
    """Whether it is normalised with no layer after that, as an embedding is."""
    decoding = evidence.decoding(output)
    return bool(decoding & _NORMS) and not decoding & (_SCORING | _LOGARITHMS)


def checked_classifier(head: WholeHead, evidence: Evidence, picture: Preprocessing) -> WholeHead:
    """Raises Misfit, or settles whether the output is logits."""
    if holds_features(evidence, head.output):
        raise Misfit("no layer follows its normalisation, so it holds features and not classes")
    if evidence.has_softmax_of_one(head.output):
        raise Misfit("its softmax runs over a single value, so every picture gets the same scores")
    values = evidence.values(head.output, picture)
    if not np.isfinite(values.max()):
        raise Misfit("it holds NaN or infinity for a picture, as when --mean or --std is wrong")
    last = evidence.last_operators(head.output)
    decoding = evidence.decoding(head.output)
    if last & _LOGARITHMS:
        if head.classes == 1 or not math.isclose(np.exp(values).sum(), 1, abs_tol=0.25):
            raise Misfit("it holds logarithms, and not those of one softmax over its classes")
        return replace(head, softmax=True)
    if are_scores(values):
        # A softmax can also be spelt out, as Exp, ReduceSum and Div.
        is_spelt_out = head.classes > 1 and math.isclose(values.sum(), 1, abs_tol=0.002) and not last <= LAYERS
        return replace(head, softmax=not (decoding & _SCORING or is_spelt_out))
    if head.classes > 1 and math.isclose(np.linalg.norm(values), 1, abs_tol=1e-4) and "Div" in last:
        raise Misfit("it is scaled to a length of 1, so it holds features and not classes")
    if last & _SCORING or "Softmax" in decoding:
        raise Misfit(f"it has been scored, and yet runs from {values.min():.3g} to {values.max():.3g}")
    return replace(head, softmax=True)
