"""The bound on a plan's weights. Sizes are the real ones; the boards are synthetic, and Winograd is fast on them."""

import itertools
import random
import re
from dataclasses import replace

import pytest

from tests.compiler.devices import CPUS
from tests.compiler.graphs import random_layer
from tests.device.agent.trees import NANO, write_tree
from tests.farm.synthetic import DEVICE, SyntheticBoard, SyntheticBuilders, true_ms
from tunefarm.boards.catalog.description import Facts, Probed, describe_board
from tunefarm.boards.catalog.jetsons import JETSONS
from tunefarm.boards.catalog.profiles import profile
from tunefarm.compiler.graph.examples import layer, layer_task
from tunefarm.compiler.graph.partition import find_tasks
from tunefarm.compiler.variants.registry import kernel_for
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.byte_sizes import size_text
from tunefarm.core.config import check
from tunefarm.core.errors import InputError
from tunefarm.core.settings import JobSettings
from tunefarm.core.tuning import Schedule
from tunefarm.device.shared.facts import board_facts
from tunefarm.farm.jobs import control
from tunefarm.farm.tuning.choice import choose, choose_for, default_lineup
from tunefarm.farm.tuning.kernels import KernelMaker
from tunefarm.farm.tuning.weights import WeightBound, schedule_bytes, weight_bytes
from tunefarm.store import jobs

BOUND = 800_000
"""The test network takes 0.34 MB as it is, and 1.3 MB with the larger Winograd."""


def winograd_is_fast(task, schedule):
    return true_ms(task, schedule) ** 0.1 * {"winograd2": 0.6, "winograd4": 0.3}.get(schedule.variant, 1)


def run(lab, job):
    return lab.run(job, ms=winograd_is_fast)


def kernels_of(lab, lineup, device=DEVICE):
    with SyntheticBuilders(ms=winograd_is_fast) as builders:
        return KernelMaker(lab.database, device, builders.call_all).kernels(lineup)


def selection(lab, job, bound=None):
    chosen = choose(lab.database, lab.job(job), jobs.job_tasks(lab.database, job.id), bound)
    return chosen, kernels_of(lab, chosen.lineup)


def sum_ms(kernels):
    return sum(task.calls * kernel.latency_ms for task, kernel in kernels.items())


def size(kernels):
    return sum(weight_bytes(task, kernel.code.packings) for task, kernel in kernels.items())


@pytest.mark.parametrize(
    ("text", "size_bytes"), [("300MB", 3 * 10**8), ("1.1 gb", 11 * 10**8), ("2MiB", 2 << 20), ("64k", 64_000), ("7", 7)]
)
def test_sizes_are_read_as_people_write_them(text, size_bytes):
    assert JobSettings(max_weights=text).max_weights == size_bytes
    assert JobSettings(max_weights=size_text(size_bytes + 1)).max_weights > size_bytes


@pytest.mark.parametrize("value", ["", "big", "-1MB", "0", "1 TBs", "1e99", "9" * 30, True, 1.5])
def test_what_is_no_size_is_refused(value):
    with pytest.raises(InputError, match="max_weights"):
        check(JobSettings, {"max_weights": value}, "The options")


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        (CPUS["avx2"], "float32"),
        (CPUS["neon"], "float16"),
        (profile("jetson-nano"), "float32"),
        (profile("jetson-nano"), "float16"),
        (profile("jetson-orin-nano"), "float16"),
    ],
)
def test_a_schedules_size_is_that_of_its_packings(device, precision):
    models = [
        *map(layer, ("pooled", "head", "depthwise", "dense")),
        *(random_layer(random.Random(n)) for n in range(3)),
    ]
    merges = [layer_task(name, precision) for name in ("inverted residual", "side by side")]
    for task in (*merges, *(task for model in models for task in find_tasks(model, precision))):
        for schedule in {one.variant: one for one in space_for(task, device).starters()}.values():
            packed = weight_bytes(task, kernel_for(task, schedule, device).packings)
            assert schedule_bytes(task, schedule, device) == packed, (task.name, schedule)


def test_a_job_tunes_within_its_bound_and_exports_what_it_timed(lab):
    lab.farm.add(SyntheticBoard("a"))
    job = lab.submit(side=128, trials=52, max_weights=BOUND)
    assert run(lab, job) == "done"
    chosen, kernels = selection(lab, job)
    assert chosen.as_stored and not chosen.warnings
    assert size(kernels) <= BOUND and size(kernels_of(lab, default_lineup(lab.database, lab.job(job)))) <= BOUND
    assert lab.status(job).model_ms == pytest.approx(sum_ms(kernels))


def test_a_tighter_export_takes_the_fastest_mix_of_measured_kernels(lab):
    lab.farm.add(SyntheticBoard("a"))
    job = lab.submit(side=128, trials=52)
    assert run(lab, job) == "done"
    kernels = selection(lab, job)[1]
    measured = {task: {} for task in kernels}
    for trial in lab.trials(job, ["search", "default"]):
        task = next(task for task in kernels if task.workload == trial["workload"])
        schedule = Schedule(trial["variant"], trial["knobs"], lab.job(job).revisions[trial["variant"]])
        own = schedule_bytes(task, schedule, DEVICE)
        measured[task][own] = min(measured[task].get(own, 1e9), task.calls * trial["latency_ms"])
    plans = [
        tuple(map(sum, zip(*plan, strict=True))) for plan in itertools.product(*map(dict.items, measured.values()))
    ]
    for bound in (BOUND, 500_000, 10**7):
        spare = WeightBound(list(kernels), DEVICE, bound).spare_bytes([])
        again, others = selection(lab, job, bound)
        assert sum_ms(others) == pytest.approx(min(ms for size_bytes, ms in plans if size_bytes <= spare))
        assert again.as_stored == (bound == 10**7) and size(others) <= bound


def test_a_bound_job_neither_takes_nor_harms_the_historys_larger_winners(lab):
    lab.farm.add(SyntheticBoard("a"))
    free, bound, again = (
        lab.submit(side=128, **one) for one in ({"trials": 24}, {"trials": 24, "max_weights": BOUND}, {"trials": 0})
    )
    assert [run(lab, job) for job in (free, bound, again)] == ["done"] * 3
    assert size(selection(lab, bound)[1]) <= BOUND < size(selection(lab, free)[1])
    assert lab.status(again).model_ms <= lab.status(free).model_ms < lab.status(bound).model_ms


def test_the_budget_goes_to_schedules_that_can_be_exported(lab):
    lab.farm.add(SyntheticBoard("a"))
    job = lab.submit(side=128, trials=60, max_weights="360kB")
    assert run(lab, job) == "done"
    assert [one["variant"] for one in lab.trials(job)] == ["direct"] * 60


def test_with_no_bound_given_a_plan_fits_a_quarter_of_the_memory_or_is_the_smallest(lab):
    board = lab.farm.add(SyntheticBoard("a"))
    for memory_bytes, most, words in ((4 * BOUND, BOUND, "are passed over"), (1000, 340_000, "the smallest is taken")):
        board.board = replace(board.board, device=replace(DEVICE, memory_bytes=memory_bytes))
        job = lab.submit(side=128, trials=12, history=False)
        assert run(lab, job) == "done"
        chosen, kernels = selection(lab, job)
        assert chosen.as_stored and size(kernels) <= most
        assert sum(words in note for note in lab.events(job, "note")) == 1


def test_export_takes_unverified_kernels_only_where_no_measured_ones_fit(lab):
    lab.farm.add(SyntheticBoard("a"))
    job = lab.submit(side=128, trials=0)
    assert run(lab, job) == "done"
    assert size(selection(lab, job)[1]) > BOUND
    chosen, kernels = selection(lab, job, BOUND)
    assert size(kernels) <= BOUND and not chosen.as_stored
    assert sum(kernel.trial_id is None for kernel in kernels.values()) == 1
    assert "no board has verified" in chosen.warnings[0]
    nano = profile("jetson-nano")
    other = choose_for(nano, lab.database, lab.job(job), list(kernels), BOUND)
    assert size(kernels_of(lab, other.lineup, nano)) <= BOUND


def test_a_bound_that_nothing_meets_names_the_smallest_size(lab):
    def named(error):
        return re.search(r"take ([\d.]+ kB)", str(error))[1]

    with pytest.raises(InputError, match=r"--max-weights 100\.0 kB cannot be met") as refusal:
        lab.submit(max_weights="100kB")
    assert not jobs.list_jobs(lab.database)
    lab.farm.add(SyntheticBoard("a"))
    job = lab.submit(trials=4, max_weights=named(refusal.value))
    assert run(lab, job) == "failed", "18 filters must be padded"
    with pytest.raises(InputError, match="the smallest weights for simulated"):
        control.resume(lab.database, job, {"max_weights": "100kB"})
    assert run(lab, control.resume(lab.database, job, {"max_weights": named(lab.job(job).reason)})) == "done"
    assert size(selection(lab, job)[1]) <= lab.job(job).settings.max_weights


@pytest.mark.parametrize(("meminfo", "memory_bytes"), [("MemTotal:  4059240 kB\n", 4059240 << 10), ("", 2 << 30)])
def test_a_board_that_does_not_state_its_memory_counts_as_its_smallest_module(tmp_path, meminfo, memory_bytes):
    write_tree(tmp_path, {**NANO, "proc/meminfo": meminfo})
    facts = Facts(**board_facts(tmp_path), instance="")
    device = describe_board(facts, Probed(threads=4, gpu=None), "127.0.0.1:1", "agent").device
    assert device.memory_bytes == memory_bytes and device.key == replace(device, memory_bytes=None).key


def test_a_jetsons_profile_is_bound_to_a_quarter_of_its_smallest_module():
    bounds_gib = {one.name: WeightBound([], profile(one.name), None).most_bytes / 2**30 for one in JETSONS}
    assert (bounds_gib["jetson-nano"], bounds_gib["jetson-agx-xavier"], max(bounds_gib.values())) == (0.5, 2, 16)
