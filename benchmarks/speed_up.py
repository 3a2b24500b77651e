"""Whether a job's interval for its speed-up can be trusted, on this machine's real noise.

One model's bundle is timed, as a job does it, against a copy of itself, and against a copy that makes each call twice.
The true speed-ups are 1 and 2.
"""

import argparse
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path

from tunefarm.farm.fleet.drift import AdmittedBoard

from benchmarks.layers import this_machine
from tests.device.runtime.bundles import bundle_of_model, graph_of, rewrite_graph
from tunefarm.bundle import read_graph, read_inputs
from tunefarm.core.model import ModelSpec
from tunefarm.core.model_timing import timed_in_turn
from tunefarm.core.operands import Operand
from tunefarm.core.program import SelfTest
from tunefarm.farm.fleet.board_work import BoardWork
from tunefarm.farm.fleet.health import BoardHealth
from tunefarm.farm.tuning.whole_model import InTurn
from tunefarm.models import load_model


class OneBoard:
    """In place of a job's pipeline."""

    def measure(self, work: BoardWork) -> None:
        with this_machine() as runner:
            work.run(AdmittedBoard(runner, nullcontext, BoardHealth()))

    def drain(self) -> None:
        pass


def repeated(bundle: Path, times: int) -> Path:
    copy, graph = Path(shutil.copytree(bundle, bundle.with_name(f"times{times}"))), graph_of(bundle)
    rewrite_graph(copy, {**graph, "calls": graph["calls"] * times})
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a .cfg, an .onnx or a built-in name")
    parser.add_argument("--jobs", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        with this_machine() as runner:
            bundle = bundle_of_model(Path(scratch, "bundle"), load_model(ModelSpec(options.model)), runner.board.device)
            graph = read_graph(bundle)
            ran = runner.run_bundle(bundle, read_inputs(graph, None), 20)
        test = SelfTest({name: Operand(**one) for name, one in graph["selftest"]["inputs"].items()}, ran.outputs, 0)
        for true in (1, 2):
            slower, held = repeated(bundle, true), 0
            for _ in range(options.jobs):
                turns = InTurn(bundle, slower, test, min(ran.samples_ms)).run(OneBoard())
                timing = timed_in_turn(turns.tuned_ms, turns.default_ms)
                low, high = timing.speedup_range
                held += low <= true <= high
                print(f"{timing.speedup:.3f} ({low:.3f} to {high:.3f})", flush=True)
            print(f"A true speed-up of {true}: the interval held it in {held} of {options.jobs}.", flush=True)


if __name__ == "__main__":
    main()
