"""A head gives the right answer or is refused, and so does each head that a refusal advises."""

import re

import numpy as np
import pytest

from tests.device.onboard.reference import ReferenceBundle
from tests.models.planted import (
    CELLS,
    DETECT,
    GRID,
    OBJECTS,
    PETS,
    SIZE,
    end2end,
    planted,
    submitted,
    write_model,
    write_planted,
)
from tunefarm.bundle import host_runtime
from tunefarm.core.errors import InputError
from tunefarm.device.onboard.interpreter import Interpreter

DETECTORS = ("yolov5", "yolov8", "end2end", "yolox")
NMS = DETECT | {"args": "{'batch': 1, 'nms': True}"}
RAW_MAPS = [np.zeros((66, SIZE[0] // stride, SIZE[1] // stride)) for stride in (8, 16, 32)]
AS_LOGITS = [0, 0, 0, 0, -6, -6]


def outputs_for_a_picture(model):
    engine = ReferenceBundle(model)
    reader = Interpreter(engine.graph, host_runtime())
    picture, fit = reader.take(np.full((*SIZE, 3), 99, np.uint8))
    return reader, engine.run({fit.input: fit.prepare(picture)}), fit


def assert_finds_the_objects(model):
    reader, outputs, fit = outputs_for_a_picture(model)
    found = [(each.class_id, each.score, each.box) for each in reader.detections(outputs, fit, 0.25, 0.45, 100)]
    assert found == [(kind, pytest.approx(score, 1e-3), pytest.approx(box, abs=0.01)) for kind, score, box in OBJECTS]


def heads_that_fit(path):
    """Also checks that a refusal advises exactly those, or none."""
    models, advised = {}, set()
    for head in (None, *DETECTORS, "classifier"):
        try:
            models[head] = submitted(path, head=head)
            advice = models[head].ends.no_head or ""
        except InputError as refusal:
            advice = str(refusal)
        advised.update(re.findall(r"--head (\w+)", advice))
    fitting = {head: model for head, model in models.items() if model.ends.head}
    assert advised <= fitting.keys()
    return fitting


@pytest.mark.parametrize("on_grid", [True, False])
@pytest.mark.parametrize(
    ("options", "transposed", "metadata", "heads"),
    [
        pytest.param({}, False, DETECT, [None, "yolov8"], id="transposed with two classes"),
        pytest.param({}, False, {}, ["yolov8"], id="the same with no metadata"),
        pytest.param({}, True, {}, ["yolov8"], id="yolov8"),
        pytest.param({"form": "corners"}, True, NMS, [None, "yolov8"], id="cut before its nms"),
        pytest.param({"form": "corners"}, False, NMS, [None, "yolov8"], id="cut after its transpose"),
        pytest.param({}, True, NMS, [None, "yolov8"], id="an older nms that takes centres"),
        pytest.param({"objectness": True}, False, {}, ["yolov5", "yolox"], id="decoded yolox"),
        pytest.param({"objectness": True, "form": "offsets"}, False, {}, ["yolox"], id="yolox"),
        pytest.param({"objectness": True, "anchors": 3}, False, {}, ["yolov5"], id="yolov5"),
        pytest.param({"objectness": True, "anchors": 3}, True, {}, ["yolov5"], id="transposed yolov5"),
        pytest.param({"form": "fractions"}, True, DETECT, [], id="normalised"),
        pytest.param({"extras": 51}, True, {}, [], id="pose with no metadata"),
        pytest.param({"extras": 1}, True, {}, [], id="an angle with no metadata"),
        pytest.param({}, True, PETS | {"task": "obb"}, [], id="obb"),
    ],
)
def test_each_head_is_right_or_refused(tmp_path, options, transposed, metadata, heads, on_grid):
    rows = planted(**options, on_grid=on_grid)
    fitting = heads_that_fit(write_planted(tmp_path / "m.onnx", [rows.T if transposed else rows], metadata))
    assert list(fitting) == heads
    for model in fitting.values():
        assert_finds_the_objects(model)


@pytest.mark.parametrize(
    ("outputs", "metadata", "heads"),
    [
        pytest.param([planted().T, *RAW_MAPS], PETS, [None, "yolov8"], id="raw maps beside the boxes"),
        pytest.param([planted().T, *RAW_MAPS], {}, ["yolov8"], id="raw maps and no names"),
        pytest.param([planted(extras=8).T, np.ones((8, 24, 32)), *RAW_MAPS], {}, ["yolov8"], id="masks"),
        pytest.param([planted(extras=8).T], {}, [], id="masks with no prototypes"),
        pytest.param([planted("corners").T], {}, ["yolov8"], id="corners on their cells"),
        pytest.param([planted("corners", on_grid=False).T], DETECT, [], id="corners or centres"),
        pytest.param([planted("strides").T], DETECT, [], id="in strides"),
        pytest.param([planted("fractions", objectness=True)], {}, [], id="normalised with an objectness"),
        pytest.param([(planted() + AS_LOGITS).T], DETECT, [], id="logits"),
        pytest.param([planted().T, planted().T], DETECT, [], id="two outputs that fit"),
        pytest.param([end2end(300)], {}, ["yolov8", "end2end"], id="end2end"),
        pytest.param([end2end(300) / [128, 96, 128, 96, 1, 1]], PETS | {"task": "detect"}, [], id="rt-detr"),
        pytest.param([planted("fractions")[:100]], PETS | {"task": "detect"}, [], id="an older rt-detr"),
        pytest.param([planted(extras=86)[:100, 4:], planted("fractions")[:100, :4]], {}, [], id="detr"),
    ],
)
def test_other_outputs_are_right_or_refused(tmp_path, outputs, metadata, heads):
    fitting = heads_that_fit(write_planted(tmp_path / "m.onnx", outputs, metadata))
    assert list(fitting) == heads
    for model in fitting.values():
        assert_finds_the_objects(model)


@pytest.mark.parametrize(
    ("output", "metadata", "names", "message"),
    [
        (planted().T, DETECT, "abc", "3 class names .* such as 1x7x252, but .*1x6x252.* It has 2 classes"),
        (planted(objectness=True), {}, "abc", "its fifth value is an objectness"),
        (end2end(9), PETS | {"task": "detect"}, "abc", "3 names, but the model has 2"),
        (end2end(9), {}, "a", "class 1, but there are only 1 names"),
    ],
)
def test_the_names_must_be_as_many_as_the_classes(tmp_path, output, metadata, names, message):
    with pytest.raises(InputError, match=message):
        submitted(write_planted(tmp_path / "m.onnx", [output], metadata), head="yolov8", names=tuple(names))


SIDES = "near = Sub(middles, a) far = Add(middles, b) "
CENTRED = SIDES + "sum = Add(near, far) xy = Div(sum, two) wh = Sub(far, near) "
SCALED = "cells = Concat<axis=2>(xy, wh) boxes = Mul(cells, strides) "
JOINED = "output = Concat<axis=2>(boxes, scores)"
AS_CORNERS = "xy = Add(a, cells_xy) half = Exp(b) near = Sub(xy, half) far = Add(xy, half) "
QUANTISED = "all = Concat<axis=2>(boxes, scores) q = QuantizeLinear(all, step) output = DequantizeLinear(q, step)"


def write_untrained(path, decoding, metadata=()):
    """Its layers give `a`, `b` and the logits of three `scores` for each cell, all of them wild."""
    rng = np.random.default_rng(0)
    widths = {"a": 2, "b": 2, "logits": 3}
    constants = {f"to_{name}": rng.normal(0, 1e4, (12, width)).astype(np.float32) for name, width in widths.items()}
    constants |= {
        "mix": rng.normal(0, 1, (CELLS, 3 * SIZE[0] * SIZE[1] // 12)).astype(np.float32),
        "shape": np.int64([1, -1, 12]),
        "cells_xy": GRID[:, :2],
        "middles": GRID[:, :2] + 0.5,
        "strides": GRID[:, 2:],
        "step": np.array(2.5, np.float32),
        "two": np.float32([2]),
        "ones": np.ones((1, CELLS, 1), np.float32),
    }
    body = "pixels = Reshape(images, shape) features = MatMul(mix, pixels) "
    body += "".join(f"{name} = MatMul(features, to_{name}) " for name in widths)
    return write_model(path, f"{body} scores = Sigmoid(logits) {decoding}", constants, ["output"], metadata)


@pytest.mark.parametrize(
    ("decoding", "head", "corners"),
    [
        pytest.param(CENTRED + SCALED + JOINED, "yolov8", False, id="yolov8"),
        pytest.param(SIDES + SCALED.replace("xy, wh", "near, far") + JOINED, "yolov8", True, id="yolov8 for an nms"),
        pytest.param(CENTRED + SCALED + JOINED.replace("boxes,", "boxes, ones,"), "yolov5", False, id="yolov6"),
        pytest.param("xy = Add(a, cells_xy) wh = Exp(b) " + SCALED + JOINED, "yolox", False, id="decoded yolox"),
        pytest.param(AS_CORNERS + SCALED.replace("xy, wh", "near, far") + JOINED, "yolox", True, id="with corners"),
        pytest.param("output = Concat<axis=2>(a, b, scores)", "yolox", False, id="yolox"),
        pytest.param("cos = Cos(b) xy = Add(middles, cos) wh = Abs(a) " + SCALED + JOINED, None, None, id="rotated"),
        pytest.param(CENTRED + SCALED + QUANTISED, None, None, id="scores quantised with the boxes"),
    ],
)
def test_the_last_operators_tell_untrained_families_apart(tmp_path, decoding, head, corners):
    fitting = heads_that_fit(write_untrained(tmp_path / "m.onnx", decoding))
    assert {kind: model.ends.head.corners for kind, model in fitting.items()} == ({head: corners} if head else {})
    assert all((model.ends.picture.channels == "bgr") == (head == "yolox") for model in fitting.values())


def test_a_cut_within_the_nms_is_told_where_to_cut(tmp_path):
    decoding = SIDES + SCALED.replace("xy, wh", "near, far") + "rows = Concat<axis=2>(boxes, scores) "
    decoding += "planes = Transpose<perm=[0, 2, 1]>(rows) output = ReduceMax<axes=[1], keepdims=0>(planes)"
    path = write_untrained(tmp_path / "m.onnx", decoding, NMS | {"names": "['a', 'b', 'c']"})
    assert "--output-names planes," in submitted(path).notes[0]
    assert submitted(path, output_names=("planes",)).ends.head.corners


def write_classifier(path, logits, ending, outputs=("output",)):
    constants = {
        "weights": np.zeros((3, len(logits)), np.float32),
        "bias": np.float32(logits),
        "shape": np.int64([1, -1, 1, 1]),
        "step": np.array(1 / 255, np.float32),
    }
    body = "pooled = GlobalAveragePool(images) features = Flatten(pooled) logits = Gemm(features, weights, bias) "
    return write_model(path, body + ending, constants, outputs)


@pytest.mark.parametrize(
    ("odds", "ending", "scores"),
    [
        ([3], "output = Identity(logits)", [0.75]),
        ([3], "output = Sigmoid(logits)", [0.75]),
        ([3, 3], "output = Sigmoid(logits)", [0.75, 0.75]),
        ([np.exp(0.9), np.exp(0.1)], "output = Identity(logits)", [0.69, 0.31]),
        ([3, 1], "output = LogSoftmax(logits)", [0.75, 0.25]),
        ([3, 1], "s = Softmax(logits) r = Reshape(s, shape) output = Cast<to=10>(r)", [0.75, 0.25]),
        ([3, 1], "s = Softmax(logits) q = QuantizeLinear(s, step) output = DequantizeLinear(q, step)", [0.75, 0.25]),
        ([3, 1], "e = Exp(logits) sum = ReduceSum(e) output = Div(e, sum)", [0.75, 0.25]),
        ([3], "output = Softmax(logits)", "a single value"),
        ([3, 1], "r = Reshape(logits, shape) output = Softmax(r)", "a single value"),
        ([3, 1], "s = Softmax(logits) output = Div(s, step)", "runs from 63.. to 191"),
        ([3, 3], "s = Sigmoid(logits) output = Log(s)", "logarithms"),
        ([3, 1], "output = LpNormalization(logits)", "features"),
        ([3, 0.5], "p = Mul(logits, logits) s = ReduceSum(p) r = Sqrt(s) output = Div(logits, r)", "features"),
    ],
)
def test_a_classifier_is_scored_once_or_refused(tmp_path, odds, ending, scores):
    path = write_classifier(tmp_path / "m.onnx", np.log(odds), ending)
    if isinstance(scores, str):
        with pytest.raises(InputError, match=scores):
            submitted(path, head="classifier")
        return
    reader, outputs, _ = outputs_for_a_picture(submitted(path, head="classifier"))
    assert [each.score for each in reader.classes(outputs, 5)] == pytest.approx(scores, abs=0.005)


def test_features_beside_the_logits_are_not_taken_for_classes(tmp_path):
    path = write_classifier(tmp_path / "m.onnx", [1, 2], "", ("features", "logits"))
    assert submitted(path, head="classifier").ends.head.output == "logits"
