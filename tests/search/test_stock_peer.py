"""The stock MetaSchedule that the benchmarks compare against."""

import sys

from tests.conftest import ROOT
from tests.device.runtime.bundles import call

SKETCHES = """
import sys
import tvm
from benchmarks import stock
from tvm import te, topi

image, weights = te.placeholder((1, 26, 26, 128)), te.placeholder((3, 3, 128, 256))
layer = te.create_prim_func([image, weights, topi.nn.relu(topi.nn.conv2d_nhwc(image, weights, 1, 1, 1))])
stock.load_cpu_intrinsics()
for cpu in (
    {"mtriple": "x86_64-linux-gnu", "mcpu": "haswell"},
    {"mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"},
    {"mtriple": "x86_64-linux-gnu", "mcpu": "cascadelake"},
    {"mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a57", "mattr": ["+neon"]},
):
    target = tvm.target.Target({"kind": "llvm", "num-cores": 2, **cpu})
    context = stock.ms.TuneContext(layer, target=target, space_generator="post-order-apply")
    print(len(context.generate_design_space()))
print("tvm.s_tir.tensor_intrin.cuda" in sys.modules)
"""


def test_it_has_a_space_on_every_kind_of_host_without_the_slow_import():
    """In a process of its own, since the import is skipped for good."""
    done = call(sys.executable, "-c", SKETCHES, cwd=ROOT)
    assert done.stdout.split() == ["3", "3", "3", "3", "False"], done.stderr
