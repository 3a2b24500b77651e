"""The work that the contract suite gives a board."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tunefarm.core.arrays import TOLERANCES, make, relative_error
from tunefarm.core.operands import Operand, TensorType
from tunefarm.core.runner import Expected, MeasureRequest, Timing
from tunefarm.target.cross_compiler import cached_shared

MATRIX = Operand((32, 256), seed=1)
QUICK = Timing(samples=2, min_sample_ms=1.0)


def row_sums(runner, kernel, **changes):
    headers = Path(find_spec("tvm_ffi").origin).with_name("include")
    library = cached_shared(runner.board.device.cpu, [Path(__file__).with_name("kernels.c")], ["-O1", f"-I{headers}"])
    expected = Expected(make(MATRIX).sum(axis=1, dtype="float64").astype("float32").tobytes())
    request = MeasureRequest(
        library, kernel, (MATRIX,), (TensorType((32,)),), (expected,), QUICK, 30.0, TOLERANCES["float32"]
    )
    return runner.measure(replace(request, **changes))


def check_bundle(runner, bundles):
    """A convolution whose weights, input and output each need more than one frame."""
    from tests.device.runtime.bundles import bundle_of_model
    from tunefarm.compiler.graph.examples import Graph
    from tunefarm.compiler.reference import model_outputs

    graph, shape = Graph(0), (1, 384, 20, 20)
    model = graph.model(graph.op("Conv", graph.input(*shape), graph.weight(384, 384, 1, 1), kernel_shape=[1, 1]))
    folder = bundles / runner.board.device.key
    if not folder.exists():
        bundle_of_model(folder, model, runner.board.device)
    for seed, repeat in ((1, 2), (2, 0)):
        inputs = {"input0": make(Operand(shape, seed))}
        ran = runner.run_bundle(folder, inputs, repeat)
        ((name, wanted),) = model_outputs(model, inputs).items()
        assert relative_error(ran.outputs[name], wanted) < TOLERANCES["float32"]
        assert len(ran.samples_ms) == repeat
