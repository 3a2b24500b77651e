"""How far boxes, classes and outputs are said to move."""

from dataclasses import replace

import numpy as np
import pytest

from tests.compiler.int8.float_models import made, samples_for
from tunefarm.compiler.int8.guard import guarded
from tunefarm.compiler.int8.measure import loss_of
from tunefarm.core.ends import Ends, Preprocessing, WholeHead
from tunefarm.farm.builders.int8_measures import measure_for


def with_head(kind, classes, build):
    model = made(build)
    return replace(model, ends=Ends(Preprocessing("input0"), WholeHead("reshape2.0", kind, classes, softmax=True)))


def detector(g):
    """Its 64 cells have a box and two classes each, whose scores are near zero."""
    x = g.op("Mul", g.conv(g.input(1, 3, 64, 64), 3, 6, strides=[8, 8]), 0.001)
    return g.op("Reshape", x, [1, 6, 64])


def boxes(*rows):
    """Each is a centre, a size and the two scores."""
    output = np.zeros((1, 6, 64), np.float32)
    output[0, :, : len(rows)] = np.reshape(rows, (-1, 6)).T
    return {"reshape2.0": output}


BOX = (30, 30, 39, 39, 0.8, 0)


@pytest.mark.parametrize(
    ("got", "loss"),
    [
        ([BOX], 0),
        ([(31, 30, 39, 39, 0.8, 0)], 2 / 41),
        ([(30, 30, 39, 39, 0.7, 0)], 0.1),
        ([(30, 30, 39, 39, 0, 0.8)], 1),
        ([], 1),
        ([BOX, (5, 5, 4, 4, 0.4, 0)], 0.2),
    ],
    ids=["same", "shifted", "less sure", "other class", "lost", "invented"],
)
def test_boxes_move_by_their_overlap_and_their_score(got, loss):
    measure = measure_for(with_head("yolov8", 2, detector))
    assert loss_of([measure.compare(boxes(*got), boxes(BOX))]) == pytest.approx(loss, abs=1e-5)


def test_it_matters_little_which_of_two_tied_boxes_suppresses_the_other():
    one = boxes(BOX, (36, 30, 39, 39, 0.799, 0))
    other = boxes(BOX, (36, 30, 39, 39, 0.801, 0))
    assert loss_of([measure_for(with_head("yolov8", 2, detector)).compare(one, other)]) < 0.002


def test_samples_with_no_detections_are_called_that_and_the_outputs_judge():
    model = with_head("yolov8", 2, detector)
    found = guarded(model, samples_for(model), measure_for(model))
    assert "finds next to nothing in the samples" in found.notes[0]
    assert "the outputs move by" in found.notes[-1]
    assert found.loss > 0


def test_classes_move_by_the_share_of_the_scores_that_goes_elsewhere():
    measure = measure_for(with_head("classifier", 3, detector))
    got, wanted = ({"reshape2.0": np.log(np.float32([scores]))} for scores in ([0.3, 0.6, 0.1], [0.5, 0.4, 0.1]))
    assert loss_of([measure.compare(got, wanted)]) == pytest.approx(0.2, abs=1e-5)


def test_outputs_move_by_the_worst_ones_error():
    measure = measure_for(made(detector))
    wanted = {"values": np.float32([99, 101]), "classes": np.arange(4)}
    assert measure.compare(wanted | {"values": np.float32([99.1, 100.9])}, wanted).amount == pytest.approx(0.1, 1e-3)
    assert measure.compare(wanted | {"classes": np.array([0, 1, 2, 9])}, wanted).amount == 0.25
    assert measure.compare(wanted | {"values": np.float32([np.nan, 101])}, wanted).amount == 1
