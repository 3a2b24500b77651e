"""Does CUDA 10.2 take what tunefarm writes for a Nano, and how much of it does the screen keep off the board?

    tunefarm toolchain install 10.2
    python -m benchmarks.cuda_compile yolov3-tiny [MODEL...] [--samples 200]

NVRTC 10.2 compiles the default kernel of every task of each model, and candidates sampled at random from the first
model's convolutions. ptxas assembles the PTX for sm_53. The exit status is 1 if either refuses a kernel, or if the
screen rejects a default one.
"""

import argparse
import random
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from unittest.mock import patch

from tunefarm.boards.catalog.profiles import profile
from tunefarm.compiler.build import build_candidate
from tunefarm.compiler.cuda.routes import assemble, make_ptx
from tunefarm.compiler.cuda.screen import MAX_STACK_BYTES, resources_of, screen_spills
from tunefarm.compiler.cuda.toolchains import Toolchain, find_tools, toolchain_for
from tunefarm.compiler.graph.partition import find_tasks
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.errors import Rejected, TunefarmError
from tunefarm.core.model import ModelSpec
from tunefarm.core.tuning import Schedule, Task
from tunefarm.models import load_model

NANO = profile("jetson-nano")


@dataclass
class Tally:
    kernels: int = 0
    stack_bytes: list[int] = field(default_factory=list)
    """Of each kernel that NVRTC and ptxas both took."""
    sent_stack_bytes: list[int] = field(default_factory=list)
    """Of those that then passed the screen."""
    failures: list[str] = field(default_factory=list)


def compile_all(candidates: Iterable[tuple[Task, Schedule]], chain: Toolchain) -> Tally:
    tally = Tally()
    for task, schedule in candidates:
        tally.kernels += 1
        try:
            # With no toolkit in sight the build stops at the source, so the screen does not yet hide any kernel.
            with patch.dict("os.environ", TUNEFARM_CUDA_PATH=""):
                source = build_candidate(task, schedule, NANO).code.device.source
            _, report = assemble(chain.assembler, make_ptx(chain.compiler, source, NANO.gpu.arch), NANO.gpu.arch)
            resources = resources_of(source, report, NANO.gpu.arch)
        except Exception as error:
            tally.failures.append(f"{task.name}, {schedule}: {str(error)[:500]}")
            continue
        tally.stack_bytes.append(resources.stack_bytes)
        try:
            screen_spills(resources)
        except Rejected:
            continue
        tally.sent_stack_bytes.append(resources.stack_bytes)
    return tally


def samples(tasks: list[Task], count: int, seed: int) -> Iterable[tuple[Task, Schedule]]:
    rng, convolutions = random.Random(seed), [task for task in tasks if "conv" in task.name] or tasks
    for index in range(count):
        task = convolutions[index % len(convolutions)]
        yield task, space_for(task, NANO).sample(rng)


def show(name: str, tally: Tally) -> None:
    def spilling(sizes: list[int]) -> str:
        count = sum(size > MAX_STACK_BYTES for size in sizes)
        return f"{count} of {len(sizes)} ({count / max(len(sizes), 1):.1%})"

    print(
        f"{name}: {len(tally.stack_bytes)} of {tally.kernels} compiled; above {MAX_STACK_BYTES} bytes of stack: "
        f"{spilling(tally.stack_bytes)} before the screen, {spilling(tally.sent_stack_bytes)} after it",
        *tally.failures,
        sep="\n  ",
        flush=True,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a built-in name, or a .cfg or .onnx file")
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chain = toolchain_for(NANO.gpu, "ptx", find_tools())
    if chain is None or str(chain.compiler) != "NVRTC 10.2" or chain.assembler is None:
        raise TunefarmError("This needs NVRTC 10.2 and a ptxas for sm_53. Run `tunefarm toolchain install 10.2`.")
    print(f"{chain.compiler} and {chain.assembler}, for {NANO.label}")

    models = [load_model(ModelSpec(source)) for source in arguments.models]
    passed = True
    for model in models:
        tally = compile_all(((task, space_for(task, NANO).default()) for task in find_tasks(model)), chain)
        show(f"{model.name}, default kernels", tally)
        passed &= len(tally.sent_stack_bytes) == tally.kernels
    tally = compile_all(samples(find_tasks(models[0]), arguments.samples, arguments.seed), chain)
    show(f"{models[0].name}, sampled candidates", tally)
    return int(not passed or bool(tally.failures))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TunefarmError as error:
        sys.exit(f"error: {error}")
