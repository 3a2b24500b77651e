"""Mean average precision, by COCO's own evaluator."""

import io
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tunefarm.core.arrays import Array
from tunefarm.device.onboard.boxes import Boxes, Decoder
from tunefarm.device.onboard.detect_options import MAX_OVERLAP
from tunefarm.device.onboard.pictures import Fit
from tunefarm.farm.accuracy.labels import Label

_MIN_SCORE = 0.005
"""Far below `detect`'s, since the doubtful boxes make the end of the precision-recall curve."""
_MOST_BOXES = 100


class Scores(NamedTuple):
    """Each from 0 to 1."""

    map: float
    """mAP50-95: the mean over the IoU thresholds 0.5, 0.55, ... 0.95."""
    map50: float


def ranked_boxes(decoder: Decoder, outputs: Mapping[str, Array], fit: Fit) -> Boxes:
    """With corners as fractions of the picture, as labels have them."""
    boxes = decoder.boxes(outputs, _MIN_SCORE, MAX_OVERLAP, _MOST_BOXES)
    rows, columns = fit.picture_shape[:2]
    return boxes._replace(corners=fit.to_pixels(boxes.corners) / (columns, rows, columns, rows))


def mean_average_precision(labels: Sequence[Sequence[Label]], found: Sequence[Boxes]) -> Scores | None:
    """The mean over the classes that have a labelled object which is no crowd; None if none has.

    Both have an entry for each picture, and a picture's boxes and labels share a unit.
    """
    classes = {label.class_id for each in labels for label in each if not label.is_crowd}
    if not classes:
        return None
    truth = [
        {**_annotation(picture, label.class_id, label.corners), "iscrowd": int(label.is_crowd)}
        for picture, each in enumerate(labels)
        for label in each
    ]
    detections = [
        {**_annotation(picture, class_id, corners), "score": score}
        for picture, boxes in enumerate(found)
        for corners, score, class_id in zip(*(column.tolist() for column in boxes), strict=True)
    ]
    # pycocotools prints its progress, and has no setting for that.
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(*(_dataset(len(labels), classes, each) for each in (truth, detections)), "bbox")
        evaluation.params.maxDets = [_MOST_BOXES]
        # The first range holds objects of every size.
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.evaluate()
        evaluation.accumulate()
    by_threshold = evaluation.eval["precision"]
    # The evaluator adds an epsilon to its divisors, which leaves a perfect score just short of 1.
    return Scores(round(float(by_threshold.mean()), 9), round(float(by_threshold[0].mean()), 9))


def _annotation(picture: int, class_id: int, corners: Sequence[float]) -> dict[str, Any]:
    left, top, right, bottom = corners
    width, height = right - left, bottom - top
    return {"image_id": picture, "category_id": class_id, "bbox": [left, top, width, height], "area": width * height}


def _dataset(pictures: int, classes: Iterable[int], annotations: Iterable[Mapping[str, Any]]) -> COCO:
    dataset = COCO()
    dataset.dataset = {
        "images": [{"id": picture} for picture in range(pictures)],
        "categories": [{"id": class_id} for class_id in classes],
        # The evaluator takes an id of 0 for "not matched".
        "annotations": [{**each, "id": number} for number, each in enumerate(annotations, 1)],
    }
    dataset.createIndex()
    return dataset
