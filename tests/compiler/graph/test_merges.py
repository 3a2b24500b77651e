"""Which calls are offered as one."""

import pytest

from tests.compiler.graphs import mobile_blocks
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.merges import find_merges, with_merges
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.partition import partition
from tunefarm.compiler.graph.plan import read_plan


def cut(network, precision="float32", kept=()):
    g = Graph()
    return partition(Network(g.model(*network(g)).onnx), precision, kept)


def chains(network, **how):
    return [task.name for task in find_merges(*cut(network, **how)) if task.name.startswith("fused")]


def test_a_mobile_network_offers_its_chains_and_its_heads():
    assert [task.name for task in find_merges(*cut(mobile_blocks))] == [
        "fused 3×3 8→24→8 @12×10 +add",
        "fused 5×5/2 24→32 @12×10",
        "fused mul 32→12 @6×5",
        "conv 1×1 24→5 @12×10 and 1 more",
    ]


def test_any_choice_of_merges_runs_in_order_and_survives_being_stored():
    layers, plan = cut(mobile_blocks)
    offered = list(find_merges(layers, plan))
    for choice in range(1 << len(offered)):
        chosen = [task for at, task in enumerate(offered) if choice >> at & 1]
        tasks, merged = with_merges(layers, plan, chosen.__contains__)
        calls = read_plan(merged.to_json()).taking({task.workload for task in tasks}).calls
        written = {plan.tensor(name): at for at, call in enumerate(calls) for name in call.outputs}
        made = {name for call in plan.calls for name in call.outputs}
        assert all(plan.tensor(name) in written for call in calls for name in made.intersection(call.inputs))
        first = {name: at for at, call in enumerate(calls) for name in call.outputs}
        assert all(first.get(name, -1) < at for at, call in enumerate(calls) for name in call.inputs)
        assert sum(task.flops * task.calls for task in tasks) == sum(task.flops * task.calls for task in layers)


def separable(g, also=lambda middle: ()):
    middle = g.conv(g.conv(g.input(1, 3, 8, 8), 3, 8), 8, 8, group=8)
    return g.conv(g.conv(middle, 8, 8, (1, 1)), 8, 8), *also(middle)


@pytest.mark.parametrize("use", [lambda g, x: x, Graph.last, Graph.halve], ids=["output", "alias", "layer"])
def test_a_value_that_something_else_needs_ends_a_chain(use):
    assert chains(separable) == ["fused 3×3 8→8 @8×8"]
    assert chains(lambda g: separable(g, lambda middle: [use(g, middle)])) == []


def test_a_layer_that_adds_its_own_input_needs_that_stored():
    def network(g):
        middle = g.conv(g.image(1, 8, 8, 8), 8, 8, group=8)
        return [g.op("Add", g.conv(middle, 8, 8, (1, 1)), middle)]

    assert chains(network) == []


def test_weights_that_are_kept_in_float32_are_not_merged_with_half_ones():
    layers, plan = cut(separable, "float16")
    assert [definition_of(task).weight_format.dtype for task in find_merges(layers, plan)] == ["float16"]
    assert chains(separable, precision="float16", kept=plan.calls[1].outputs) == []
