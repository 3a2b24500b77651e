"""Whether a job finds a small gain, and claims none where there is none, on this machine's real noise.

    python -m benchmarks.speed_up MODEL [--jobs 10] [--gain 1.03]

A model's bundle is timed by a job's own method against a copy of itself, and against a copy that makes some calls
twice. Then both are done again while another process takes a core in bursts.
"""

import argparse
import random
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.layers import this_machine
from benchmarks.models import BenchModel, sampled
from tests.device.runtime.bundles import graph_of, rewrite_graph
from tunefarm.core.pairs import Gain, Verdict, gain_of, verdict
from tunefarm.core.runner import Runner
from tunefarm.farm.tuning.whole_model import enough_to_decide, enough_to_report, gains

_BURST_S, _PAUSE_S = (0.05, 0.5), (0.1, 1.0)
_CALIBRATING_SAMPLES = 24


def with_repeats(bundle: Path, repeated: Collection[int]) -> Path:
    """A copy under another name, which makes these calls twice."""
    copy, graph = Path(shutil.copytree(bundle, bundle.with_name(f"copy{len(repeated)}"))), graph_of(bundle)
    calls = [call for place, call in enumerate(graph["calls"]) for _ in range(1 + (place in repeated))]
    rewrite_graph(copy, {**graph, "job": "copy", "calls": calls})
    return copy


def calls_worth(calls_ms: np.ndarray, share: float) -> list[int]:
    left_ms, chosen = share * calls_ms.sum(), []
    for place in np.argsort(-calls_ms).tolist():
        if calls_ms[place] <= left_ms:
            chosen.append(place)
            left_ms -= calls_ms[place]
    return chosen


def _take_a_core(seed: int) -> None:
    rng = random.Random(seed)
    while True:
        ends_s = time.monotonic() + rng.uniform(*_BURST_S)
        while time.monotonic() < ends_s:
            pass
        time.sleep(rng.uniform(*_PAUSE_S))


@contextmanager
def bursts() -> Iterator[None]:
    process = get_context("spawn").Process(target=_take_a_core, args=(0,), daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()


def as_a_job(runner: Runner, default: Path, tuned: Path) -> Gain | None:
    """What a job would report, or None if it would keep its defaults."""
    if verdict(gains(sampled(runner, [default, tuned], enough_to_decide))) != Verdict.WINS:
        return None
    return gain_of(gains(sampled(runner, [default, tuned], enough_to_report)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a .cfg, an .onnx or a built-in name")
    parser.add_argument("--jobs", type=int, default=10)
    parser.add_argument("--gain", type=float, default=1.03)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, this_machine() as runner:
        model = BenchModel(options.model, runner.board.device)
        bundle = model.write(model.defaults(), Path(scratch, "bundle"))
        calls_ms = np.median(runner.take_turns([bundle], model.inputs, 1000, each_call=True)[0].times_ms, axis=0)
        slower, equal = with_repeats(bundle, calls_worth(calls_ms, options.gain - 1)), with_repeats(bundle, ())
        planted = gain_of(gains(sampled(runner, [slower, bundle], lambda taken, _: len(taken) >= _CALIBRATING_SAMPLES)))
        print(f"The planted gain is {planted.ratio:.3f} ({planted.low:.3f} to {planted.high:.3f}).", flush=True)
        for load, loaded in {"quiet": nullcontext, "in bursts": bursts}.items():
            for name, default in {"A planted gain": slower, "Equal code": equal}.items():
                with loaded():
                    reports = [as_a_job(runner, default, bundle) for _ in range(options.jobs)]
                shown = [f"{one.ratio:.3f}" for one in reports if one and one.low > 1]
                print(f"{name}, {load}: a gain in {len(shown)} of {options.jobs}.", *shown, flush=True)


if __name__ == "__main__":
    main()
