import csv
import io
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.synthetic_history import DEVICE, fill
from tunefarm.cli.text import command
from tunefarm.store.database import Database
from tunefarm.store.events import log_event
from tunefarm.store.jobs import find_job


def change(statement, *values):
    with closing(sqlite3.connect("results/tunefarm.db")) as connection, connection:
        connection.execute(statement, values)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["yolov99"], "yolov3-tiny"),
        (["missing.cfg"], "missing.cfg"),
        (["missing.toml"], "missing.toml"),
        (["net.cfg", "--trials", "-1"], "trials"),
        (["net.cfg", "--time-limit", "soon"], "90s, 10m or 2h"),
        (["net.cfg", "--hours", "night"], "22:00-07:00"),
        (["net.cfg", "--builders", "0"], "builders"),
        (["net.cfg", "--input-shape", "big"], "1x3x320x320"),
        (["net.cfg", "--key", "k", "--tracker", "lab"], "HOST:PORT"),
        (["net.cfg", "--key", "k", "--server-address", "board:1"], "give one of them"),
        (["net.cfg", "--board", "jetson-giga", "--trials", "0"], "jetson-nano"),
        (["net.cfg", "--weights", "net.cfg"], "bytes"),
        (["net.cfg", "--name", "../out"], "name"),
        (["net.cfg", "--results", "net.cfg"], "results folder"),
        (["net.cfg", "--server", "ftp://lab"], "URL"),
        (["net.cfg", "--colour"], "--colour"),
    ],
)
def test_a_bad_submission_leaves_no_job(run, arguments, message):
    refused = run("submit", *arguments, "--detach", status=2)
    assert message in refused.err
    assert not refused.out
    assert run("status", "--json").json == []
    assert not list(Path("results").glob("jobs/*"))


def test_every_option_reaches_the_job(run):
    given = {
        "key": "k", "tracker": "127.0.0.1:1", "board": "jetson-nano", "arch": "sm_53", "trials": 9,
        "trials_per_task": 8, "early_stopping": 7, "time_limit": 90, "seed": 6, "builders": 5, "priority": 4,
        "hours": "22:00-07:00", "build_timeout": 30, "run_timeout": 20, "repeats": 2, "min_sample_ms": 1.5,
        "max_weights": 9_000_000,
    }  # fmt: skip
    flags = [word for name, value in given.items() for word in (f"--{name.replace('_', '-')}", value)]
    flags += ["--no-history", "--until-converged", "--trust-stock-servers"]
    output = run("submit", "net.cfg", *flags, "--input-shape", "1x3x32x8", "--name", "n", "--detach")
    assert "No daemon is running" in output.err
    with Database(Path("results")) as database:
        job = find_job(database, "n")
    switches = {"history": False, "until_converged": True, "trust_stock_servers": True}
    unset = {"server_address": None, "precision": "float32", "max_loss": None}
    assert job.settings.model_dump() == {**given, **switches, **unset}
    assert job.model.input_shapes == {"": (1, 3, 32, 8)}
    run("pause", "n")
    run("resume", "n", "--no-trust-stock-servers", "--early-stopping", "none", "--detach")
    with Database(Path("results")) as database:
        settings = find_job(database, "n").settings
    assert (settings.trust_stock_servers, settings.early_stopping) == (False, None)


def test_pause_resume_and_cancel_work_by_name_and_by_id(run):
    run("submit", "net.cfg", "--detach", "--trials", 5, "--hours", "01:00-02:00")
    assert "already a job named net" in run("submit", "net.cfg", "--detach", "--name", "net", status=2).err
    assert "paused" in run("pause", "net").out
    resumed = run("resume", 1, "--trials", 7, "--hours", "none", "--detach", "--json").json
    assert (resumed["state"], resumed["trials_budget"]) == ("queued", 7)
    with Database(Path("results")) as database:
        assert find_job(database, 1).settings.hours is None
    assert "cancelled" in run("cancel", "net").out
    assert "nothing to pause" in run("pause", "net", status=2).err
    assert [event["kind"] for event in run("events", "--json").json] == ["queued", "paused", "queued", "cancelled"]


@pytest.mark.parametrize(("flags", "state", "device"), [([], "done", DEVICE), (["--retarget"], "queued", None)])
def test_only_retarget_frees_a_job_from_its_device(run, here, flags, state, device):
    fill(here / "results", 8, "j", tasks=1)
    assert run("resume", "j", *flags, "--detach", "--json").json["state"] == state
    with Database(Path("results")) as database:
        assert find_job(database, "j").device == device


@pytest.mark.parametrize("verb", ["status", "trials", "events", "pause", "cancel", "resume", "export -o out"])
def test_an_unknown_job_is_named_and_nothing_is_made(run, here, verb):
    refused = run(*verb.split(), "nobody", status=2)
    assert "no job 'nobody'" in refused.err
    assert not refused.out
    assert [path.name for path in here.iterdir()] == ["net.cfg"]


def test_status_and_trials_have_the_promised_fields(run, here):
    fill(here / "results", 40, "made-up", tasks=3)
    status = run("status", "made-up", "--json").json
    assert (status["state"], status["trials_done"], status["trials_budget"]) == ("done", 40, 40)
    assert status["simulated"] is True
    assert all(task["best_ms"] <= task["baseline_ms"] for task in status["tasks"])
    trials = run("trials", "made-up").json
    assert len(trials) == sum(task["trials"] for task in status["tasks"]) == 40
    assert trials[0].keys() >= {"id", "task", "schedule_hash", "outcome", "latency_ms", "board", "error"}
    assert len(run("trials", "made-up", "--all").json) == 43
    table = list(csv.DictReader(io.StringIO(run("trials", "made-up", "--format", "csv").out)))
    assert table[0].keys() == trials[0].keys()
    assert [float(row["latency_ms"] or 0) for row in table] == [trial["latency_ms"] or 0 for trial in trials]
    change("UPDATE jobs SET rank_correlation = 0.5")
    text = run("status", "made-up").out
    assert all("simulated" in line for line in text.splitlines() if " ms " in line and "more trials" not in line)
    assert "rank correlation 0.50" in text
    assert "(simulated)" in run("status").out


def test_text_from_boards_and_users_stays_text(run, here):
    job = fill(here / "results", 8, "[bold]x[/]:smile:", tasks=1)
    change("UPDATE jobs SET reason = ?", "\x1b[2J[/red]")
    change("UPDATE trials SET error = ?", "=1+1\x1b")
    change("UPDATE boards SET name = '@board'")
    with Database(here / "results") as database:
        log_event(database, job.id, "note", "one\n\x1b]0;title\x07two")
    for arguments in (["status"], ["status", job.id]):
        text = run(*arguments).out
        assert "[bold]x[/]:smile:" in text
        assert r"\x1b[2J[/red]" in text
    assert run("events").out.splitlines()[-1].endswith(r"one \x1b]0;title\x07two")
    row = next(csv.DictReader(io.StringIO(run("trials", job.id, "--format", "csv").out)))
    assert (row["error"], row["board"]) == (r"'=1+1\x1b", "'@board")


@pytest.mark.parametrize("name", ["two words; ls", "-dash"])
def test_a_suggested_command_can_be_pasted(run, name):
    run("submit", "net.cfg", "--detach", f"--name={name}")
    assert run(*shlex.split(command("status", name, "--json").strip("`"))[1:]).json["name"] == name


def test_compare_does_not_take_a_local_job_for_the_daemons(run, monkeypatch):
    run("submit", "net.cfg", "--detach")
    monkeypatch.setenv("TUNEFARM_SERVER", "http://127.0.0.1:1")
    assert "cannot work through a daemon" in run("compare", "net", status=2).err
    assert "daemon" not in run("compare", "other", "--results", "results", status=2).err


def imported_by(*words):
    command = [sys.executable, "-X", "importtime", "-m", "tunefarm", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_the_list_of_commands_loads_no_option_record():
    assert imported_by("--help") & {"typer", "pydantic"} == {"typer"}


def test_status_loads_no_heavy_library(here):
    fill(here / "results", 8, tasks=1)
    loaded = imported_by("status", "1")
    assert "sqlalchemy" in loaded
    assert not loaded & {"numpy", "onnx", "fastapi", "requests", "tvm", "pandas", "alembic", "xgboost"}
