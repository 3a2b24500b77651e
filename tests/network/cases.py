"""The work that the contract suite gives a board."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tunefarm.core.arrays import make
from tunefarm.core.operands import Operand, TensorType
from tunefarm.core.runner import Expected, MeasureRequest, Timing
from tunefarm.device.cc import cached_shared

MATRIX = Operand((32, 256), seed=1)
QUICK = Timing(samples=2, min_sample_ms=1.0)


def row_sums(runner, kernel, **changes):
    headers = Path(find_spec("tvm_ffi").origin).with_name("include")
    library = cached_shared(runner.board.device.cpu, [Path(__file__).with_name("kernels.c")], ["-O1", f"-I{headers}"])
    expected = Expected(make(MATRIX).sum(axis=1, dtype="float64").astype("float32").tobytes())
    request = MeasureRequest(library, kernel, (MATRIX,), (TensorType((32,)),), (expected,), QUICK, timeout_s=30.0)
    return runner.measure(replace(request, **changes))
