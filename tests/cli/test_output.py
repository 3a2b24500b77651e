"""What commands print, and the files that they write."""

import os
import shlex
import subprocess
import sys

import pytest

from benchmarks.synthetic_history import fill
from tests.cli.harness import queue_job
from tunefarm.cli.hints import carry_place, with_place
from tunefarm.cli.text import command
from tunefarm.core.records import JobState
from tunefarm.core.staging import replacing
from tunefarm.store.database import Database
from tunefarm.store.jobs import set_state


def test_hints_say_where_the_jobs_are(run, here):
    assert "`tunefarm submit --results 'my jobs'`" in run("status", "--results=my jobs").out
    with Database(here / "my jobs", "create") as database:
        set_state(database, queue_job(database).id, JobState.RUNNING)
    hint = "`tunefarm resume --results 'my jobs'`"
    assert hint in run("status", "--results", "my jobs").out
    assert hint in run("status", "job", "--json", "--results", "my jobs").json["reason"]
    assert hint in run("submit", "net.cfg", "--name", "job", "--results", "my jobs", status=2).err


@pytest.mark.parametrize("job", ["plain", "-dashed", "it's ` a -- name"])
def test_a_hint_stays_a_command(job):
    carry_place(["status", "--server", "http://lab:8190"], {"resume": {"server"}, "daemon": {"results"}})
    words = shlex.split(with_place(with_place(command("resume", job)))[1:-1])
    place = ["--server", "http://lab:8190"]
    assert words[2:] == ([*place, "--", job] if job.startswith("-") else [job, *place])
    assert with_place("`tunefarm daemon`") == "`tunefarm daemon`"
    carry_place([], {})


def test_a_librarys_error_cannot_steer_the_terminal(run, monkeypatch):
    def fail(*_):
        raise ValueError("node \x1b[2J")

    monkeypatch.setattr("tunefarm.daemon.farms.list_jobs", fail)
    assert run("status", status=1).err.endswith("ValueError: node \\x1b[2J\n")


def test_a_command_whose_reader_has_left_ends_quietly(here):
    fill(here / "results", 8, "job", tasks=1)
    reader, writer = os.pipe()
    os.close(reader)
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    words = [sys.executable, "-m", "tunefarm", "status", "--json"]
    done = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE, env=buffered, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_an_output_keeps_its_link_and_its_mode_and_is_whole(here):
    real, link = here / "real", here / "link"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to("real")
    with pytest.raises(KeyboardInterrupt), replacing(link) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert real.read_text() == "old"
    with replacing(link) as file:
        file.write(b"new")
    assert link.is_symlink() and real.read_text() == "new" and real.stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir()) == ["link", "net.cfg", "real"]


def test_an_output_can_be_a_pipe_or_a_redirection(run, here):
    fill(here / "results", 8, "job", tasks=1)
    run("history", "export", "job", "-o", "h.json")
    shared = (here / "h.json").read_bytes()
    (here / "log").write_bytes(b"earlier\n")
    with (here / "log").open("ab") as log:
        run("history", "export", "job", "-o", f"/dev/fd/{log.fileno()}")
    assert (here / "log").read_bytes() == b"earlier\n" + shared
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert run("history", "export", "job", "-o", "pipe").out == ""
        assert pipe.read() == shared
