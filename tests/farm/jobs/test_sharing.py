"""Sharing, removing and pruning, on synthetic boards."""

import json
import subprocess
import sys
from functools import partial

import pytest

from tests.daemon.test_api import client
from tests.farm.synthetic import SyntheticBoard, planted_gain
from tunefarm.core.errors import InputError, JobConflict
from tunefarm.core.model import ModelSpec
from tunefarm.farm.jobs import control
from tunefarm.farm.jobs.shared_history import decode_history, history_of
from tunefarm.farm.jobs.submit import create_job
from tunefarm.store import tidying
from tunefarm.store.jobs import job_tasks, list_jobs
from tunefarm.store.ownership import owning


def test_a_shared_history_gives_the_winners_and_outlives_its_job(lab):
    lab.farm.add(SyntheticBoard("one"))
    first = lab.submit(trials=30)
    lab.run(first)
    data = history_of(lab.database, lab.job(first)).encode()
    shared = decode_history(json.dumps(json.loads(data, parse_int=float), indent=1).encode("utf-8-sig"), "file")
    for bad, cause in [
        (data[:-9], "cut short"),
        (data.replace(b'"revision": ', b'"revision": 1', 1), "checksum"),
        (data.replace(b'"format": 1', b'"format": 2'), "Upgrade"),
        (data.replace(b'"format": 1', b'"format": "1"'), "damaged or changed"),
    ]:
        with pytest.raises(InputError, match=cause):
            decode_history(bad, "file")
    second = imported(lab, first, shared.best(1))
    assert winners(lab, second) == winners(lab, first) and not lab.trials(second)
    assert len(lab.trials(second, ("default", "recheck"))) == len(lab.status(second).tasks)


def imported(lab, first, shared, history=False, **building):
    settings = first.settings.model_copy(update={"trials": 0, "history": history})
    job = create_job(lab.database, ModelSpec(str(lab.database.folder / "net.cfg")), settings, None, shared=shared)
    assert lab.run(job, **building) == "done"
    return job


def winners(lab, job):
    return dict(history_of(lab.database, lab.job(job), top=1).suggestions(job_tasks(lab.database, job.id)))


def test_shared_winners_stand_whatever_the_timings_unless_the_board_differs_or_one_fails(lab):
    board = lab.farm.add(SyntheticBoard("one"))
    defaults, first = lab.submit(trials=0), lab.submit(trials=20, history=False)
    lab.run(defaults)
    lab.run(first, ms=planted_gain)
    shared = history_of(lab.database, lab.job(first)).best(1)
    assert winners(lab, first) != winners(lab, defaults)

    def reversed_ms(task, schedule):
        return 8 - planted_gain(task, schedule)

    same = imported(lab, first, shared, history=True, ms=reversed_ms)
    assert winners(lab, same) == winners(lab, first) and lab.status(same).speedup is None
    assert not any("built again" in note for note in lab.events(same, "note"))
    other = imported(lab, first, shared.model_copy(update={"device_key": "another"}), ms=reversed_ms)
    assert winners(lab, other) == winners(lab, defaults)

    workload, schedule = next(
        pair for pair in winners(lab, first).items() if pair not in winners(lab, defaults).items()
    )
    board.wrong_when_flat.add(f"{workload}-{schedule.hash}")
    failed = imported(lab, first, shared, ms=planted_gain)
    assert winners(lab, failed)[workload] != schedule
    assert any("winner failed here" in note for note in lab.events(failed, "note"))

    control.resume(lab.database, same, {"priority": 2})
    lab.run(same)
    assert lab.status(same).speedup


def test_removing_keeps_what_others_rest_on_and_pruning_frees_what_it_said(lab):
    lab.farm.add(SyntheticBoard("one"))
    first, second = lab.submit(trials=30), lab.submit(trials=0)
    for job in (first, second):
        lab.run(job)
    queued = lab.submit(side=16)
    with owning(queued), pytest.raises(JobConflict, match="is running"):
        tidying.remove_job(lab.database, queued)
    tidying.remove_job(lab.database, queued)
    api = client(lab.database)
    before = lab.status(second)
    remove = partial(api.delete, f"/jobs/{first.name}", headers={"Idempotency-Key": "said-twice"})
    removed, again = remove().json(), remove().json()
    assert removed["trials_kept"] == again["trials_kept"] >= 30 and not first.folder.exists()
    assert api.delete(f"/jobs/{first.id}").status_code == 404
    said = api.post("/prune?dry_run=true").json()
    assert said["freed_bytes"] > 0 and api.post("/prune").json() == said
    assert lab.status(second) == before
    tidying.remove_job(lab.database, lab.job(second))
    with lab.database.reading() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM trials").scalar() == 0
    assert lab.submit().id > queued.id


@pytest.mark.parametrize("removed", [False, True], ids=["in its transaction", "among its files"])
def test_a_remove_that_is_killed_leaves_a_whole_database(lab, removed):
    lab.farm.add(SyntheticBoard("one"))
    job = lab.submit(trials=6)
    lab.run(job)
    before = lab.trials(job)
    program = (
        "import os, pathlib, sqlalchemy\n"
        "from tunefarm.cli.main import main\n"
        "pathlib.Path.rmdir = die = lambda *_, **__: os.kill(os.getpid(), 9)\n"
        f"strike = lambda _, __, statement, *___: {not removed} and 'DELETE FROM trials' in statement and die()\n"
        "sqlalchemy.event.listen(sqlalchemy.Engine, 'after_cursor_execute', strike)\n"
        "main()"
    )
    command = [sys.executable, "-c", program, "remove", job.name, "--yes", "--results", lab.database.folder]
    assert subprocess.run(command).returncode == -9
    assert job.folder.exists() and lab.trials(job) == ([] if removed else before)
    tidying.prune(lab.database)
    assert job.folder.exists() != removed and len(list_jobs(lab.database)) == (not removed)
