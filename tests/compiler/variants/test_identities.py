"""What stored trials are found by must not move."""

import json
from dataclasses import dataclass, replace

import pytest
from pydantic import TypeAdapter

from tests.compiler.variants.pins import DEVICES, hashes, read_pins
from tunefarm.compiler.graph.definition import Definition, definition_of
from tunefarm.compiler.graph.examples import LAYERS, layer
from tunefarm.compiler.graph.partition import find_tasks
from tunefarm.compiler.loops import kernel_body
from tunefarm.compiler.variants.registry import VARIANTS, kernel_for
from tunefarm.core.operands import Packing
from tunefarm.core.tuning import Schedule
from tunefarm.store.migrations.versions.identities import packings


def current_pins(name):
    return [pin for pin in read_pins() if pin[:2] == [name, VARIANTS[name].revision]]


@pytest.mark.parametrize("name", VARIANTS)
def test_hashes_stay_and_loops_change_only_with_a_new_revision(name):
    pins = current_pins(name)
    assert pins, "pin the new revision with `python -m tests.compiler.variants.pins`"
    for pin in pins:
        workload, schedule, loops = hashes(*pin[:5])
        assert [workload, schedule] == pin[5:7], f"stored trials of {pin[2]} would be lost"
        assert loops == pin[7], f"the loops of {name} have changed for {pin[2:5]}: raise its revision"


def test_the_pins_notice_a_change_in_a_shared_helper(monkeypatch):
    pin = current_pins("gpu_staged")[0]
    finish = kernel_body.KernelBody.finish
    monkeypatch.setattr(kernel_body.KernelBody, "finish", lambda body, value, *at: finish(body, value * value, *at))
    assert hashes(*pin[:5])[2] != pin[7]


def test_a_new_field_changes_only_the_tasks_that_use_it():
    extended = dataclass(frozen=True)(
        type("Definition", (Definition,), {"__annotations__": {"sparsity": float}, "sparsity": 0.0})
    )
    (task,) = find_tasks(layer("pooled"))
    same = extended(**vars(definition_of(task)))
    assert (same.workload, same.to_json()) == (task.workload, task.definition)
    assert replace(same, sparsity=0.5).workload != task.workload


def test_the_migration_knows_how_each_first_revision_packed_its_weights():
    """No later revision has changed a layout yet."""
    added_since = (
        "pieces",
        "sample",
        "resize",
        "reduce",
        "permute",
        "scatter",
        "top",
        "head",
        "norm",
        "batched",
        "chain",
        "together",
    )
    pins = [pin for pin in read_pins() if pin[1] == 1 and pin[2] in LAYERS and "generic" not in pin[0]]
    pins = [pin for pin in pins if "stages" not in pin[4] and not pin[0].endswith(added_since)]
    for variant, _, name, device, knobs, *_ in pins:
        (task,) = find_tasks(layer(name))
        kernel = kernel_for(task, Schedule(variant, knobs, VARIANTS[variant].revision), DEVICES[device])
        migrated = json.dumps(packings(task.definition, variant, knobs))
        assert TypeAdapter(dict[str, Packing]).validate_json(migrated) == kernel.packings
    assert pins


@pytest.mark.parametrize(
    ("variant", "axes"),
    [
        ("gpu_gemm", [(1, 0, 1), (2, 1, 16), (9, 3, 1), (8, 2, 1), (16, 1, 1)]),
        ("gpu_winograd4", [(36, 3, 1), (2, 1, 16), (8, 2, 1), (16, 1, 1)]),
    ],
)
def test_the_migration_knows_how_the_deleted_variants_packed_theirs(variant, axes):
    """Each axis is a size, a source axis and a step, as those loops gave them."""
    (task,) = find_tasks(layer("pooled"))
    (packing,) = packings(task.definition, variant, {"columns": 4, "threads_across": 4}).values()
    assert [(axis["size"], axis["source_axis"], axis["step"]) for axis in packing["axes"]] == axes
