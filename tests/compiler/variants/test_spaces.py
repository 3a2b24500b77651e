"""What the search may assume of every space."""

import math
import random
from dataclasses import replace
from itertools import product

import pytest

from tests.compiler.devices import CPUS
from tests.compiler.graphs import random_layer
from tunefarm.boards.catalog.profiles import profile
from tunefarm.compiler.graph.examples import LAYERS, Graph, layer_task
from tunefarm.compiler.graph.partition import find_tasks
from tunefarm.compiler.variants.cuda.product.tiling import Prefetch
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.tuning import Schedule
from tunefarm.target.instructions import Instruction, instructions_of

DEVICES = {**CPUS, **{name: profile(name) for name in ("jetson-nano", "jetson-xavier-nx", "jetson-thor")}}


def conv_task(channels, filters, size, kernel=3):
    g = Graph()
    return find_tasks(g.model(g.last(g.conv(g.image(1, channels, size, size), channels, filters, (kernel, kernel)))))[0]


@pytest.fixture(scope="module")
def tasks():
    drawn = [task for seed in range(40) for task in find_tasks(random_layer(random.Random(seed)))]
    return [conv_task(64, 128, 52), *map(layer_task, LAYERS), *drawn]


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
def test_every_space_keeps_the_contract(tasks, device):
    rng, length = (
        random.Random(0),
        len(space_for(tasks[0], CPUS["sse"]).features(space_for(tasks[0], CPUS["sse"]).default())),
    )
    for task in tasks:
        space = space_for(task, device)
        starters, samples = space.starters(), [space.sample(rng) for _ in range(5)]
        assert starters[0] == space.default()
        assert len({each.hash for each in starters}) == len(starters)
        assert {each.variant for each in samples} <= {each.variant for each in starters}
        for schedule in (*starters, *samples, *space.neighbours(samples[0])):
            assert space.adapt(schedule) == schedule and space.applies(schedule)
            features = space.features(schedule)
            assert len(features) == length
            assert all(map(math.isfinite, features))
        assert all(map(space.applies, space.everything()))
        for other in space.neighbours(samples[0]):
            changed = {name for name, _ in other.knobs.items() ^ samples[0].knobs.items()}
            assert other.variant != samples[0].variant or len(changed) == 1


def test_another_layers_schedule_is_adapted_and_a_foreign_variant_is_not():
    large, small = (space_for(conv_task(64, 64, size), CPUS["avx2"]) for size in (104, 13))
    adapted = small.adapt(large.default())
    assert adapted.variant == large.default().variant
    assert small.adapt(adapted) == adapted
    assert small.adapt(Schedule("gpu_staged", {"rows": 4})) is None


@pytest.mark.parametrize(
    ("cpu", "rows", "columns"), [("avx2", 6, 16), ("avx512", 6, 64), ("neon", 8, 12), ("sse", 6, 8)]
)
def test_a_cpu_space_holds_the_classic_register_tile(cpu, rows, columns):
    space = space_for(conv_task(192, 192, 24, kernel=1), CPUS[cpu])
    nearest = space.adapt(Schedule("direct", {"rows": rows, "columns": columns}))
    assert (nearest.knobs["rows"], nearest.knobs["columns"]) == (rows, columns)


@pytest.mark.parametrize("board", ["jetson-nano", "jetson-xavier-nx", "jetson-agx-orin", "jetson-thor"])
@pytest.mark.parametrize("variant", ["gpu_staged", "gpu_staged_winograd2", "gpu_staged_winograd4"])
@pytest.mark.parametrize(
    ("tile", "threads"), [((8, 8), (16, 16)), ((8, 8), (16, 8)), ((8, 8), (8, 8)), ((8, 4), (16, 8))]
)
def test_a_gpu_space_holds_the_classic_block_tiles(board, variant, tile, threads):
    """128×128, 128×64, 64×64 and 128×32, eight deep and prefetched."""
    names = ("rows", "columns", "threads_down", "threads_across", "step", "prefetch", "stages")
    by_async = Instruction.CP_ASYNC in instructions_of(profile(board).gpu)
    pipeline = (Prefetch.ASYNC, 2) if by_async else (Prefetch.REGISTERS, 1)
    wanted = Schedule(variant, dict(zip(names, (*tile, *threads, 8, *pipeline), strict=True)))
    assert wanted.knobs.items() <= space_for(conv_task(128, 256, 64), profile(board)).adapt(wanted).knobs.items()


@pytest.mark.parametrize("board", ["jetson-nano", "jetson-xavier-nx", "jetson-orin-nano"])
def test_half_weights_have_a_tiled_product_when_no_special_instruction_works(board):
    device = profile(board)
    device = replace(device, gpu=replace(device.gpu, failed=tuple(Instruction)))
    offered = {one.variant for one in space_for(layer_task("deep", "float16"), device).starters()}
    assert offered == {"gpu_direct", "gpu_staged", "gpu_staged_winograd2"}


def test_a_batched_product_of_any_size_has_a_gpu_schedule():
    for rows, depth, columns in product((1, 5, 600), repeat=3):
        g = Graph()
        (task,) = find_tasks(g.model(g.op("MatMul", g.input(2, rows, depth), g.input(2, depth, columns))))
        assert space_for(task, DEVICES["jetson-nano"]).default().variant == "gpu_batched"
