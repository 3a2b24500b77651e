"""Whatever is in a file, the reader gives a sound model or an InputError."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.networks import DETECTOR, check_form, load, noise, run, session, write_cfg, write_weights
from tests.models.test_onnx import CONVOLVED, save
from tunefarm.core.errors import InputError
from tunefarm.models.darknet.cfg import read_cfg
from tunefarm.models.darknet.reader import build_network

KEYS = {
    "conv": "filters size stride stride_x pad padding groups dilation batch_normalize",
    "conn": "output batch_normalize",
    "max": "size stride stride_y padding",
    "local_avg": "size stride padding",
    "avg": "clip",
    "batchnorm": "clip",
    "crop": "crop_width crop_height noadjust",
    "reorg": "stride",
    "reorg3d": "stride",
    "route": "layers groups group_id",
    "sam": "from",
    "scale_channels": "from scale_wh",
    "shortcut": "from",
    "soft": "groups temperature",
    "upsample": "stride scale",
    "yolo": "classes num mask anchors",
}


def networks(values):
    def layer(kind):
        references = st.sampled_from(["-1", "-2", "0", "-1,0"])
        keys = KEYS[kind].split()
        needed = {key: references for key in keys if key in ("from", "layers")}
        settings = st.fixed_dictionaries(needed, optional={key: values for key in keys if key not in needed})
        return settings.map(lambda found: " ".join([f"[{kind}]", *(f"{k}={v}" for k, v in found.items())]))

    layers = st.one_of([layer(kind) for kind in KEYS])
    return st.lists(layers, min_size=1, max_size=3).map(lambda found: "[dropout] " + " ".join(found))


edits = st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 4), st.binary(max_size=4)), min_size=1, max_size=3)


def edited(data, changes):
    for place, length, new in changes:
        at = place % len(data)
        data = data[:at] + new + data[at + length :]
    return data


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@settings(max_examples=400)
@given(networks(st.integers(1, 3)))
def test_any_accepted_network_runs_with_the_shapes_it_states(folder, layers):
    try:
        model = load(write_cfg(folder, layers))
    except InputError as error:
        assert "net.cfg, line" in str(error)
        return
    check_form(model)
    result = run(model.onnx, {"input": noise(1, 4, 8, 12)})["output0"]
    assert list(result.shape) == session(model.onnx).get_outputs()[0].shape
    assert np.isfinite(result).all()


@settings(max_examples=300)
@given(networks(st.sampled_from(["", "0", "-1", "1", "2", "99999", "2147483647", "1e99", "1e-99", "nan", "1,1"])))
def test_extreme_numbers_stay_within_the_limits(folder, layers):
    with contextlib.suppress(InputError):
        network = build_network("net", read_cfg(write_cfg(folder, layers)), {})
        assert network.layout.file_bytes < 2**31
        assert all(0 < np.prod(tensor.shape, dtype=float) <= 2**28 for tensor in network.layers if tensor)


@settings(max_examples=200)
@given(edits)
def test_damaged_cfg(folder, changes):
    cfg = write_cfg(folder, DETECTOR)
    cfg.write_bytes(edited(cfg.read_bytes(), changes))
    with contextlib.suppress(InputError):
        check_form(load(cfg))


@given(edits, st.booleans())
def test_damaged_weights(folder, changes, keep_size):
    cfg = write_cfg(folder, DETECTOR)
    weights = write_weights(cfg).rename(folder / "damaged.weights")
    data = weights.read_bytes()
    weights.write_bytes(edited(data, changes).ljust(len(data))[: len(data)] if keep_size else edited(data, changes))
    with contextlib.suppress(InputError):
        graph = check_form(load(cfg, weights=str(weights)))
        assert all(np.isfinite(np.frombuffer(t.raw_data, "<f4")).all() for t in graph.initializer)


@settings(max_examples=200)
@given(st.sampled_from([9, 17]), st.integers(0, 400), st.integers(0, 255))
def test_damaged_onnx(folder, opset, place, byte):
    path = save(folder, f"{CONVOLVED} n = BatchNormalization(c, b, b, b, v) y = Softmax<axis=1>(n)", opset)
    path.write_bytes(edited(path.read_bytes(), [(place - 150, 1, bytes([byte]))]))
    with contextlib.suppress(InputError):
        check_form(load(path))
