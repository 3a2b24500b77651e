"""`remove`, `prune` and `history import`, by what they leave on the disk."""

import os
import shutil

import pytest

from tests.cli.harness import queue_job
from tunefarm.farm.jobs.shared_history import SharedHistory, decode_history
from tunefarm.store.database import Database
from tunefarm.store.events import log_event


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
