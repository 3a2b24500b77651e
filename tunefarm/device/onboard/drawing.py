"""Draws detections on a frame."""

import colorsys
from typing import List, Sequence, Tuple

import numpy as np

from .answers import Array, Detection
from .opencv import cv2

_GOLDEN_SECTION = 0.618034
"""Steps of this around the colour wheel keep neighbouring classes apart."""
_MASK_OPACITY = 0.45
_LEAST_CONFIDENCE = 0.5
_COCO_KEYPOINTS = 17
_COCO_LIMBS = ((3, 1, 0, 2, 4), (3, 5), (4, 6), (9, 7, 5, 6, 8, 10), (5, 11), (6, 12), (15, 13, 11, 12, 14, 16))
"""Chains of keypoints: the face, the neck's sides, the arms, the trunk's sides and the legs."""


def _colour(class_id: int) -> Tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(class_id * _GOLDEN_SECTION % 1, 0.65, 1))


def _tint(picture: Array, found: Detection) -> None:
    left, top = int(found.box[0]), int(found.box[1])
    region = picture[top : top + found.mask.shape[0], left : left + found.mask.shape[1]]
    if region.size:
        tint = np.column_stack([np.eye(3) * (1 - _MASK_OPACITY), np.array(_colour(found.class_id)) * _MASK_OPACITY])
        np.copyto(region, cv2.transform(region, tint), where=found.mask[..., None])


def _draw_skeleton(picture: Array, keypoints: Sequence[Tuple[float, float, float]], stroke: int) -> None:
    points = {at: (round(x), round(y)) for at, (x, y, sure) in enumerate(keypoints) if sure >= _LEAST_CONFIDENCE}
    for number, chain in enumerate(_COCO_LIMBS if len(keypoints) == _COCO_KEYPOINTS else ()):
        for start, end in zip(chain, chain[1:]):
            if start in points and end in points:
                cv2.line(picture, points[start], points[end], _colour(number), 2 * stroke, cv2.LINE_AA)
    for point in points.values():
        cv2.circle(picture, point, 3 * stroke, (255, 255, 255), cv2.FILLED, cv2.LINE_AA)


def draw(picture: Array, detections: Sequence[Detection]) -> None:
    """In place. `detections` come best first, and the better one's caption gets the better place."""
    size = max(max(picture.shape[:2]) / 1400, 0.4)
    stroke, font = max(round(1.5 * size), 1), cv2.FONT_HERSHEY_SIMPLEX
    for found in detections[::-1]:
        if found.mask is not None:
            _tint(picture, found)
    for found in detections[::-1]:
        _draw_skeleton(picture, found.keypoints or (), stroke)
        x1, y1, x2, y2 = (round(value) for value in found.box)
        cv2.rectangle(picture, (x1, y1), (x2, y2), _colour(found.class_id), 2 * stroke)
    taken: List[Tuple[int, int, int, int]] = []
    for found in detections:
        caption = f"{found.label} {found.score:.2f}"
        (width, height), below = cv2.getTextSize(caption, font, size, stroke)
        width, height = width + 4, height + below + 2
        left = max(min(round(found.box[0]) - stroke, picture.shape[1] - width), 0)
        top = max(round(found.box[1]) - height, 0)
        for y1, x1, y2, x2 in sorted(taken):
            if left < x2 and x1 < left + width and top < y2 and y1 < top + height:
                top = y2
        taken.append((top, left, top + height, left + width))
        cv2.rectangle(picture, (left, top), (left + width, top + height), _colour(found.class_id), cv2.FILLED)
        cv2.putText(picture, caption, (left + 2, top + height - below), font, size, (0, 0, 0), stroke, cv2.LINE_AA)
