"""Real full and read-only disks: small ones, in a mount namespace of the test's own."""

import json
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from benchmarks.synthetic_history import fill
from tests.cli.harness import queue_job
from tests.cli.test_deploy import put_on_board
from tests.conftest import ROOT
from tests.device.runtime.bundles import HOST, bundle_of_model, call
from tests.models.networks import load
from tunefarm.store.database import Database
from tunefarm.store.events import log_event
from tunefarm.store.jobs import find_job, list_jobs

TUNEFARM = f"{shlex.quote(sys.executable)} -m tunefarm"
OWN_MOUNTS = ("unshare", "--map-root-user", "--mount")


@pytest.fixture
def on_small_disk(here):
    (here / "disk").mkdir()
    if subprocess.run([*OWN_MOUNTS, "mount", "-t", "tmpfs", "none", "disk"], check=False).returncode:
        pytest.skip("needs mount namespaces")
    return lambda script: call(*OWN_MOUNTS, "sh", "-c", f"mount -t tmpfs -o size=1500k none disk && {script}")


@pytest.mark.parametrize("spoil", ["mount -o remount,ro disk", "cat /dev/zero >disk/fill"], ids=["read-only", "full"])
@pytest.mark.parametrize("killed", [False, True])
def test_jobs_are_read_from_a_disk_that_takes_no_file(here, on_small_disk, spoil, killed):
    with Database(here / "results", "create") as database:
        queue_job(database)
        if not killed:
            database.close()
        files = "results/jobs results/tunefarm.db" + " results/tunefarm.db-wal" * killed
        done = on_small_disk(f"cp -r {files} disk && {{ {spoil}; {TUNEFARM} status job --json --results disk; }}")
    assert json.loads(done.stdout)["state"] == "queued"


def test_a_database_of_format_1_is_read_from_a_read_only_disk(here, on_small_disk):
    with closing(sqlite3.connect(here / "tunefarm.db")) as connection:
        connection.executescript((ROOT / "tests/store/format1.sql").read_text(encoding="utf-8"))
        connection.execute("PRAGMA journal_mode = WAL")
    (here / "tmp").mkdir()
    status = f"TMPDIR=tmp {TUNEFARM} status net --json --results disk"
    done = on_small_disk(f"cp tunefarm.db disk && mount -o remount,ro disk && {status}")
    assert json.loads(done.stdout)["trials_done"] == 4 and not any((here / "tmp").iterdir())


def test_a_full_disk_spoils_no_output_and_can_be_tidied(here, on_small_disk):
    for name in ("old", "new"):
        fill(here / "results", 8, name, tasks=1)
    with Database(here / "results") as database:
        log_event(database, find_job(database, "old").id, "note", "long " * 50_000)
    commands = ["history export new -o disk/h.json", "remove old --yes --json", "prune --json"]
    on_full_disk = [
        f"cat /dev/zero >>disk/fill; {TUNEFARM} {words} --results disk/r >{words.split()[0]}" for words in commands
    ]
    done = on_small_disk(f"cp -r results disk/r; echo mine >disk/h.json; {'; '.join(on_full_disk)}; cp -r disk after")
    assert "h.json cannot be written" in done.stderr and (here / "after/h.json").read_text() == "mine\n"
    assert json.loads((here / "remove").read_text())["name"] == "old"
    shrunk = (here / "results/tunefarm.db").stat().st_size - (here / "after/r/tunefarm.db").stat().st_size
    assert json.loads((here / "prune").read_text())["freed_bytes"] == shrunk > 200_000
    with Database(here / "after/r") as database:
        assert [job.name for job in list_jobs(database)] == ["new"]


def test_a_daemon_tidies_a_full_disk_from_its_reserve(here, on_small_disk):
    fill(here / "results", 8, "old", tasks=1)
    (here / "daemon.py").write_text(
        "import os, pathlib\n"
        "from tunefarm.store import database, disks, jobs, tidying\n"
        "with database.Database(pathlib.Path('disk/r')) as opened:\n"
        "    disks.keep_reserve(opened.folder)\n"
        "    os.system('cat /dev/zero >disk/fill')\n"
        "    tidying.remove_job(opened, jobs.find_job(opened, 'old'))\n"
        "    tidying.prune(opened)\n"
        "    print(jobs.list_jobs(opened))\n"
    )
    assert on_small_disk(f"cp -r results disk/r && {shlex.quote(sys.executable)} daemon.py").stdout == "[]\n"


def test_a_full_disk_on_the_board_and_the_host_stops_no_rollback(here, on_small_disk, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(here))
    put_on_board({"a": "old"})
    new = put_on_board({"a": "new"})
    (here / "tunefarm/bundle/b").write_text("mine")
    (here / "roll.py").write_text(
        "import pathlib\n"
        "from tunefarm.device.agent.deployment import Deployment\n"
        "from tunefarm.farm.jobs.deploy import open_roster\n"
        "open_roster(pathlib.Path('disk/results'), lambda _: None).close()\n"
        f"Deployment('bundle', lambda *_: None).roll_back({new!r})\n"
    )
    roll_back = f"XDG_DATA_HOME=disk {shlex.quote(sys.executable)} roll.py"
    done = on_small_disk(f"cp -a tunefarm disk; cat /dev/zero >disk/fill; {roll_back} && cat disk/tunefarm/bundle/*")
    assert done.stdout == "oldmine"


def test_a_rewrite_that_is_cut_short_is_finished_by_the_next_command(run, here, monkeypatch):
    """A disk is said to be nearly full, and an interrupt stands in for a kill."""

    def half_copied(source, target):
        target.write(source.read(8192) if target.mode == "rb+" else source.read())
        if target.mode == "rb+":
            target.write(bytes(8192))
            raise KeyboardInterrupt

    for name in ("old", "new"):
        fill(here / "results", 8, name, tasks=1)
    with monkeypatch.context() as patch:
        patch.setattr("tunefarm.store.full_disk.free_bytes", lambda _: 100_000)
        patch.setattr("shutil.copyfileobj", half_copied)
        run("remove", "old", "--yes", status=130)
    copy = (here / "results/tunefarm.db-pending").readlink()
    assert [job["name"] for job in run("status", "--json").json] == ["new"]
    assert not copy.parent.exists()
    (here / "results/tunefarm.db-pending").symlink_to(here / "net.cfg")
    assert "tunefarm.db-pending" in run("status", status=1).err and (here / "net.cfg").exists()


def test_a_folder_on_a_network_file_system_is_only_read(run, here, monkeypatch):
    """The table of mounts is a stand-in."""
    (here / "results").mkdir()
    with closing(sqlite3.connect(here / "results/tunefarm.db")) as connection:
        connection.executescript((ROOT / "tests/store/format1.sql").read_text(encoding="utf-8"))
    before = (here / "results/tunefarm.db").read_bytes()
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint=str(here), fstype="nfs4")]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    for words in (["submit", "net.cfg", "--results", "new"], ["resume", "net"], ["prune"]):
        said = run(*words, status=2).err
        assert "nfs4" in said and "local disk" in said
    assert run("status", "net", "--json").json["trials_done"] == 4
    assert [path.read_bytes() for path in (here / "results").iterdir()] == [before] and not (here / "new").exists()


def test_a_video_that_fills_the_disk_is_an_error_and_can_be_played(here, on_small_disk):
    bundle_of_model(here / "bundle", load(here / "net.cfg"), HOST)
    writer = cv2.VideoWriter("in.avi", cv2.VideoWriter.fourcc(*"MJPG"), 12, (160, 120))
    for picture in np.random.default_rng(0).integers(0, 255, (400, 120, 160, 3), np.uint8):
        writer.write(picture)
    writer.release()
    detect = f"{TUNEFARM} detect bundle in.avi --max-boxes 1 -o disk/out.mp4"
    done = on_small_disk(f"{detect} >/dev/null; echo $?; cp disk/out.mp4 .")
    assert done.stdout == "1\n" and "the disk is full" in done.stderr
    assert cv2.VideoCapture("out.mp4").read()[0]
