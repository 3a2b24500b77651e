"""ONNX files as exporters write them. The right answer is ONNX Runtime's on the file itself."""

import shutil

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from tests.models.networks import check_form, load, noise, run, session
from tunefarm.core.arrays import relative_error
from tunefarm.core.errors import InputError
from tunefarm.core.model import ModelSpec
from tunefarm.models import keep_model, load_model

WEIGHTS = {"w": noise(4, 4, 3, 3), "m": noise(4, 4), "b": noise(4), "v": np.abs(noise(4))}
IMAGE = "float[1,4,6,6] x"
CONVOLVED = "c = Conv<pads=[1,1,1,1]>(x, w)"


def save(folder, body, opset=17, inputs=IMAGE, outputs="y", functions="", weights=WEIGHTS, **options):
    versions = f'<ir_version: 8, opset_import: ["" : {opset}, "mine" : 1]>'
    model = onnx.parser.parse_model(f"{versions} net ({inputs}) => ({outputs}) {{ {body} }} {functions}")
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "net.onnx", **options)
    return folder / "net.onnx"


def operators_if_equal(path, **options):
    model = load(path, **options)
    graph = check_form(model)
    inputs = {port.name: noise(*port.shape) for port in session(model.onnx).get_inputs()}
    results, wanted = run(model.onnx, inputs), run(str(path), inputs)
    assert list(results) == list(wanted)
    for stated, (name, value) in zip(graph.output, wanted.items(), strict=True):
        assert results[name].shape == value.shape == tuple(dim.dim_value for dim in stated.type.tensor_type.shape.dim)
        assert relative_error(results[name], value) < 1e-5
    return " ".join(node.op_type for node in graph.node)


def test_real_model_of_opset_9(real_models):
    assert operators_if_equal(real_models / "ultraface-slim-320.onnx").count("Conv") == 42


COLUMN = "k = Constant<value = float[4,1,1] {1, -2, 3, 0.5}>()"
AROUND = "n = Constant<value_ints=[0,0,0,1,0,0,2,3]>()"
WITHDRAWN = 'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor"'
SCALES = "s = Constant<value = float[4] {{1, 1, {0}, {0}}}>()"


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, 'y = Upsample<mode="nearest", scales=[1.0,1.0,3.0,3.0]>(x)'),
        (9, f'{SCALES.format(2)} y = Upsample<mode="linear">(x, s)'),
        (9, f'{SCALES.format(2.5)} y = Upsample<mode="nearest">(x, s)'),
        (10, f'{SCALES.format(2)} y = Resize<mode="linear">(x, s)'),
        (10, f'{SCALES.format(1.5)} y = Resize<mode="nearest">(x, s)'),
        (10, f'{SCALES.format(0.7)} y = Resize<mode="nearest">(x, s)'),
        (11, f'{SCALES.format(2)} r = Constant<value = float[0] {{}}>() y = Resize<mode="linear">(x, r, s)'),
        (11, "e = Constant<value=float[0] {}>() s = Constant<value=int64[4] {1,4,9,9}>() y = Resize(x, e, e, s)"),
        (9, "y = Softmax<axis=1>(x)"),
        (11, "y = LogSoftmax(x)"),
        (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)"),
        (9, "p = Pad<pads=[0,0,1,2,0,0,3,4], value=1.5>(x) y = Clip<min=0.0, max=6.0>(p)"),
        (9, "d, mask = Dropout<ratio=0.3>(x) y = Relu(d)"),
        (11, "p, q = Split<axis=1, split=[1,3]>(x) s = ReduceSum<axes=[1]>(q) y = Squeeze<axes=[1]>(s)"),
        (11, "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)"),
        (11, "y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[0,0,1,1], ceil_mode=1>(x)"),
        (17, "y = AveragePool<kernel_shape=[1,3], strides=[2,2], ceil_mode=1>(x)"),
        (19, "y = AveragePool<kernel_shape=[2,3], strides=[3,2], ceil_mode=1, count_include_pad=1>(x)"),
        (19, "y = MaxPool<kernel_shape=[1,2], strides=[3,3], dilations=[1,3], pads=[0,1,0,1], ceil_mode=1>(x)"),
        (19, 'y = AveragePool<kernel_shape=[1,1], strides=[2,2], auto_pad="SAME_LOWER", ceil_mode=1>(x)'),
        (17, 'y = MaxPool<kernel_shape=[3,3], dilations=[2,1], auto_pad="SAME_UPPER">(x)'),
        (17, 'y = LpPool<kernel_shape=[1,3], strides=[3,1], auto_pad="SAME_UPPER">(x)'),
        (10, 's = Constant<value = float[4] {1, 1, 0.7, 1.5}>() y = Resize<mode="nearest">(x, s)'),
        (11, f"{SCALES.format(1.5)} r = Constant<value = float[0] {{}}>() y = Resize<{WITHDRAWN}>(x, r, s)"),
        (7, f"{CONVOLVED} y = BatchNormalization<spatial=1>(c, b, b, b, v)"),
        (21, "y = Gelu(x)"),
        (8, "p = Exp(x) k = ReduceMax<axes=[0], keepdims=0>(p) y = BatchNormalization<spatial=0>(x, k, k, k, k)"),
        (18, "k = Constant<value = float[2] {2, -1}>() y = GroupNormalization<num_groups=2>(x, k, k)"),
        (17, "y = MeanVarianceNormalization(x)"),
        (17, "e = Constant<value = float[1,0,6,6] {}>() y = Concat<axis=1>(e, x, x)"),
        (17, f"t = Concat<axis=2>(x, x, x, x, x) {SCALES.format(0.7)} y = Resize(t, , s)"),
    ],
)
def test_upgrading_keeps_the_meaning(tmp_path, opset, body):
    assert operators_if_equal(save(tmp_path, body, opset))


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"{CONVOLVED} y = BatchNormalization(c, b, b, b, v)", "Conv"),
        ("c = ConvTranspose(x, w, b) y = BatchNormalization<epsilon=0.1>(c, b, b, b, v)", "ConvTranspose"),
        (
            "p = ReduceMean<axes=[2,3], keepdims=0>(x) g = Gemm(p, m, b) y = BatchNormalization(g, b, b, b, v)",
            "ReduceMean Gemm",
        ),
        (f"{CONVOLVED} n = BatchNormalization(c, b, b, b, v) y = Add(n, c)", "Conv Mul Add Add"),
        (f"{CONVOLVED} n = BatchNormalization(c, b, b, b, v) y = Conv(n, w)", "Conv Conv"),
        ("i = Identity(x) r = Relu(i) dead = NonZero(r) c = Cast<to=1>(r) y = Dropout(c)", "Relu"),
        ("t = Transpose<perm=[1,0,2,3]>(w) u = Mul(t, t) y = Conv(x, u)", "Conv"),
        (f"{CONVOLVED} {COLUMN} p = Mul(k, c) y = Add(p, k)", "Conv"),
        (f"{CONVOLVED} {COLUMN} r = Relu(c) y = Mul(r, k)", "Conv Relu Mul"),
        ("c = Conv(x, w) y = Mul(c, b)", "Conv Mul"),
        (f"{AROUND} p = Pad(x, n) y = Conv<pads=[1,0,0,1], strides=[2,2]>(p, w)", "Conv"),
        (f'{AROUND} p = Pad<mode="reflect">(x, n) y = Conv(p, w)', "Pad Conv"),
        (f"{AROUND} k = Constant<value_float=1.0>() p = Pad(x, n, k) y = Conv(p, w)", "Pad Conv"),
        ("y = Relu(a) a = Neg(x)", "Neg Relu"),
        (
            """s = Shape<end=1>(x) rest = Constant<value_ints=[-1]>() to = Concat<axis=0>(s, rest)
            r = Reshape(x, to) z = Shape(r) ones = ConstantOfShape<value = float[1] {1}>(z) y = Add(r, ones)""",
            "Reshape Add",
        ),
        (
            """n = Size(x) k = Constant<value_int=144>() same = Equal(n, k) i = Identity(x)
            y = If(same) <then_branch = t () => (p) { p = Relu(i) }, else_branch = e () => (q) { q = Neg(i) }>""",
            "Relu",
        ),
    ],
)
def test_folding(tmp_path, body, left):
    assert operators_if_equal(save(tmp_path, body)) == left


def test_several_inputs_and_outputs_keep_their_names(tmp_path):
    body = '"out:0" = Add(x, "in:1") again = Identity("out:0") same = Identity(x) fixed = Neg(b) z = Mul("in:1", fixed)'
    inputs, outputs = 'float[N,4] x, float[N,4] "in:1", float[1] unused', 'again, "out:0", same, fixed, z'
    assert operators_if_equal(save(tmp_path, body, inputs=inputs, outputs=outputs)).count("Identity") == 3


def test_weights_listed_as_inputs(tmp_path):
    path = save(tmp_path, "y = Conv(x, w)", 8, f"{IMAGE}, float[4,4,3,3] w", weights={"w": WEIGHTS["w"]})
    model = onnx.load(path)
    model.ir_version = 3
    onnx.save(model, path)
    assert operators_if_equal(path) == "Conv"
    assert [value.name for value in check_form(load(path)).input] == ["x"]


def test_nodes_may_share_a_name(tmp_path):
    model = load(save(tmp_path, "[same] r = Relu(x) [same] y = Neg(r)"))
    x = noise(1, 4, 6, 6)
    assert np.array_equal(run(model.onnx, {"x": x})["y"], -np.maximum(x, 0))


def test_local_functions_are_inlined(tmp_path):
    function = '<domain: "mine", opset_import: ["" : 17]> Block (a) => (r) { s = Sigmoid(a) r = Mul(a, s) }'
    assert operators_if_equal(save(tmp_path, "y = mine.Block(x)", functions=function)) == "Sigmoid Mul"


def test_dynamic_sizes(tmp_path):
    path = save(tmp_path, "y = Conv(x, w)", inputs="float[batch,4,height,?] x", outputs="float[1,4,99,99] y")
    assert session(load(path, input_shapes={"": (2, 4, 5, 7)}).onnx).get_outputs()[0].shape == [2, 4, 3, 5]
    for shapes, message in [
        ({}, r"\[batch, 4, height, \?\].* --input-shape x="),
        ({"x": (1, 3, 5, 5)}, "cannot be 1x3x5x5"),
        ({"x": (1, 4, 1, 1)}, "needs a larger input"),
        ({"z": (1, 4, 5, 5)}, "Its inputs are: x"),
        ({"x": (1, 4, 10**5, 10**5)}, "limit for a tensor"),
    ]:
        with pytest.raises(InputError, match=message):
            load(path, input_shapes=shapes)


LOOP = """n = Constant<value_int=3>() [repeat] y = Loop(n, , x) <body = g (int64 i, bool go, float[1,4,6,6] p) =>
    (bool on, float[1,4,6,6] q) { on = Identity(go) q = Add(p, c) }>"""


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (LOOP, r"'repeat' \(Loop\).*control flow"),
        ("[find] y = NonZero(c)", r"'find' \(NonZero\).*depends on the data"),
        ("[plugin] y = mine.EfficientNMS(c)", r"'plugin' \(EfficientNMS\).*belongs to mine"),
        ("[plugin] y = DCNv2(c)", r"'plugin' \(DCNv2\).*not a standard"),
        ("[list] y = SequenceConstruct(c)", r"'list' \(SequenceConstruct\).*fixed shape"),
    ],
)
def test_uncompilable_node_is_named_and_the_offered_cut_works(tmp_path, opset, tail, message):
    path = save(tmp_path, f"{CONVOLVED} {tail}", opset)
    with pytest.raises(InputError, match=f"{message}.* --output-names c and"):
        load(path)
    assert [value.name for value in check_form(load(path, output_names=("c",))).output] == ["c"]


def test_the_cut_before_an_nms_keeps_all_that_later_nodes_need(tmp_path):
    body = """boxes = Relu(x) t = Transpose<perm=[0,2,1]>(x) scores = Sigmoid(t) masks = Tanh(x) other = Neg(x)
        n = Constant<value_ints=[3]>() [nms] kept = NonMaxSuppression(boxes, scores, n) size = Shape(t)
        a = Gather<axis=1>(masks, kept) found = Abs(x) z = NonZero(found) y = Reshape(a, size)"""
    path, needed = save(tmp_path, body, 13, "float[1,6,4] x", "y, z, other"), "boxes,scores,masks,found,other"
    with pytest.raises(InputError, match=f"'nms' .* --output-names {needed} and"):
        load(path)
    assert len(check_form(load(path, output_names=tuple(needed.split(",")))).output) == 5


def test_external_data_is_kept_with_the_model(tmp_path):
    path = save(tmp_path / "a", "y = Conv(x, w)", save_as_external_data=True, location="net.data", size_threshold=0)
    assert operators_if_equal(path) == "Conv"
    original, kept = load(path), keep_model(ModelSpec(str(path)), tmp_path / "job")
    data = path.with_suffix(".data")
    for damage in (lambda: data.write_bytes(bytes(8)), data.unlink):
        damage()
        with pytest.raises(InputError, match=r"net\.onnx keeps weights in another file"):
            load(path)
    shutil.rmtree(path.parent)
    assert load_model(kept, base=tmp_path / "job") == original


def test_retrained_file_serves_as_weights(tmp_path):
    first = save(tmp_path / "a", "y = Conv(x, w)")
    retrained = save(tmp_path / "b", "y = Conv(x, w)", weights={"w": -WEIGHTS["w"]})
    assert load(first, weights=str(retrained)) == load(retrained) != load(first)
    with pytest.raises(InputError, match="not the same network"):
        load(first, weights=str(save(tmp_path / "c", "y = Relu(x)")))


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("y = Conv(x, w)", {"weights": {"w": WEIGHTS["w"] * np.inf}}, "infinite values .*Conv"),
        ("y = Relu(x)", {"inputs": "bfloat16[2] x"}, "float32"),
        ("y = Relu(x)", {"opset": 99}, "opset 99"),
        ("y = Relu(nowhere)", {}, "reads 'nowhere'"),
        ("y = Add(x, m)", {}, r"\(Add\) is not valid for its inputs \(float32 1x4x6x6, float32 4x4\)"),
        ("s = Constant<value_ints=[5,0]>() y = Reshape<allowzero=1>(x, s)", {}, r"\(Reshape\) is not valid"),
        ("r = Relu(x) [old] y = Pad<paddings=[0,0,0,0,0,0,0,0]>(r)", {"opset": 1}, "cannot be upgraded from opset 1"),
        ("y = Relu(a) a = Relu(y)", {}, "cycle"),
        ("s = Constant<value_ints=[99999,99999]>() z = ConstantOfShape(s) y = Add(x, z)", {}, "limit for a tensor"),
    ],
)
def test_bad_graph(tmp_path, body, options, message):
    with pytest.raises(InputError, match=rf"net\.onnx.*{message}"):
        load(save(tmp_path, body, **options))


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"<html>"])
def test_damaged_file(tmp_path, damage):
    path = save(tmp_path, "y = Conv(x, w)")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"net\.onnx is not an ONNX model, or was cut short"):
        load(path)
