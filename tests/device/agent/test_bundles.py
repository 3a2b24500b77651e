from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.device.agent.rig import Counting, request
from tests.device.runtime.bundles import bundle_of_model
from tunefarm.boards.catalog.profiles import profile
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.reference import model_outputs
from tunefarm.core.arrays import TOLERANCES, make, relative_error
from tunefarm.core.errors import InputError
from tunefarm.core.operands import Operand
from tunefarm.sim import environment

INPUT = Operand((1, 300), seed=3)


def export(folder, device, seed=0):
    """A dense layer whose weights need more than one frame. Returns the model."""
    graph = Graph(seed)
    model = graph.model(graph.op("Gemm", graph.input(*INPUT.shape), graph.weight(512, 300), transB=1))
    bundle_of_model(folder, model, device)
    return model


def check_run(client, folder, model, repeat, seed=3):
    inputs = {"input0": make(replace(INPUT, seed=seed))}
    ran = client.run_bundle(folder, inputs, repeat)
    ((name, wanted),) = model_outputs(model, inputs).items()
    assert ran.outputs[name].shape == wanted.shape and relative_error(ran.outputs[name], wanted) < TOLERANCES["float32"]
    assert len(ran.samples_ms) == repeat and all(sample > 0 for sample in ran.samples_ms)


def test_a_bundle_stays_loaded_until_it_changes(agent, library, tmp_path):
    transport, folder = Counting(agent.transport()), tmp_path / "bundle"
    with closing(agent.client(transport=transport)) as client:
        model = export(folder, client.board.device)
        check_run(client, folder, model, repeat=3)
        workers, sent_bytes = agent.children, transport.sent_bytes
        check_run(client, folder, model, repeat=0, seed=4)
        assert agent.children == workers and transport.sent_bytes - sent_bytes < 2500

        assert client.measure(request(library, "crashes")).outcome == "run_error"
        check_run(client, folder, model, repeat=1)
        check_run(client, folder, export(folder, client.board.device, seed=1), repeat=1)
    assert len(list(agent.cache.glob("*/*/*/bundles/*"))) == 2


@pytest.mark.parametrize("each_call", [False, True])
def test_two_bundles_take_turns_in_a_process_that_ends_with_them(agent, client, tmp_path, each_call):
    folders, inputs = [tmp_path / "one", tmp_path / "other"], {"input0": make(INPUT)}
    models = [export(folder, client.board.device, seed) for seed, folder in enumerate(folders)]
    turns = client.take_turns(folders, inputs, 5, each_call)
    assert turns[0].times_ms.shape == turns[1].times_ms.shape == (len(turns[0].times_ms), 1)
    for one, model in zip(turns, models, strict=True):
        ((name, wanted),) = model_outputs(model, inputs).items()
        assert relative_error(one.outputs[name], wanted) < TOLERANCES["float32"] and one.times_ms.min() > 0
    assert agent.children == [] and len(client.take_turns(folders[:1], inputs, 0, each_call)) == 1


def test_what_is_wrong_with_a_bundle_or_its_inputs_is_said(client, tmp_path):
    device, inputs = client.board.device, {"input0": make(INPUT)}
    model = export(tmp_path / "good", device)
    for wrong, cause in [({}, "missing"), ({"input0": np.zeros((300, 1), "float32")}, "shape")]:
        with pytest.raises(InputError, match=cause):
            client.run_bundle(tmp_path / "good", wrong, 0)

    export(tmp_path / "cut", device)
    params = tmp_path / "cut" / "params.safetensors"
    params.write_bytes(params.read_bytes()[:-4])
    with pytest.raises(InputError, match=r"cut does not run on \S+: params.safetensors") as refusal:
        client.run_bundle(tmp_path / "cut", inputs, 0)
    assert "cache" not in str(refusal.value)

    is_arm = device.cpu.triple.startswith("aarch64")
    other = replace(device.cpu, triple="x86_64-linux-gnu", mcpu="x86-64", mattr=("+sse2",))
    export(tmp_path / "foreign", replace(device, cpu=other if is_arm else profile("jetson-nano").cpu))
    with pytest.raises(InputError, match="aarch64"):
        client.run_bundle(tmp_path / "foreign", inputs, 0)
    check_run(client, tmp_path / "good", model, repeat=1)


def test_a_gpu_bundle_of_source_is_compiled_on_the_board(start, gpu_file, tmp_path):
    agent = start(file=gpu_file, env=environment(profile("jetson-nano"), tmp_path / "sim"))
    with closing(agent.client()) as client:
        check_run(client, tmp_path / "bundle", export(tmp_path / "bundle", client.board.device), repeat=2)
