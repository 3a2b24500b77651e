import sqlite3
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tunefarm.core.device import Cpu, Device, Gpu
from tunefarm.core.errors import InputError, StoreUnavailable, UnknownJob
from tunefarm.core.model import ModelSpec
from tunefarm.core.operands import PackedAxis, Packing
from tunefarm.core.records import JobState, Standing, Trial, TrialKind
from tunefarm.core.runner import Board, Sensors
from tunefarm.core.settings import JobSettings
from tunefarm.core.tuning import DeviceCode, KernelCode, Outcome, Resources, Schedule, Task
from tunefarm.farm.tuning.restore import restore
from tunefarm.store import events, jobs, schema, standings, trials
from tunefarm.store.database import Database
from tunefarm.store.devices import note_board
from tunefarm.store.kernels import kept_code
from tunefarm.store.status import job_status

DEVICE = Device("board", Cpu("aarch64-linux-gnu", "cortex-a57", 4, "2.27", ("+neon",)), Gpu("sm_53", 1, "10.2", "ptx"))
TASK = Task("w", "conv", 2, 1000, "{}")


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path, "create") as database:
        yield database


def add_job(database, name="job"):
    spec = ModelSpec("m.onnx", input_shapes={"x": (1, 2)}, output_names=("y",))
    return jobs.add_job(database, name, name, spec, JobSettings(trials=8), [TASK], device=DEVICE)


def add_trial(database, job, number, latency_ms, kind=TrialKind.SEARCH, **more):
    trial = Trial(job.id, "w", kind, Schedule("v", {"n": number}), Outcome.OK, latency_ms=latency_ms, **more)
    if kind == TrialKind.DEFAULT:
        jobs.set_defaults(database, job.id, {"w": trial.schedule})
    return trials.add_trial(database, trial, DEVICE)


def test_the_migrations_give_todays_schema(database):
    with database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


def test_what_is_stored_comes_back_whole(database):
    job = add_job(database, 'it\'s; 100% "odd"')
    assert jobs.find_job(database, job.name) == jobs.find_job(database, job.id) == job
    assert (job.device, job.model.input_shapes, jobs.job_tasks(database, job.id)) == (DEVICE, {"x": (1, 2)}, [TASK])
    details = {
        "samples_ms": (1.0, 2.0),
        "trace": "[1]",
        "phases_s": {"build": 0.5},
        "sensors": Sensors(temp_c=40.5),
        "resources": Resources(32, 0, 1024, 128, 0.5),
    }
    packing = Packing((2, 3), (PackedAxis(4, 1, 1),), ((0.5, 1.0, 0.0),))
    code = KernelCode("k", b"\0host", DeviceCode("ptx", b"ptx", "source", b"table"), packings={"x1": packing})
    stored = Trial(job.id, "w", TrialKind.SEARCH, Schedule("v", {"n": 1}, 3), Outcome.OK, **details)
    trial_id = trials.add_trial(database, stored, DEVICE, code)
    with database.reading() as connection:
        row = connection.execute(schema.trials.select()).one()
    assert (row.samples_ms, zlib.decompress(row.trace), row.phases_s) == ([1.0, 2.0], b"[1]", {"build": 0.5})
    assert (Sensors(**row.sensors), Resources(**row.resources)) == (stored.sensors, stored.resources)
    assert (Schedule(row.variant, row.knobs, row.revision), kept_code(database, trial_id)) == (stored.schedule, code)


def test_status_weighs_tasks_and_reports_the_last_quarter(database):
    job = add_job(database)
    add_trial(database, job, -1, 10.0, TrialKind.DEFAULT)
    for number, latency_ms in enumerate([9, 12, 8, 11, 9, 10, 6, 7]):
        add_trial(database, job, number, latency_ms)
    status = job_status(database, job)
    assert (status.trials_done, status.baseline_ms, status.latency_ms, status.recent_gain) == (8, 20, 12, 0.25)


def add_job_with(database, name, default_ms, latencies_ms):
    """Gives the job, and its trials' ids with the default's first."""
    job = add_job(database, name)
    ids = [add_trial(database, job, -1, default_ms, TrialKind.DEFAULT)]
    return job, ids + [add_trial(database, job, ids[0] + place, ms) for place, ms in enumerate(latencies_ms)]


def contest(database, job, winner_id, latency_ms, losers):
    note_board(database, job.id, "key", Board("board", "left", "127.0.0.1:9090", "agent", DEVICE, False), "idle")
    winner = Standing(winner_id, Schedule("v", {}), latency_ms, None)
    standings.record_contest(database, job, winner, losers, dict.fromkeys([winner_id, *losers], (1.0,)), "board")


def test_another_jobs_later_finds_are_not_this_ones_recent_gain(database):
    job, _ = add_job_with(database, "first", 10.0, [9, 9, 9, 8])
    assert job_status(database, job).recent_gain == pytest.approx(1 / 9)
    add_job_with(database, "second", 10.0, [4])
    status = job_status(database, job)
    assert (status.latency_ms, status.recent_gain) == (8, 0)


def test_only_a_clear_win_leads_and_the_model_has_the_last_word(database):
    job, (default, *_) = add_job_with(database, "job", 10.0, [])
    tied = [add_trial(database, job, number, 9.0, beaten=True) for number in range(100, 103)]
    assert job_status(database, job).latency_ms == 20
    leader = add_trial(database, job, 103, 9.5)
    assert job_status(database, job).recent_gain == pytest.approx(0.05)
    contest(database, job, default, 10.0, [tied[0], leader])
    assert (job_status(database, job).latency_ms, job_status(database, job).recent_gain) == (20, 0)
    with database.reading() as connection:
        assert [one.trial_id for one in standings.model_winners(connection, job, "w")] == [default]
        assert [one.trial_id for one in standings.untested_in_model(connection, job, "w", 11)] == tied[1:]


def test_a_default_that_was_timed_on_a_busy_board_promises_no_gain(database):
    add_job_with(database, "first", 10.0, [8])
    second, _ = add_job_with(database, "on a busy board", 30.0, [])
    status = job_status(database, second)
    assert (status.baseline_ms, status.latency_ms) == (20, 16)
    alone = replace(second, settings=JobSettings(trials=8, history=False))
    assert job_status(database, alone).baseline_ms == 60


def test_only_those_that_took_part_can_lose(database):
    job, (default, leader, unbuilt) = add_job_with(database, "job", 3.0, [1.9, 1.95])
    _, (_, meanwhile) = add_job_with(database, "other", 3.0, [1.0])
    contest(database, job, leader, 2.0, [default])
    with database.reading() as connection:
        assert [one.trial_id for one in standings.leaders(connection, job, "w", 3)] == [meanwhile, unbuilt, leader]


def test_the_least_of_several_timings_of_one_code_is_no_gain(database):
    job, _ = add_job_with(database, "slow", 10.0, [])
    add_job_with(database, "lucky", 5.6, [])
    status = job_status(database, job)
    assert status.baseline_ms == status.latency_ms


def test_a_task_that_stops_again_after_a_resume_is_logged_once(database):
    job = add_job(database)
    for reason in ("no gain", "no gain", "exhausted"):
        jobs.stop_task(database, job.id, TASK, reason)
        with database.writing() as connection:
            connection.execute(schema.tasks.update().values(stopped=None))
    stops = [event.message for event in events.list_events(database) if event.kind == "task_stopped"]
    assert stops == ["conv: no gain", "conv: exhausted"]


def test_a_running_job_with_no_process_shows_as_queued(database):
    job = add_job(database)
    jobs.set_state(database, job.id, JobState.RUNNING)
    assert job_status(database, jobs.find_job(database, job.id)).state == "queued"


def test_a_pause_outlasts_the_drivers_next_change_of_state(database):
    job = add_job(database)
    assert jobs.set_state(database, job.id, JobState.PAUSED)
    assert not jobs.set_state(database, job.id, JobState.WAITING, "no board")
    assert jobs.job_state(database, job.id) == "paused"


def test_a_missing_database_reads_as_empty_and_is_not_made(tmp_path):
    with Database(tmp_path / "nowhere", "read") as database, pytest.raises(UnknownJob, match="no jobs"):
        jobs.find_job(database, "y3")
    assert not (tmp_path / "nowhere").exists()


def test_many_may_create_it_at_once(tmp_path):
    def submit(name):
        with Database(tmp_path, "create") as database:
            return add_job(database, name).id

    with ThreadPoolExecutor(6) as threads:
        assert sorted(threads.map(submit, "abcdef")) == [1, 2, 3, 4, 5, 6]


def test_creating_it_waits_a_while_for_another_writer(tmp_path, monkeypatch):
    with closing(sqlite3.connect(tmp_path / "tunefarm.db", isolation_level=None, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailable, match="locked by another program"):
            patch.setattr("tunefarm.store.database.BUSY_TIMEOUT_S", 0.05)
            Database(tmp_path, "create")
        threading.Timer(0.3, other.rollback).start()
        with Database(tmp_path, "create") as database:
            assert add_job(database, "a").id == 1


@pytest.mark.parametrize("mode", ["read", "create"])
@pytest.mark.parametrize("kind", ["text", "foreign", "newer"])
def test_a_database_that_is_not_ours_is_refused_untouched(tmp_path, kind, mode):
    path = tmp_path / "tunefarm.db"
    if kind == "text":
        path.write_text("not a database " * 100)
    else:
        if kind == "newer":
            Database(tmp_path, "create").close()
        statement = "UPDATE alembic_version SET version_num = '99'" if kind == "newer" else "CREATE TABLE jobs (a)"
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute(statement)
    before = path.read_bytes()
    with pytest.raises(InputError, match="newer release" if kind == "newer" else "not a tunefarm database"):
        Database(tmp_path, mode)
    assert path.read_bytes() == before


def test_a_full_database_names_the_cause_and_stays_whole(database):
    job = add_job(database)
    with pytest.raises(StoreUnavailable, match="disk is full"), database.writing() as connection:
        connection.exec_driver_sql("PRAGMA max_page_count = 1")
        connection.exec_driver_sql("UPDATE jobs SET reason = hex(zeroblob(1000000))")
    assert jobs.find_job(database, job.id) == job


@pytest.mark.parametrize("dump", sorted(Path(__file__).parent.glob("format*.sql")), ids=lambda path: path.stem)
def test_a_database_of_each_released_format_opens_and_its_search_goes_on(tmp_path, dump):
    with closing(sqlite3.connect(tmp_path / "tunefarm.db")) as connection:
        connection.executescript(dump.read_text(encoding="utf-8"))
    with Database(tmp_path) as database:
        job = jobs.find_job(database, "net")
        status = job_status(database, job)
        assert (status.state, status.trials_done, len(status.tasks)) == ("done", 4, 4)
        search = restore(database, replace(job, trials_budget=6))
    assert len(search.propose(10)) == 2
