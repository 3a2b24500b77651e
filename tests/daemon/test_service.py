"""The real daemon, driven as from a laptop."""

import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.cli.harness import WEIGHTS
from tests.rig.farm import Rig, queue_of
from tests.rig.processes import alive, eventually, free_port
from tunefarm.boards.tvm_rpc.tracker import Server
from tunefarm.bundle import read_graph
from tunefarm.core.address import Address
from tunefarm.core.errors import TunefarmError
from tunefarm.daemon.client import RemoteFarm
from tunefarm.daemon.unpacking import unpack


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--token-file", "missing"], "cannot be read"),
        (["--token-file", "net.cfg"], "one line"),
        (["--port", "70000"], "port"),
        (["--host-tracker", "9190"], "HOST:PORT"),
    ],
)
def test_a_daemon_that_is_set_up_wrongly_does_not_start(run, arguments, message):
    assert message in run("daemon", *arguments, status=2).err
    assert not Path("results").exists()


def test_a_taken_port_is_named(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "port is taken" in run("daemon", "--port", taken.getsockname()[1], status=1).err


def test_a_missing_daemon_is_named(run):
    assert "No daemon answers" in run("status", "--server", f"127.0.0.1:{free_port()}", status=1).err


def test_what_is_no_daemon_is_named(run, hook):
    assert "not a tunefarm daemon" in run("status", "--server", hook.url, status=1).err


def test_a_hosted_proxy_lists_its_boards_with_the_hosted_tracker(here):
    tracker, proxy = (SimpleNamespace(address=Address("127.0.0.1", free_port())) for _ in range(2))
    hosting = ["--host-tracker", tracker.address, "--host-proxy", proxy.address]
    with Rig(here / "rig") as rig:
        rig.process("daemon", [sys.executable, "-m", "tunefarm", "daemon", "--port", 0, "--results", here, *hosting])
        rig.agent("nat", proxy=proxy)
        rig.wait_until_free(tracker, "nat")
        assert queue_of(tracker, "nat").servers == (Server(proxy.address, proxied=True),)


def job_process(daemon):
    for process in alive(daemon.family()):
        with suppress(psutil.Error):
            if process.name() != "bash" and "tunefarm.daemon.job_process" in process.cmdline():
                return process
    return None


def test_a_laptops_job_outlasts_its_process_and_the_daemon(run, here, hook, monkeypatch):
    port, tracker = free_port(), SimpleNamespace(address=Address("127.0.0.1", free_port()))
    Path("net.weights").write_bytes(WEIGHTS)
    Path("token").write_text("the-team's-token\n")
    Path("lab.toml").write_text(
        f'results = "lab"\ntracker = "{tracker.address}"\n[job]\nbuilders = 1\n[[webhooks]]\nurl = "{hook.url}"\n'
        f'[daemon]\nport = {port}\ntoken_file = "token"\nhost_tracker = "{tracker.address}"\n'
    )
    monkeypatch.setenv("TUNEFARM_SERVER", f"http://127.0.0.1:{port}")
    with Rig(here / "rig") as rig, monkeypatch.context() as laptop:
        laptop.setenv("TUNEFARM_TOKEN", "the-team's-token")
        command = [sys.executable, "-m", "tunefarm", "daemon"]
        daemon = rig.process("daemon", command, env={"TUNEFARM_CONFIG": str(here / "lab.toml")})
        eventually(lambda: queue_of(tracker, "k"), rig.logs)
        assert "already running" in run("daemon", "--results", "lab", "--port", 0, status=1).err
        with monkeypatch.context() as stranger:
            stranger.setenv("TUNEFARM_TOKEN", "another-token")
            assert "token is missing or wrong" in run("status", status=2).err

        rig.agent("k", tracker)
        run("submit", "net.cfg", "--name", "a job?", "--key", "k", "--trials", 9999, "--detach")
        first = eventually(lambda: job_process(daemon), rig.logs)
        first.kill()
        eventually(lambda: job_process(daemon) not in (None, first), rig.logs)
        family = daemon.family()
        os.kill(daemon.pid, signal.SIGKILL)
        eventually(lambda: not alive(family), "the daemon's processes to end with it")
        daemon.start()
        eventually(lambda: queue_of(tracker, "k"), rig.logs)
        with RemoteFarm(f"127.0.0.1:{port}") as farm:
            eventually(lambda: farm.status("a job?").trials_done, rig.logs, 240)

        run("pause", "a job?")
        eventually(lambda: not job_process(daemon), rig.logs)
        before = run("trials", "a job?").json
        done = run("resume", "a job?", "--trials", len(before) + 1, "--json").json
        assert (done["state"], done["trials_done"]) == ("done", len(before) + 1)
        assert run("trials", "a job?").json[:-1] == before
        for verb in (["status", "--json"], ["trials", 1, "--all"], ["trials", 1, "--format", "csv"]):
            assert run(*verb).out == run(*verb, "--results", "lab").out
        assert "signal 9" in run("events").out
        assert eventually(lambda: hook.bodies, rig.logs)[0]["event"] == "done"

        assert run("export", "a job?", "-o", "out", "--archive", "--json").json["verified"]
        assert read_graph("out")["random_weights"] is False
        assert "cannot be met" in run("export", "a job?", "-o", "small", "--max-weights", "1kB", status=2).err
        with pytest.raises(TunefarmError, match="arrived damaged"):
            unpack(Path("out.tar.gz").read_bytes()[:-2000], here / "cut")
        eventually(lambda: not list(Path("lab/.transfers").iterdir()), "the transfers to be cleared away")

        family = daemon.family()
        os.kill(daemon.pid, signal.SIGTERM)
        eventually(lambda: not alive(family), rig.logs)
        assert daemon.log.splitlines()[-1].startswith("Stopped.")
        assert "Traceback" not in daemon.log
