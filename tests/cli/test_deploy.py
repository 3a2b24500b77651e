"""Real agents, each with a home of its own."""

import hashlib
import itertools
import os
import re
import resource
import shutil
from contextlib import closing, suppress
from functools import partial
from importlib import metadata

import numpy as np
import psutil
import pytest

from tests.device.runtime.bundles import ARM, graph_of, passing_bundle, rewrite, rewrite_graph
from tests.rig.farm import Rig, queue_of
from tests.rig.processes import eventually
from tunefarm.boards.session.connect import Place, connect
from tunefarm.boards.session.deploying import CheckedBundle, Recipient
from tunefarm.device.agent.deployment import Deployment, DeployRefused
from tunefarm.device.shared.bundle_folder import bundle_id
from tunefarm.device.shared.wire import CHUNK_BYTES


def test_the_version_is_printed(run):
    assert run("--version").out == f"tunefarm {metadata.version('tunefarm')}\n"


def test_a_fleet_is_deployed_to_completed_and_rolled_back(run, here):
    for size, name in enumerate(("one", "two", "bad"), start=2):
        passing_bundle(here / name, {"x": np.zeros(size, "float32")})
    rewrite(here / "bad", "selftest.safetensors", (here / "bad/selftest.safetensors").read_bytes()[:-4] + b"\0\0\0\x7f")
    passing_bundle(here / "arm", {"x": np.zeros(2, "float32")}, device=ARM)
    homes, rows = [here / "a", here / "b"], []
    with Rig(here / "rig") as rig:
        tracker = rig.tracker()
        agents = [rig.agent("k", tracker, env={"XDG_DATA_HOME": str(one), "TUNEFARM_CPU_ONLY": "1"}) for one in homes]

        def deploy(*words, free=2, status=0):
            rig.wait_until_free(tracker, "k", free)
            rows[:] = run("deploy", *words, "--key", "k", "--tracker", tracker.address, "--json", status=status).json
            return sorted(row["note"].partition(".")[0] for row in rows)

        def has():
            graphs = {(here / name / "graph.json").read_text(): name for name in ("one", "two")}
            return [graphs[(home / "tunefarm/bundle/graph.json").read_text()] for home in homes]

        assert deploy("one") == ["Deployed"] * 2
        assert deploy("bad", status=1) == ["Failed"] * 2 and has() == ["one", "one"]
        assert {row["selftest"] for row in rows} == {"failed"}
        if os.uname().machine != "aarch64":
            assert deploy("arm", status=1) == ["Other kind"] * 2
        agents[1].kill()
        assert deploy("two", free=1, status=1) == ["Away", "Deployed"] and has() == ["two", "one"]
        (absent,) = (row["board"] for row in rows if not row["ok"])
        assert absent in run("deploy", "--forget", "typo", "--key", "k", status=2).err
        assert deploy("two", "--forget", absent, free=1) == ["Unchanged"]
        agents[1].start()
        assert deploy("--rollback") == ["Rolled back", "Unchanged"] and has() == ["one", "one"]
        assert deploy("two") == ["Deployed"] * 2 and has() == ["two", "two"]
        assert deploy("two", "--rollback") == ["Rolled back"] * 2
        assert deploy("--rollback") == ["Unchanged"] * 2 and has() == ["one", "one"]


def test_what_may_be_wrong_is_deployed_only_by_force(run, here):
    for name, fields in [("good", {}), ("random", {"random_weights": True}), ("unsure", {})]:
        graph = graph_of(passing_bundle(here / name, {"x": np.zeros(2, "float32")})) | fields
        graph["selftest"]["caution"] = "It cannot tell." if name == "unsure" else None
        rewrite_graph(here / name, graph)
    stable = here / "board/tunefarm/bundle"
    with Rig(here / "rig") as rig:
        tracker = rig.tracker()
        rig.agent("k", tracker, env={"XDG_DATA_HOME": str(here / "board"), "TUNEFARM_CPU_ONLY": "1"})

        def deploy(*words, status=0):
            rig.wait_until_free(tracker, "k")
            return run("deploy", *words, "--key", "k", "--tracker", tracker.address, "--json", status=status)

        assert deploy("good").json[0]["selftest"] == "passed"
        working = stable.resolve()
        assert "--force" in deploy("random", status=2).err
        (row,) = deploy("unsure", status=1).json
        assert (row["ok"], row["selftest"]) == (False, "inconclusive") and "--force" in row["note"]
        assert stable.resolve() == working
        (row,) = deploy("unsure", "--force").json
        assert (row["ok"], row["selftest"]) == (True, "inconclusive") and "passed" not in row["note"]
        assert deploy("random", "--force").json[0]["ok"] and graph_of(stable)["random_weights"]


def put_on_board(files):
    """Deploys these texts, by name, with no agent. Gives the bundle's id."""
    members = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}
    with closing(Deployment("bundle", lambda *_: None)) as deployment:
        for name in deployment.offer(members, {name: len(text) for name, text in files.items()}):
            deployment.write(name, 0, files[name].encode(), last=True)
        deployment.switch("label", 0, "passed")
    return bundle_id(members)


def test_a_users_files_follow_the_stable_path(here, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(here))
    stable = here / "tunefarm/bundle"
    first = put_on_board({"run.py": "1", "sub/b": "1"})
    theirs = ["run.py~", "sub/mine.py", "clips/day/one.mp4", "compiled/mine.engine", "../notes.txt"]
    for name in theirs:
        (stable / name).parent.mkdir(parents=True, exist_ok=True)
        (stable / name).write_text(name)
    (stable / "run.py").write_text("edited")
    with (stable / "video.mp4").open("w") as recording:
        put_on_board({"run.py": "2", "sub/b": "2"})
        (here / "tunefarm/.bundle" / first / "late.txt").write_text("late.txt")
        third = put_on_board({"run.py": "3"})
        with closing(Deployment("bundle", lambda *_: None)) as deployment:
            deployment.roll_back(third)
        recording.write("video.mp4")
    for name in [*theirs, "video.mp4", "late.txt"]:
        assert (stable / name).read_text() == name
    assert (stable / "run.py").read_text() == "2" and (stable / f"run.py.from-{first}").read_text() == "edited"
    assert not (here / "tunefarm/.bundle" / first).exists()
    with pytest.raises(DeployRefused, match=r"late\.txt"):
        put_on_board({"run.py": "4", "late.txt": "the bundle's"})


def test_nothing_leaves_its_folder(run, here, monkeypatch):
    folder = passing_bundle(here / "bundle", {"x": np.zeros(2, "float32")})
    assert "--name" in run("deploy", folder, "--key", "k", "--name", "../up", status=2).err
    shutil.copy(folder / "run.py", here / "run.py")
    sums = (folder / "SHA256SUMS").read_text()
    (folder / "SHA256SUMS").write_text(sums.replace("  run.py", "  ../run.py"))
    assert "../run.py" in run("deploy", folder, "--key", "k", status=2).err
    monkeypatch.setenv("XDG_DATA_HOME", str(here / "board"))
    members = {"../../out": "0" * 64}
    with pytest.raises(ValueError, match="leaves its bundle"):
        Deployment("bundle", lambda *_: None).offer(members, {"../../out": 1})
    assert not (here / "board" / "tunefarm" / ".bundle" / bundle_id(members)).exists()


def test_a_full_disk_or_a_cut_link_leaves_the_old_bundle_and_a_cut_file_is_finished(run, here, monkeypatch):
    passing_bundle(here / "one", {"x": np.zeros(2, "float32")})
    two = passing_bundle(here / "two", {"x": np.zeros(CHUNK_BYTES // 3, "float32")})
    stable, large = here / "board/tunefarm/bundle", (two / "selftest.safetensors").read_bytes()
    with Rig(here / "rig") as rig:
        tracker = rig.tracker()
        env = {"XDG_DATA_HOME": str(here / "board"), "TUNEFARM_CPU_ONLY": "1"}
        agent = rig.agent("k", proxy=rig.proxy(tracker), relayed=True, env=env)

        def deploy(name, status=0):
            rig.wait_until_free(tracker, "k")
            (row,) = run("deploy", name, "--key", "k", "--tracker", tracker.address, "--json", status=status).json
            return row["note"]

        deploy("one")
        old, process = stable.resolve(), psutil.Process(agent.pid)
        limits = process.rlimit(resource.RLIMIT_FSIZE)
        # A limit on files' sizes stands in for a full disk.
        process.rlimit(resource.RLIMIT_FSIZE, (len(large) // 2, limits[1]))
        assert "cannot write" in deploy("two", status=1)
        assert stable.resolve() == old and [path for path in old.parent.iterdir() if path.is_dir()] == [old]
        process.rlimit(resource.RLIMIT_FSIZE, limits)

        def ask_or_cut(recipient, step, *blobs, **fields):
            if fields.get("offset"):
                agent.link.cut()
            return ask(recipient, step, *blobs, **fields)

        ask, incoming = Recipient._ask, old.with_name(CheckedBundle(two).id)
        with monkeypatch.context() as patch:
            patch.setattr(Recipient, "_ask", ask_or_cut)
            assert "Run this again" in deploy("two", status=1) and stable.resolve() == old
        (part,) = incoming.glob("*~")
        assert part.stat().st_size == CHUNK_BYTES
        arrived = sum(path.stat().st_size for path in incoming.rglob("*") if path.is_file())
        lacking = sum(len(content) for content in CheckedBundle(two).files.values()) - arrived
        sent = int(re.search(r"Sent ([\d,]+) bytes", deploy("two"))[1].replace(",", ""))
        assert 0 < sent <= lacking and stable.resolve() == incoming


def test_a_busy_board_behind_the_proxy_is_waited_for(run, here, monkeypatch):
    folder = passing_bundle(here / "one", {"x": np.zeros(2, "float32")})
    with Rig(here / "rig") as rig:
        tracker = rig.tracker()
        proxy = rig.proxy(tracker)
        for home in "ab":
            rig.agent("k", proxy=proxy, env={"XDG_DATA_HOME": str(here / home), "TUNEFARM_CPU_ONLY": "1"})
        eventually(lambda: [server.boards for server in queue_of(tracker, "k").servers] == [2], "both boards")
        deploy = partial(run, "deploy", folder, "--key", "k", "--tracker", tracker.address, "--json")
        with closing(connect(Place("k", tracker.address), lease_s=300, wait_s=30)) as busy:
            notes = sorted(row["note"] for row in deploy("--wait", 0, status=1).json)
            assert notes[0].startswith("Away. Somebody else") and notes[1].startswith("Deployed")
            monkeypatch.setattr("tunefarm.cli.deploy.say", lambda line: "Waiting" in line and busy.close())
            assert sorted(row["note"].partition(".")[0] for row in deploy().json) == ["Deployed", "Unchanged"]


def test_a_power_cut_at_any_step_leaves_a_bundle_that_is_whole_and_on_the_card(here, monkeypatch):
    """An exception at each sync in turn stands in for the cut, and a file counts only once it has been synced."""

    class PowerCut(BaseException):
        pass

    def deploy(content):
        put_on_board({"a": content.decode(), "sub/b": content.decode()})

    def sync(descriptor):
        if next(syncs) == cut_at:
            raise PowerCut
        synced.add(os.fstat(descriptor).st_ino)

    def has():
        files = [stable / "a", stable / "sub/b"]
        assert {path.stat().st_ino for path in (*files, stable, stable / "sub")} <= synced
        (content,) = {path.read_bytes() for path in files}
        return content

    monkeypatch.setattr(os, "fsync", sync)
    left = []
    for step in range(12):
        monkeypatch.setenv("XDG_DATA_HOME", str(here / str(step)))
        stable, synced, syncs, cut_at = here / f"{step}/tunefarm/bundle", set(), itertools.count(), None
        deploy(b"old")
        syncs, cut_at = itertools.count(), step
        with suppress(PowerCut):
            deploy(b"new")
        left.append(has())
        cut_at = None
        deploy(b"new")
        assert has() == b"new"
    assert (left[0], left[-1]) == (b"old", b"new")
