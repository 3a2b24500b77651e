"""A file from ONNX Runtime's quantiser, from submit to a bundle's answer."""

from tests.compiler.int8.qdq_files import inputs_of, loaded, quantised_by_onnx_runtime
from tunefarm import Bundle
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.reference import model_outputs
from tunefarm.core.arrays import relative_error


def trained(folder, seed):
    g = Graph(seed)
    x = g.op("Relu", g.conv(g.input(1, 64, 6, 6), 64, 64))
    folder.mkdir()
    return quantised_by_onnx_runtime(g.model(x), folder, activation_type="QUInt8", per_channel=True)


def assert_answers_as(path, folder):
    model = loaded(path)
    feeds = inputs_of(model)
    with Bundle(folder) as bundle:
        (ours,) = bundle.run(feeds).values()
    (right,) = model_outputs(model, feeds).values()
    assert relative_error(ours, right) < 0.006


def test_a_quantised_file_needs_no_flag_keeps_its_weights_as_bytes_and_can_be_retrained(run, here, few_turns):
    first, second = trained(here / "first", 0), trained(here / "second", 1)
    submitted = run("submit", first, "--name", "qdq", "--trials", 0)
    assert "int8 kernels run 1 of its 1 layers" in submitted.out + submitted.err
    run("export", "qdq", "-o", "bundle")
    assert_answers_as(first, here / "bundle")
    assert (here / "bundle/params.safetensors").stat().st_size < 1.2 * 64 * 64 * 9
    run("export", "qdq", "-o", "retrained", "--weights", second)
    assert_answers_as(second, here / "retrained")
