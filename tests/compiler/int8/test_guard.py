"""Which layers the guard keeps in float32, and what it says of samples and bounds that will not do."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.compiler.int8.float_models import error_of, made, residual_classifier, samples_for
from tunefarm.compiler.int8.guard import guarded
from tunefarm.compiler.int8.measure import of_outputs
from tunefarm.compiler.int8.rewrite import quantised
from tunefarm.core.ends import Ends, Preprocessing
from tunefarm.core.errors import InputError

DELICATE = "conv3.0"


def with_a_delicate_layer(g, offset=3000.0):
    """That layer reads small values on a large offset, which it takes away again."""
    x = g.op("Add", g.op("Relu", g.conv(g.input(1, 3, 12, 12), 3, 8)), offset)
    x = g.op("Conv", x, np.ones((8, 1, 1, 1)), np.full(8, -offset), group=8)
    return g.conv(g.op("Relu", g.conv(x, 8, 16)), 16, 8)


def guard(model, samples=None, **settings):
    return guarded(model, samples_for(model) if samples is None else samples, of_outputs(), **settings)


def test_only_the_layer_that_loses_is_kept_and_the_bound_then_holds_on_new_samples():
    model = replace(made(with_a_delicate_layer), places={"conv3": "line 9 [convolutional]"})
    found = guard(model)
    assert found.kept == {DELICATE}
    assert error_of(quantised(model, found.calibration, found.kept), model, samples_for(model, seed=1)[0]) < 0.05
    assert found.notes[0] == "Kept in float32, 1 of 4 layers: line 9 [convolutional]."
    assert "on 8 samples and judged on 4 others. With 99% of its arithmetic in int8" in found.notes[1]


def test_the_loosest_bound_keeps_nothing_and_still_says_what_is_lost():
    found = guard(made(with_a_delicate_layer), max_loss=1)
    assert not found.kept
    assert found.loss > 0.2


def test_a_cheap_culprit_is_kept_within_the_bound_unless_that_would_undo_tuning():
    model = made(lambda g: with_a_delicate_layer(g, 40.0))
    bound = 1.2 * guard(model, max_loss=1).loss
    assert guard(model, max_loss=bound).kept == {DELICATE}
    assert not guard(model, max_loss=bound, tuned=True).kept


def test_layers_that_were_kept_stay_so_and_unknown_ones_are_dropped():
    assert guard(made(with_a_delicate_layer), kept={"conv0.0", "other"}).kept == {"conv0.0", DELICATE}


def test_a_bound_that_cannot_be_met_is_refused_with_one_that_can():
    model = made(residual_classifier)
    with pytest.raises(InputError, match="cannot meet --max-loss 1e-06") as refusal:
        guard(model, max_loss=1e-6)
    possible = float(re.search(r"with --max-loss (\S+) or more", str(refusal.value))[1])
    found = guard(model, max_loss=possible)
    assert 0.7 * possible < found.loss <= possible
    assert 0.5 <= found.share_in_int8 < 1


def test_the_samples_that_judge_do_not_calibrate():
    model = made(with_a_delicate_layer)
    samples = samples_for(model)
    for judge in samples[1::3]:
        judge["input0"] *= 100
    assert guard(model, samples, max_loss=1).calibration.grids["input0"].step.max() < 2 / 255


def test_too_few_samples_are_refused():
    model = made(residual_classifier)
    with pytest.raises(InputError, match=r"at least 8 samples.*got 7"):
        guard(model, samples_for(model, 7))
    with pytest.raises(InputError, match="of 12, 9 are the same as another"):
        guard(model, samples_for(model, 3) * 4)


def test_a_few_useful_samples_among_many_still_have_their_judges():
    model = made(with_a_delicate_layer)
    assert "on 5 samples and judged on 3 others" in guard(model, samples_for(model, 8) * 60, max_loss=1).notes[-1]


def test_blank_pictures_are_called_that_even_with_padding_and_noise():
    model = replace(made(lambda g: g.conv(g.input(1, 3, 24, 24), 3, 4)), ends=Ends(Preprocessing("input0")))
    blank = [{"input0": sample["input0"] / 100 + at / 12} for at, sample in enumerate(samples_for(model))]
    for sample in blank:
        sample["input0"][:, :, :3] = sample["input0"][:, :, -3:] = 114 / 255
    with pytest.raises(InputError, match="neither calibrate nor judge the model: of 12, 12 are blank"):
        guard(model, blank)
    assert "Of the 13 samples, 1 is blank" in guard(model, [blank[0], *samples_for(model)]).notes[0]


def test_a_model_with_no_layer_is_refused():
    with pytest.raises(InputError, match="no convolution or dense layer"):
        guard(made(lambda g: g.op("Relu", g.input(1, 3, 4, 4))))
