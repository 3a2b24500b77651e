"""Trials of variants that this release no longer has."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from sqlalchemy import select, update

from tests.device.runtime.bundles import run_py
from tests.farm.conftest import Lab, tracker_address  # noqa: F401
from tests.farm.synthetic import SyntheticBoard, SyntheticFarm
from tunefarm.compiler.variants.registry import VARIANTS
from tunefarm.farm.jobs import control
from tunefarm.farm.jobs.export import export_job
from tunefarm.sim import environment
from tunefarm.sim.kernels import THIS_CPU
from tunefarm.store import jobs, schema
from tunefarm.store.database import Database

WINNERS = [("saved", "nano", 70, "gpu_gemm"), ("saved_0_2", "half-nano", 163, "gpu_winograd4")]


def won_by(folder, trial_id, code_is_kept):
    """On the simulator, none of them won."""
    Database(folder).close()
    with closing(sqlite3.connect(folder / "tunefarm.db")) as connection, connection:
        its_task = "(job_id, workload) = (SELECT job_id, workload FROM trials WHERE id = :id)"
        for statement in (
            f"UPDATE trials SET beaten = id != :id WHERE {its_task}",
            "UPDATE trials SET latency_ms = 1e-6, standing_ms = 1e-6 WHERE id = :id",
            f"UPDATE results SET best_id = :id WHERE {its_task}",
            *([] if code_is_kept else ["DELETE FROM kernels WHERE trial_id = :id"]),
        ):
            assert connection.execute(statement, {"id": trial_id}).rowcount
    return Database(folder)


def exported(database, name, bundle):
    """The variants by trial, and the warnings."""
    warnings = export_job(database, jobs.find_job(database, name), bundle)
    kernels = json.loads((bundle / "graph.json").read_text())["kernels"]
    return {kernel["trial_id"]: kernel["variant"] for kernel in kernels}, warnings


@pytest.mark.parametrize(("release", "name", "trial_id", "variant"), WINNERS)
def test_a_winner_exports_its_kept_code(request, tmp_path, release, name, trial_id, variant):
    with won_by(request.getfixturevalue(release), trial_id, code_is_kept=True) as database:
        variants, _ = exported(database, name, tmp_path / "bundle")
        device = jobs.find_job(database, name).device
    assert variants[trial_id] == variant and variant not in VARIANTS
    if device.cpu.triple == THIS_CPU.triple:
        run_py(tmp_path / "bundle", "--selftest", env=environment(replace(device, cpu=THIS_CPU), tmp_path))


@pytest.mark.parametrize(("release", "name", "trial_id", "variant"), WINNERS)
def test_a_winner_with_no_code_gives_way(request, tmp_path, release, name, trial_id, variant):
    with won_by(request.getfixturevalue(release), trial_id, code_is_kept=False) as database:
        variants, warnings = exported(database, name, tmp_path / "bundle")
    assert trial_id not in variants and None not in variants
    assert any(f"trial {trial_id} was not kept, and this release cannot build it" in one for one in warnings)


@pytest.mark.parametrize("in_use", [True, False])
def test_kept_code_gives_way_only_if_it_uses_an_unknown_layout(saved_0_2, tmp_path, in_use):
    with won_by(saved_0_2, 163, code_is_kept=True) as database:
        its_row = schema.kernels.c.trial_id == 163
        with database.writing() as connection:
            stored = connection.scalar(select(schema.kernels.c.packings).where(its_row))
            packings = {name: {**packing, "balanced": in_use} for name, packing in stored.items()}
            connection.execute(update(schema.kernels).where(its_row).values(packings=packings))
        variants, warnings = exported(database, "half-nano", tmp_path / "bundle")
    assert (163 not in variants) is in_use and None not in variants
    assert any("trial 163" in one and "takes its place" in one for one in warnings) is in_use


@pytest.mark.parametrize("code_is_kept", [True, False])
def test_its_job_resumes(saved_0_2, tracker_address, code_is_kept):  # noqa: F811
    with (
        won_by(saved_0_2, 139, code_is_kept) as database,
        closing(SyntheticFarm(tracker_address, f"deleted-{code_is_kept}")) as farm,
        closing(Lab(database, farm)) as lab,
    ):
        job = jobs.find_job(database, "nano")
        before = lab.trials(job)
        farm.add(SyntheticBoard("a", job.device))
        changes = {"key": farm.key, "tracker": str(tracker_address), "trials": len(before) + 4}
        assert lab.run(control.resume(database, job, changes)) == "done"
        after = lab.trials(job)
    assert after[: len(before)] == before and len(after) == len(before) + 4
