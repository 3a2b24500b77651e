"""Stock MetaSchedule, as a peer: its own search, builder and RPC runner, with their default settings."""

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import meta_schedule as ms

from tests.rig.farm import Rig
from tunefarm.compiler.binary.codegen import target_for
from tunefarm.core.device import Device

_FAILED_S = 1e9
"""MetaSchedule stores a failure as a time above this, and goes on."""
_MOST_FAILED = 0.1
_INTRINSICS = "tvm.s_tir.tensor_intrin"


def skip_slow_import() -> None:
    """MetaSchedule spends up to 30 s importing tensor intrinsics, mostly CUDA's, that no float32 schedule uses."""
    sys.modules.setdefault(_INTRINSICS, module_from_spec(find_spec(_INTRINSICS)))


def load_cpu_intrinsics() -> None:
    """Its search looks these up for AVX-512 and Arm targets, even where they cannot apply."""
    skip_slow_import()
    for name in ("x86", "arm_cpu"):
        import_module(f"{_INTRINSICS}.{name}")


@relax.expr_functor.mutator
class _SpellOutLeakyRelu(relax.PyExprMutator):
    """TVM's layout conversion stops at a leaky ReLU, but passes through a maximum and a product."""

    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        if getattr(call.op, "name", "") != "relax.nn.leakyrelu":
            return call
        return relax.op.maximum(call.args[0], relax.op.multiply(call.args[0], relax.const(float(call.attrs.alpha))))


def lower(graph: bytes, layout: str) -> tvm.IRModule:
    module = from_onnx(onnx.load_from_string(graph))
    if layout == "NHWC":
        module["main"] = _SpellOutLeakyRelu().visit_expr(module["main"])
        module = relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "HWIO"]})(module)
    return relax.get_pipeline("zero")(module)


@contextmanager
def farm(folder: Path) -> Iterator[dict[str, Any]]:
    """The arguments that make MetaSchedule use a tracker and a server on loopback."""
    if not shutil.which("g++"):
        sys.exit("Stock TVM links each candidate with g++, and there is none on the PATH. Install it.")
    load_cpu_intrinsics()
    with Rig(folder / "rig") as rig:
        tracker = rig.tracker()
        rig.stock_server("stock", tracker, official=True)
        rig.wait_until_free(tracker, "stock")
        config = ms.runner.RPCConfig(*tracker.address, "stock", session_timeout_sec=30)
        yield {
            "builder": ms.builder.LocalBuilder(initializer=skip_slow_import),
            "runner": ms.runner.RPCRunner(config, max_workers=1),
            "work_dir": str(folder),
        }


def export(module: tvm.IRModule, device: Device, library: Path) -> None:
    tvm.compile(module, target_for(device)).export_library(str(library))


def tune_model(graph: bytes, layout: str, device: Device, trials: int, folder: Path) -> float:
    """Writes `folder/lib.so`, and returns the seconds of tuning."""
    module, target = lower(graph, layout), target_for(device)
    with farm(folder) as arguments:
        started = time.monotonic()
        database = ms.relax_integration.tune_relax(module, {}, target, max_trials_global=trials, seed=1, **arguments)
        tuning_s = time.monotonic() - started
    records = database.get_all_tuning_records()
    failed = sum(float(record.run_secs[0]) >= _FAILED_S for record in records)
    if failed > _MOST_FAILED * len(records):
        sys.exit(
            f"{failed} of stock's {len(records)} trials failed, so a comparison would be unfair. See {folder}/logs."
        )
    with target, database, tvm.transform.PassContext(opt_level=3):
        module = relax.transform.MetaScheduleApplyDatabase()(module)
    export(module, device, folder / "lib.so")
    return tuning_s
