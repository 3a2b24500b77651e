"""A model on this machine, whose bundles a benchmark writes with kernels of its own choice, and times in pairs."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

from tunefarm.bundle import read_graph, read_inputs
from tunefarm.compiler.bundle import write_bundle
from tunefarm.compiler.bundle.assemble import assemble
from tunefarm.compiler.graph.merges import with_merges
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.partition import partition
from tunefarm.compiler.reference import selftest_of
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.arrays import make
from tunefarm.core.device import Device
from tunefarm.core.model import ModelSpec
from tunefarm.core.pairs import Gain, gain_of
from tunefarm.core.program import ChosenKernel
from tunefarm.core.runner import Runner
from tunefarm.core.tuning import Build, Schedule, Task
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.cores import default_builders
from tunefarm.farm.builders.local import LocalBuilders
from tunefarm.farm.tuning.pairing import Enough, Pair, Sample, enough_samples
from tunefarm.farm.tuning.whole_model import gains
from tunefarm.models import load_model


class BenchModel:
    """It takes the merges whose kernels are named in `merged`."""

    def __init__(self, source: str, device: Device, merged: Collection[str] = ()) -> None:
        self.device = device
        self._model = load_model(ModelSpec(source))
        self._network = Network(self._model.onnx)
        self.tasks, plan = with_merges(*partition(self._network, "float32"), wanted=lambda one: one.kernel in merged)
        self.plan = plan.taking({task.workload for task in self.tasks})
        self._selftest = selftest_of(self._model, self._network, "float32", ())
        self.inputs = {name: make(operand) for name, operand in self._selftest.inputs.items()}

    def build(self, candidates: Sequence[tuple[Task, Schedule]]) -> list[Build]:
        with LocalBuilders(default_builders(), 120) as builders:
            return builders.call_all([partial(calls.build_candidate, *one, self.device) for one in candidates])

    def defaults(self) -> dict[Task, Build]:
        builds = self.build([(task, space_for(task, self.device).default()) for task in self.tasks])
        return dict(zip(self.tasks, builds, strict=True))

    def places(self, task: Task) -> list[int]:
        return [place for place, call in enumerate(self.plan.calls) if call.workload == task.workload]

    def write(self, builds: Mapping[Task, Build], folder: Path) -> Path:
        packings = {task: build.code.packings for task, build in builds.items()}
        program = assemble(self._model, self._network, self.plan, packings)
        kernels = {task.kernel: ChosenKernel(one.code, task.name, "", None, None, None) for task, one in builds.items()}
        write_bundle(folder, program, kernels, self.device, job="", random_weights=True, selftest=self._selftest)
        return folder


def sampled(runner: Runner, bundles: Sequence[Path], enough: Enough) -> list[Sample]:
    """As a job samples its whole models, but of any two bundles of one model. Their outputs are not checked."""
    inputs = read_inputs(read_graph(bundles[0]), None)
    pair = Pair(bundles, inputs, model_ms=min(runner.run_bundle(bundles[0], inputs, 3).samples_ms))
    return enough_samples(enough, partial(pair.sample, runner))


def gain_text(runner: Runner, incumbent: Path, challenger: Path, samples: int) -> tuple[Gain, str]:
    gain = gain_of(gains(sampled(runner, [incumbent, challenger], lambda taken, _: len(taken) >= samples)))
    return gain, f"{gain.ratio:.3f} ({gain.low:.3f} to {gain.high:.3f})"
