"""`remove`, `prune` and `history import`, by what they leave on the disk."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.cli.harness import queue_job
from tests.conftest import ROOT
from tunefarm.farm.jobs.shared_history import SharedHistory, decode_history
from tunefarm.store.database import Database
from tunefarm.store.events import log_event
from tunefarm.store.job_folders import new_job_folder


def size(folder):
    return sum({os.stat(path).st_ino: os.stat(path).st_size for path in folder.rglob("*") if path.is_file()}.values())


@pytest.mark.parametrize("killed", [False, True], ids=["closed", "killed"])
@pytest.mark.parametrize("first", ["remove", "prune", "dry run"])
def test_the_folder_shrinks_by_what_was_said(run, here, killed, first):
    with Database(here / "made", "create") as database:
        job = queue_job(database)
        queue_job(database, "other")
        log_event(database, job.id, "note", "long " * 50_000)
        (job.folder / "reserve").write_bytes(bytes(1234))
        if not killed:
            database.close()
        results = shutil.copytree(here / "made", here / "results")

    def shrinks(*words):
        before = size(results)
        said = run(*words, "--json").json["freed_bytes"]
        assert before - size(results) == said
        return said

    if first == "dry run":
        assert run("prune", "--dry-run", "--json").json["freed_bytes"] == shrinks("prune")
    if first == "prune":
        shrinks("prune")
    assert shrinks("remove", "job", "--yes") >= 1234
    before = size(results)
    run("status")
    assert size(results) == before
    assert shrinks("prune") > 200_000


def test_only_what_tunefarm_made_is_deleted(run, here):
    jobs = here / "results/jobs"
    with Database(here / "results", "create") as database:
        job = queue_job(database)
        with new_job_folder(database, "killed", "net.cfg") as folder:
            shutil.copy("net.cfg", folder)
            assert run("prune", "--json").json["paths"] == []
            shutil.copytree(folder, here / "as-a-kill-leaves-it")
    killed = shutil.copytree(here / "as-a-kill-leaves-it", folder, dirs_exist_ok=True)
    backup = shutil.copytree(killed, jobs / "backup-20261201")
    theirs = [backup / "best.weights", job.folder / "notes.txt", job.folder / "net.weights"]
    for path in theirs:
        path.write_text("mine")
    os.utime(backup, (0, 0))
    assert str(killed / "net.cfg") in run("prune", "--dry-run").out
    assert sorted(run("remove", "job", "--yes", "--json").json["kept_paths"]) == sorted(map(str, theirs[1:]))
    assert not (job.folder / "net.cfg").exists()
    theirs.append(shutil.copy("net.cfg", job.folder / "net.cfg"))
    run("prune")
    assert all(path.exists() for path in [*theirs, backup / "net.cfg"]) and not killed.exists()


def test_an_older_database_is_kept_until_prune(run, here):
    (here / "results").mkdir()
    with closing(sqlite3.connect(here / "results/tunefarm.db")) as connection:
        connection.executescript((ROOT / "tests/store/format1.sql").read_text(encoding="utf-8"))
        before = list(connection.iterdump())
    run("status")
    kept = here / "results/tunefarm.format-1.db"
    with closing(sqlite3.connect(kept)) as connection:
        assert list(connection.iterdump()) == before
    assert run("prune", "--json").json["paths"] == [str(kept)] and not kept.exists()


def test_a_bad_shared_file_changes_nothing(run, here):
    whole = SharedHistory(model="yolov3-tiny", trials={}).encode()
    for content, cause in [(whole[:-5], "cut short"), (whole.replace(b'"format": 1', b'"format": 2'), "Upgrade")]:
        (here / "h.json").write_bytes(content)
        assert cause in run("history", "import", "h.json", status=2).err and not (here / "results").exists()


def test_a_shared_file_names_no_path_and_no_address(run, here):
    paths = dict.fromkeys(("name", "weights", "samples", "names", "model"), "../elsewhere")
    stated = {**paths, "tracker": "127.0.0.1:1", "server_address": "127.0.0.1:1", "builders": "tcp://127.0.0.1:1"}
    (here / "h.json").write_bytes(SharedHistory(model="net.cfg", job={**stated, "key": "k"}, trials={}).encode())
    assert decode_history((here / "h.json").read_bytes(), "h.json").job_fields() == {"key": "k"}
    assert "--model" in run("history", "import", "h.json", status=2).err
