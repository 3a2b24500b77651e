"""The stock MetaSchedule that the benchmarks compare against."""

import sys

from tests.conftest import ROOT
from tests.device.runtime.bundles import call

SKETCHES = """
import sys
import tvm
from benchmarks import stock, stock_space
from benchmarks.layers import LAYERS

stock.load_cpu_intrinsics()
for cpu in (
    {"mtriple": "x86_64-linux-gnu", "mcpu": "haswell"},
    {"mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"},
    {"mtriple": "x86_64-linux-gnu", "mcpu": "cascadelake"},
    {"mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a57", "mattr": ["+neon"]},
):
    target = tvm.target.Target({"kind": "llvm", "num-cores": 2, **cpu})
    context = stock.ms.TuneContext(stock_space.function(LAYERS[0]), target=target, space_generator="post-order-apply")
    print(len(context.generate_design_space()))
print("tvm.s_tir.tensor_intrin.cuda" in sys.modules)
"""


def test_it_has_a_space_on_every_kind_of_host_without_the_slow_import():
    """In a process of its own, since the import is skipped for good."""
    done = call(sys.executable, "-c", SKETCHES, cwd=ROOT)
    assert done.stdout.split() == ["3", "3", "3", "3", "False"], done.stderr
