"""The file that `tunefarm agent` writes, and the token that its keys come from."""

import ast
import runpy
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.device.agent.trees import write_tree
from tunefarm.boards.agent_file import agent_source
from tunefarm.boards.session.keys import with_keys
from tunefarm.boards.session.token import load_token, token_path
from tunefarm.cli import agent as agent_command
from tunefarm.core.errors import InputError
from tunefarm.device.agent.main import systemd_unit
from tunefarm.device.shared.settings import Settings, listen_host


def test_the_files_modules_need_only_the_standard_library_and_one_another(agent_file):
    known = set(sys.stdlib_module_names)
    for name, text in runpy.run_path(str(agent_file))["MODULES"].items():
        assert text == Path(find_spec(name).origin).read_text()
        for node in ast.walk(ast.parse(text, feature_version=(3, 6))):
            if isinstance(node, ast.Import):
                assert {alias.name for alias in node.names} <= known
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + node.module, name.rpartition(".")[0])
                assert {source, source.partition(".")[0]} & known
        known.add(name)
    assert "tunefarm.device.agent.main" in known


def test_the_written_file_serves_under_python_36(cli, start, python36, tmp_path, free_port):
    file, port = tmp_path / "agent.py", free_port()
    said = cli("agent", "--key", "it's\\\"", "--no-tracker", "--port", port, "--cpu-only", "-o", file).stdout
    assert file.stat().st_mode & 0o777 == 0o600
    assert f"--server-address 127.0.0.1:{port}" in said and load_token() not in said + file.read_text()
    file.chmod(0o644)
    agent = start(file=file, python=python36)
    with closing(agent.client(transport=agent.transport(token=load_token()))) as client:
        assert client.board.address == f"127.0.0.1:{port}"
    assert file.stat().st_mode & 0o777 == 0o600
    second = start(file=file, python=python36)
    assert second.process.wait(20) == 2 and f"Cannot listen on 127.0.0.1:{port}" in second.log
    (worker,) = agent.children
    agent.process.terminate()
    assert agent.process.wait(20) == 0 and not worker.is_running()


@pytest.mark.parametrize(
    ("stated", "written"), [({}, "192.0.2.7:9190"), ({"TVM_TRACKER_PORT": "9300"}, "192.0.2.7:9300")]
)
def test_with_no_tracker_given_the_file_names_this_host(tmp_path, monkeypatch, capsys, stated, written):
    hosts = {"lo": "127.0.0.1", "docker0": "198.51.100.1", "lan": "192.0.2.7"}
    entries = {name: [SimpleNamespace(family=socket.AF_INET, address=host)] for name, host in hosts.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(hosts, SimpleNamespace(isup=True)))
    for name, value in stated.items():
        monkeypatch.setenv(name, value)
    agent_command.agent("jetbot", tmp_path / "agent.py")
    assert runpy.run_path(str(tmp_path / "agent.py"))["WRITTEN"]["tracker"] == written
    assert f"tunefarm tracker --host 0.0.0.0 --port {written[-4:]}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key": "two words"}, "cannot be a key"),
        ({"tracker": "nano"}, "not an address"),
        ({"port": 70000}, "not a port"),
        ({"proxy": "127.0.0.1:1"}, "only one of"),
        ({"tracker": None, "proxy": "127.0.0.1:1", "port": 9090}, "does not listen"),
        ({"output": "notes.txt"}, "not a tunefarm agent"),
        ({"output": "missing/agent.py"}, "cannot be written"),
    ],
)
def test_bad_options_write_nothing(tmp_path, options, cause):
    (tmp_path / "notes.txt").write_text("mine")
    arguments = {"key": "k", "tracker": "127.0.0.1:9190", **options, "output": tmp_path / options.get("output", "a.py")}
    with pytest.raises(InputError, match=cause):
        agent_command.agent(**arguments)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "mine")]


@pytest.mark.parametrize(
    ("settings", "host"),
    [
        (Settings(), "127.0.0.1"),
        (Settings(tracker="localhost:9190"), "127.0.0.1"),
        (Settings(tracker="[::1]:9190"), "::1"),
        (Settings(tracker="192.0.2.1:9190"), "0.0.0.0"),
        (Settings(tracker="192.0.2.1:9190", host="192.0.2.9"), "192.0.2.9"),
    ],
)
def test_other_machines_can_reach_the_agent_only_when_they_must(settings, host):
    assert listen_host(settings) == host


def test_the_systemd_unit_repeats_the_command(agent_file, python36, tmp_path):
    command = [str(python36), str(agent_file), "--key", "k", "--systemd"]
    unit = subprocess.run(command, capture_output=True, text=True, check=True, env={"SUDO_USER": "jetbot"}).stdout
    assert f'\nUser=jetbot\nExecStart="{python36}" "{agent_file}" "--key" "k"\nRestart=always\n' in unit
    assert 'ExecStart="/my \\"100%%\\"/$$a"\n' in systemd_unit(['/my "100%"/$a'], "jetbot")


def test_nvrtc_is_put_on_the_loaders_path(start, tmp_path):
    root = write_tree(tmp_path / "root", {"usr/local/cuda/lib64/libnvrtc-builtins.so": ""})
    file = tmp_path / "agent.py"
    file.write_text(agent_source(with_keys(Settings("k"), "token")))
    agent = start(file=file, env={"TUNEFARM_SYSROOT": str(root), "LD_LIBRARY_PATH": "/mine"})
    assert agent.port
    assert psutil.Process(agent.process.pid).environ()["LD_LIBRARY_PATH"] == f"/mine:{root}/usr/local/cuda/lib64"


def test_the_token_is_made_once_kept_private_and_can_be_shared(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        (token,) = set(pool.map(lambda _: load_token(), range(8)))
    assert [path.stat().st_mode & 0o777 for path in token_path().parent.iterdir()] == [0o600]
    token_path().write_text(f"{token}\r\n", encoding="utf-8-sig")
    assert load_token() == token
    token_path().write_text("\n")
    with pytest.raises(InputError, match="Delete it"):
        load_token()
    shutil.rmtree(token_path().parent)
    assert load_token() != token
    monkeypatch.setenv("TUNEFARM_TOKEN", "the team's\n")
    assert load_token() == "the team's"
