"""Real full and read-only disks: small ones, in a mount namespace of the test's own."""

import json
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing

import cv2
import numpy as np
import pytest

from tests.cli.harness import queue_job
from tests.conftest import ROOT
from tests.device.runtime.bundles import HOST, bundle_of_model, call
from tests.models.networks import load
from tunefarm.store.database import Database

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
