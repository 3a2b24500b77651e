"""The measures by which an int8 model's loss is judged: its boxes, its classes, or else its outputs."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial

import numpy as np

from tunefarm.bundle import host_runtime
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.int8.measure import Measure, Movement, of_outputs
from tunefarm.compiler.int8.running import Tensors
from tunefarm.compiler.rounding.choices import ranked_outputs
from tunefarm.core.arrays import Array
from tunefarm.core.model import Model
from tunefarm.device.onboard.boxes import Boxes, Decoder, overlaps
from tunefarm.device.onboard.detect_options import MAX_BOXES, MAX_OVERLAP
from tunefarm.device.onboard.ends import input_size

_LEAST_SCORE = 0.1
"""Below what `detect` shows, since doubtful boxes count in mAP too."""
_LEAST_COUNTERPART_SCORE = 0.02
_MOST_COUNTERPARTS = 3000
_FEWEST_BOXES = 3


def measure_for(model: Model) -> Measure:
    network = Network(model.onnx)
    picture = model.ends.picture
    head = model.ends.head
    heads = [asdict(each) for each in ((head,) if head else model.heads)]
    if not heads or not picture:
        return of_outputs(ranked_outputs(network))
    height, width = input_size(picture.layout, network.shape(picture.input))
    decoder = Decoder(host_runtime(), heads, width, height)
    if head and head.kind == "classifier":
        return Measure("the classes' scores", partial(_classes_moved, decoder, head.classes))
    return Measure("the boxes", partial(_boxes_moved, decoder), partial(_has_boxes, decoder))


def _each_picture(outputs: Tensors) -> Iterator[Tensors]:
    """The decoder reads only the first of a batch."""
    for at in range(min(len(np.atleast_1d(values)) for values in outputs.values())):
        yield {name: np.atleast_1d(values)[at : at + 1] for name, values in outputs.items()}


def _confident(decoder: Decoder, outputs: Tensors) -> Boxes:
    return decoder.boxes(outputs, _LEAST_SCORE, MAX_OVERLAP, MAX_BOXES)


def _has_boxes(decoder: Decoder, outputs: Iterable[Tensors]) -> bool:
    return sum(len(_confident(decoder, one).scores) for each in outputs for one in _each_picture(each)) >= _FEWEST_BOXES


def _boxes_moved(decoder: Decoder, got: Tensors, wanted: Tensors) -> Movement:
    """Each side's boxes are sought in the other, so that those that vanish and those that appear both count."""
    amount = 0.0
    weight = 0.0
    for pair in zip(_each_picture(got), _each_picture(wanted), strict=True):
        for one, other in (pair, pair[::-1]):
            boxes = _confident(decoder, one)
            amount += float((boxes.scores * (1 - _likeness(decoder, boxes, other))).sum())
            weight += float(boxes.scores.sum())
    return Movement(amount, weight)


def _likeness(decoder: Decoder, boxes: Boxes, outputs: Tensors) -> Array:
    """Of each box to the most alike of its class in these outputs: their IoU, less the difference of their scores."""
    # The least change decides which of two tied boxes suppresses the other, so none is suppressed here.
    others = decoder.boxes(outputs, _LEAST_COUNTERPART_SCORE, 1.0, _MOST_COUNTERPARTS)
    likeness = overlaps(boxes, others, decoder.size) - np.abs(boxes.scores[:, None] - others.scores)
    same_class = boxes.classes[:, None] == others.classes
    return np.asarray(np.fmax.reduce(likeness, axis=1, where=same_class, initial=0))


def _classes_moved(decoder: Decoder, classes: int, got: Tensors, wanted: Tensors) -> Movement:
    """The share of the scores that goes to other classes."""
    amounts = []
    for pair in zip(_each_picture(got), _each_picture(wanted), strict=True):
        ours, exact = (np.array(sorted(decoder.classes(side, classes)))[:, 1] for side in pair)
        moved = np.abs(ours - exact).sum() / (2 * max(exact.sum(), 1) if classes > 1 else 1)
        amounts.append(float(np.fmin(moved, 1)))
    return Movement(sum(amounts), len(amounts))
