"""From a detector's raw outputs to boxes: decoding as Darknet does it, then non-maximum suppression."""

import math
from typing import TYPE_CHECKING, Any, List, Mapping, NamedTuple, Sequence

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]

_LARGEST_EXPONENT = 20.0
"""Keeps the area of any box within float32."""

_BLOCK = 128
"""Candidates are compared a block at a time, so that a flood of them takes neither all memory nor seconds."""


class Boxes(NamedTuple):
    corners: "Array"
    """A row a box: x1, y1, x2, y2, as fractions of the network's input."""
    scores: "Array"
    classes: "Array"

    def take(self, rows: "Array") -> "Boxes":
        return Boxes(self.corners[rows], self.scores[rows], self.classes[rows])


def decode(
    outputs: Mapping[str, "Array"], heads: Sequence[Mapping[str, Any]], width: int, height: int, min_score: float
) -> Boxes:
    """A box counts once for each class whose score, objectness times probability, is above `min_score`."""
    with np.errstate(all="ignore"):
        parts = [_decode_head(outputs[head["output"]], head, width, height, min_score) for head in heads]
    return Boxes(*[np.concatenate(column) for column in zip(*parts)])


def _sigmoid(values: "Array") -> "Array":
    result: Array = 1 / (1 + np.exp(-values))
    return result


def _decode_head(raw: "Array", head: Mapping[str, Any], width: int, height: int, min_score: float) -> Boxes:
    rows, columns = raw.shape[2:]
    cells = raw.reshape(len(head["anchors"]), head["classes"] + 5, rows, columns)
    # With new_coords, the network's last convolution has applied the sigmoid.
    squashed = head["new_coords"]
    # Few cells hold an object, and comparing logits finds them with no arithmetic on the others.
    floor = min_score if squashed else math.log(min_score / (1 - min_score))
    anchor, row, column = np.nonzero(cells[:, 4] > floor)
    logits = cells[anchor, :, row, column]
    values = logits if squashed else _sigmoid(logits)

    if head["kind"] == "yolo":
        probabilities, unit = values[:, 5:], (width, height)
    else:
        probabilities, unit = logits[:, 5:], (columns, rows)
        if head["softmax"]:
            probabilities = np.exp(probabilities - probabilities.max(axis=1, keepdims=True))
            probabilities /= probabilities.sum(axis=1, keepdims=True)
    scores = probabilities * values[:, 4:5]

    scale = head["scale_x_y"]
    centres = (np.stack([column, row], axis=1) + values[:, :2] * scale - (scale - 1) / 2) / (columns, rows)
    growth = 4 * logits[:, 2:4] ** 2 if squashed else np.exp(np.minimum(logits[:, 2:4], _LARGEST_EXPONENT))
    halves = growth * np.array(head["anchors"])[anchor] / unit / 2
    corners = np.concatenate([centres - halves, centres + halves], axis=1).astype(np.float32)
    sound = np.isfinite(corners).all(axis=1, keepdims=True) & np.isfinite(scores)
    box, label = np.nonzero((scores > min_score) & sound)
    return Boxes(corners[box], scores[box, label], label)


def _clashes(first: Boxes, second: Boxes, max_overlap: float) -> "Array":
    """For each pair, whether it is of one class and its intersection over union is above `max_overlap`."""
    a, b = first.corners.T[:, :, None], second.corners.T[:, None, :]
    shared = np.maximum(np.minimum(a[2], b[2]) - np.maximum(a[0], b[0]), 0)
    shared *= np.maximum(np.minimum(a[3], b[3]) - np.maximum(a[1], b[1]), 0)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    result: Array = (shared > max_overlap * union) & (first.classes[:, None] == second.classes)
    return result


def suppress(boxes: Boxes, max_overlap: float, max_boxes: int) -> Boxes:
    """The best boxes, best first, without those that overlap a better one of their class."""
    order = np.argsort(-boxes.scores, kind="mergesort")
    kept: List[int] = []
    for start in range(0, len(order), _BLOCK):
        rows = order[start : start + _BLOCK]
        if kept:
            rows = rows[~_clashes(boxes.take(np.array(kept)), boxes.take(rows), max_overlap).any(axis=0)]
        block = boxes.take(rows)
        clashes = _clashes(block, block, max_overlap)
        beaten = np.zeros(len(rows), bool)
        for index, row in enumerate(rows.tolist()):
            if not beaten[index]:
                kept.append(row)
                beaten |= clashes[index]
        if len(kept) >= max_boxes:
            break
    return boxes.take(np.array(kept[:max_boxes], int))
