"""Each kind of head, with answers planted in its outputs. The input is 64×64, and the picture 128 wide and 64 high."""

import json
from contextlib import nullcontext
from dataclasses import asdict, replace

import cv2
import numpy as np
import pytest

from tests.device.onboard.answers import assert_finds
from tests.device.onboard.reference import ReferenceBundle
from tests.models.networks import load
from tests.models.planted import SIZE, planted
from tunefarm.bundle import host_runtime
from tunefarm.core.ends import Ends, Preprocessing, WholeHead
from tunefarm.device.onboard import BundleError
from tunefarm.device.onboard.boxes import Decoder
from tunefarm.device.onboard.detect_options import DetectError
from tunefarm.device.onboard.drawing import draw
from tunefarm.device.onboard.interpreter import Interpreter

PICTURE = np.zeros((64, 128, 3), np.uint8)
BOX = [24, 8, 72, 40]
"""In the input it has its centre at 24, 28, and is 24 by 16."""


def interpreter(head):
    ends = Ends(Preprocessing("input", "centre"), head, ("cat", "dog"))
    inputs = [{"name": "input", "shape": [1, 3, 64, 64], "dtype": "float32"}]
    return Interpreter({"inputs": inputs, "heads": [], **asdict(ends)}, host_runtime())


def detections(head, rows, dtype="float32", **others):
    output = np.zeros((84, len(next(iter(rows.values())))), dtype)
    output[list(rows)] = list(rows.values())
    has_planes = (head.kind == "yolov8") != head.transposed
    reader, outputs = interpreter(head), {"out": (output.T if has_planes else output)[None], **others}
    return reader.detections(outputs, reader.fit(PICTURE), 0.25, 0.45, 100)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        ("yolov8", {3: [24, 28, 24, 16, 0.4, 0.72], 9: [25, 28, 24, 16, 0, 0.6]}),
        ("yolov5", {3: [24, 28, 24, 16, 0.9, 0.5, 0.8], 9: [25, 28, 24, 16, 1, 0, 0.6], 11: [9, 9, 9, 9, 0.4, 0.5, 0]}),
        ("yolox", {64 + 4 + 1: [0.5, 0.75, np.log(1.5), 0, 0.9, 0.5, 0.8]}),
        ("end2end", {0: [12, 20, 36, 36, 0.72, 1], 1: [1, 1, 9, 9, 0.2, 0]}),
    ],
)
def test_a_box_has_its_best_class_and_the_pictures_pixels(kind, rows, dtype, transposed):
    (found,) = detections(WholeHead("out", kind, 2, transposed=transposed), rows, dtype)
    assert (found.label, found.class_id, found.keypoints, found.mask) == ("dog", 1, None, None)
    assert found.score == pytest.approx(0.72, abs=1e-3) and found.box == pytest.approx(BOX, abs=0.02)


def test_an_end_to_end_head_has_no_nms():
    assert len(detections(WholeHead("out", "end2end", 2), dict.fromkeys((0, 1), (12, 20, 36, 36, 0.7, 1)))) == 2


@pytest.mark.parametrize(
    ("kind", "start"), [("yolov8", [24, 28, 24, 16, 0, 0.7]), ("end2end", [12, 20, 36, 36, 0.7, 1])]
)
@pytest.mark.parametrize("transposed", [False, True])
def test_keypoints_are_placed_and_drawn(kind, start, transposed):
    head = WholeHead("out", kind, 2, keypoints=2, transposed=transposed)
    (found,) = detections(head, {5: [*start, 20, 30, 0.9, 50, 70, 0.1]})
    np.testing.assert_allclose(found.keypoints, [[40, 28, 0.9], [100, 64, 0.1]], atol=1e-5)
    (bare,) = detections(replace(head, keypoint_values=2), {5: [*start, 20, 30, 50, 40]})
    np.testing.assert_allclose(bare.keypoints, [[40, 28, 1], [100, 48, 1]], atol=1e-5)
    picture = PICTURE.copy()
    draw(picture, [found])
    assert picture[28, 40].all() and not picture[63, 100].any()


def test_a_mask_is_the_mix_of_the_prototypes_within_the_box():
    planes = np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)
    weights = np.float32([1, -2, 0.5])
    (found,) = detections(
        WholeHead("out", "yolov8", 2, "planes"), {7: [24, 28, 24, 16, 0, 0.7, *weights]}, planes=planes
    )
    wanted = cv2.resize(np.tensordot(weights, planes[0], 1), (128, 128))[32:96][8:40, 24:72] > 0
    assert 0.3 < wanted.mean() < 0.7 and (found.mask == wanted).all()
    picture = PICTURE.copy()
    draw(picture, [found])
    assert (picture[26:36, 28:68].any(axis=2) == wanted[18:28, 4:44]).all()


@pytest.mark.parametrize(("softmax", "scores"), [(True, [0.75, 0.25]), (False, [np.log(3), 0])])
def test_a_classifier(softmax, scores):
    reader = interpreter(WholeHead("out", "classifier", 2, softmax=softmax))
    ranked = reader.classes({"out": np.log(np.float32([[1, 3]]))}, 5)
    assert [one.label for one in ranked] == ["dog", "cat"] and [one.score for one in ranked] == pytest.approx(scores)
    with pytest.raises(DetectError, match="Use `classify`"):
        reader.expect("detect")


@pytest.mark.parametrize(("logit", "score"), [(np.log(3), 0.75), (-200, 0), (200, 1)])
def test_one_logit_gets_a_sigmoid(logit, score):
    (only,) = interpreter(WholeHead("out", "classifier", 1, softmax=True)).classes({"out": np.float32([[logit]])}, 5)
    assert only.score == pytest.approx(score)


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("yolov8", [np.nan, 9, 9, 9, 0.9, 0], "NaN"),
        ("yolov8", [np.nan] * 6, "NaN"),
        ("yolov5", [np.nan] * 7, "NaN"),
        ("yolov8", [24, 28, 24, 16, 0, 2.4], "a score above 1"),
        ("end2end", [24, 28, 24, 16, 0.9, 0.8], "not a whole number"),
    ],
)
def test_what_cannot_be_a_box_is_an_error(kind, row, message):
    with pytest.raises(BundleError, match=message):
        detections(WholeHead("out", kind, 2), {3: row})


def test_a_classifier_that_gives_nan_has_no_answer():
    with pytest.raises(BundleError, match="NaN"):
        interpreter(WholeHead("out", "classifier", 2)).classes({"out": np.float32([[0.5, np.nan]])}, 5)


@pytest.mark.parametrize(
    ("kind", "rows", "message"),
    [
        ("yolov8", planted(), None),
        ("yolox", planted(objectness=True, form="offsets"), None),
        ("yolov8", planted(form="corners"), "corners"),
        ("yolov8", planted(form="fractions"), "not in pixels"),
        ("yolox", planted(objectness=True), "already decoded"),
    ],
)
def test_a_head_that_was_chosen_by_shape_alone_is_held_against_the_values(kind, rows, message):
    decoder = Decoder(host_runtime(), [{"output": "out", "kind": kind, "classes": 2}], *SIZE[::-1])
    with pytest.raises(BundleError, match=message) if message else nullcontext():
        found = decoder.boxes({"out": (rows.T if kind == "yolov8" else rows)[None]}, 0.25, 0.45, 100)
        assert found.classes.tolist() == [0, 1]


def test_trained_yolox_finds_what_its_own_decoding_finds(real_models, capsys):
    model = ReferenceBundle(load(real_models / "yolox-nano.onnx", head="yolox"))
    model.detect(real_models / "dog.jpg", names="coco", as_json=True)
    wanted = json.loads((real_models / "dog.yolox-nano.json").read_text())
    assert_finds(json.loads(capsys.readouterr().out), wanted, score_error=0.01, box_error=1, above=0)
