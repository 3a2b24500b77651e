"""Each kind of layer against OpenCV 4's Darknet reader or, where that lacks it, Darknet's definition as loops."""

import itertools

import cv2
import numpy as np
import pytest

from tests.models.networks import CONV, HEADER, check_form, load, noise, run, write_cfg, write_weights
from tunefarm.core.arrays import relative_error

LINEAR = "[convolutional] size=1 stride=1 activation=linear"
X = noise(1, 4, 8, 12)


def output(cfg, x=X):
    model = load(cfg)
    check_form(model)
    return run(model.onnx, {"input": x})["output0"]


def assert_same(result, wanted):
    assert result.shape == wanted.shape
    assert relative_error(result, wanted) < 5e-5


OPENCV_CASES = {
    "grouped": f"{CONV} groups=2 stride=2",
    "padding": "[convolutional] filters=3 size=5 padding=1 activation=linear",
    "pad at size 1": f"{LINEAR} filters=3 pad=1",
    **{
        name: f"[convolutional] filters=6 size=3 activation={name}"
        for name in ("logistic", "mish", "relu", "swish", "tanh")
    },
    "pool at stride 1": f"{LINEAR} filters=4 [maxpool] size=2 stride=1",
    "pool of odd size": f"{CONV} [maxpool] size=3 stride=2 [maxpool] size=2 stride=2 padding=0",
    "spp": f"{CONV} [maxpool] size=5 stride=1 [route] layers=-2 [maxpool] size=13 stride=1 [route] layers=-1,-3,0",
    "grouped route": f"{CONV} {CONV} [route] layers=-2 groups=2 group_id=1",
    "dropout counts": f"{CONV} {CONV} [dropout] probability=.5 [shortcut] from=-3 activation=leaky",
    "shortcut from narrower": f"{LINEAR} filters=3 {CONV} [shortcut] from=-2 activation=linear",
    "shortcut from wider": f"{CONV} {LINEAR} filters=3 [shortcut] from=-2 activation=linear",
    "upsample": f"{CONV} [upsample] stride=3",
    "reorg": f"{CONV} [reorg] stride=2",
    "squeeze and excite": f"{CONV} [avgpool] {LINEAR} filters=8 [scale_channels] from=-3",
    "sam": f"{CONV} {LINEAR} filters=8 [sam] from=-2",
    "connected": f"{CONV} [connected] output=7 activation=leaky [connected] output=5 activation=linear",
    "classifier": f"{CONV} [avgpool] [softmax] groups=1 [cost] type=sse",
}


@pytest.mark.parametrize("layers", OPENCV_CASES.values(), ids=OPENCV_CASES)
def test_layer_matches_opencv(tmp_path, layers):
    cfg = write_cfg(tmp_path, layers)
    reference = cv2.dnn.readNetFromDarknet(str(cfg), str(write_weights(cfg)))
    reference.setInput(X)
    wanted = reference.forward()
    assert_same(output(cfg), wanted.reshape(wanted.shape + (1,) * (4 - wanted.ndim)))


@pytest.mark.parametrize(
    ("name", "function"),
    {
        "elu": lambda x: np.where(x >= 0, x, np.exp(x) - 1),
        "gelu": lambda x: 0.5 * x * (1 + np.tanh(0.797885 * x + 0.035677 * x**3)),
        "hard_mish": lambda x: np.where(x > 0, x, np.where(x > -2, x * x / 2 + x, 0)),
        "hardtan": lambda x: x.clip(-1, 1),
        "loggy": lambda x: 2 / (1 + np.exp(-x)) - 1,
        "ramp": lambda x: x * (x > 0) + 0.1 * x,
        "relie": lambda x: np.where(x > 0, x, 0.01 * x),
        "relu6": lambda x: x.clip(0, 6),
        "selu": lambda x: 1.0507 * np.where(x >= 0, x, 1.6732 * (np.exp(x) - 1)),
    }.items(),
)
def test_activation(tmp_path, name, function):
    assert_same(output(write_cfg(tmp_path, f"[activation] activation={name}"), 2 * X), function(2 * X))


def test_convolution_with_dilation_two_strides_and_the_default_activation(tmp_path):
    cfg = write_cfg(tmp_path, "[conv] filters=2 size=3 pad=1 dilation=2 stride_x=3 stride=2")
    bias, filters = np.split(np.fromfile(write_weights(cfg), "<f4", offset=20), [2])
    padded, wanted = np.pad(X[0], [(0, 0), (2, 2), (2, 2)]), np.zeros((1, 2, 4, 4))
    for f, y, x in np.ndindex(2, 4, 4):
        wanted[0, f, y, x] = bias[f] + filters.reshape(2, -1)[f] @ padded[:, 2 * y :: 2, 3 * x :: 2][:, :3, :3].ravel()
    assert_same(output(cfg), 1 / (1 + np.exp(-wanted)))


@pytest.mark.parametrize(("kind", "reduce"), [("max", np.max), ("local_avg", np.mean)])
@pytest.mark.parametrize(("size", "stride"), [(2, 1), (3, 2), (4, 3)])
def test_padding_takes_no_part_in_a_pool(tmp_path, kind, reduce, size, stride):
    negative, offset = -1 - np.abs(X), (size - 1) // 2
    wanted = np.zeros((1, 4, 7 // stride + 1, 11 // stride + 1))
    for _, c, y, x in np.ndindex(wanted.shape):
        top, left = y * stride - offset, x * stride - offset
        wanted[0, c, y, x] = reduce(negative[0, c, max(top, 0) : top + size, max(left, 0) : left + size])
    assert_same(output(write_cfg(tmp_path, f"[{kind}] size={size} stride={stride}"), negative), wanted)


def test_reorg3d_is_space_to_depth(tmp_path):
    wanted = np.concatenate([X[:, :, y::2, x::2] for y, x in itertools.product((0, 1), repeat=2)], axis=1)
    assert_same(output(write_cfg(tmp_path, "[reorg3d] stride=2")), wanted)


def test_shortcut_samples_a_larger_image_and_takes_several_inputs(tmp_path):
    cfg = write_cfg(tmp_path, "[dropout] [reorg3d] stride=2 [upsample] stride=1 scale=3 [shortcut] from=0,1")
    wanted = 4 * np.concatenate([X[:, :, y::2, x::2] for y, x in itertools.product((0, 1), repeat=2)], axis=1)
    wanted[:, :4] += X[:, :, ::2, ::2]
    assert_same(output(cfg), wanted)


def test_grouped_route_takes_its_part_of_each_input(tmp_path):
    """OpenCV differs from Darknet here: it joins the inputs first."""
    cfg = write_cfg(tmp_path, "[dropout] [activation] activation=relu [route] layers=0,1 groups=2 group_id=1")
    assert_same(output(cfg), np.concatenate([X[:, 2:], X[:, 2:].clip(0)], axis=1))


def test_scale_channels_by_pixel(tmp_path):
    cfg = write_cfg(tmp_path, "[dropout] [route] layers=0 groups=4 group_id=2 [scale_channels] from=0 scale_wh=1")
    assert_same(output(cfg), X * X[:, 2:3])


def test_softmax_in_groups_over_the_whole_image(tmp_path):
    rows = np.exp(X.reshape(2, -1) / 3)
    wanted = (rows / rows.sum(axis=1, keepdims=True)).reshape(X.shape)
    assert_same(output(write_cfg(tmp_path, "[soft] groups=2 temperature=3")), wanted)


def test_crop_takes_the_middle_and_rescales(tmp_path):
    assert_same(output(write_cfg(tmp_path, "[crop] crop_height=5 crop_width=8 flip=1")), 2 * X[:, :, 1:6, 2:10] - 1)


def test_batch_norm_alone_uses_darknets_epsilon(tmp_path):
    cfg = write_cfg(tmp_path, "[batchnorm]")
    bias, scale, mean, variance = values = np.abs(noise(4, 4, 1, 1)) * np.float32(1e-5)
    cfg.with_suffix(".weights").write_bytes(HEADER + values.tobytes())
    assert_same(output(cfg), (X - mean) / np.sqrt(variance + 1e-5) * scale + bias)


@pytest.mark.parametrize("major", [0, 1001])
def test_connected_keeps_its_batch_norm_after_the_matrix_and_early_files_transpose_it(tmp_path, major):
    cfg = write_cfg(tmp_path, "[conn] output=3 batch_normalize=1 activation=linear")
    matrix, (bias, scale, mean, variance) = noise(3, X.size), np.abs(noise(4, 3))
    values = np.concatenate([bias, (matrix.T if major else matrix).ravel(), scale, mean, variance])
    cfg.with_suffix(".weights").write_bytes(major.to_bytes(4, "little") + HEADER[4:] + values.tobytes())
    wanted = (matrix @ X.ravel() - mean) / np.sqrt(variance + 1e-5) * scale + bias
    assert_same(output(cfg), wanted.reshape(1, 3, 1, 1))
