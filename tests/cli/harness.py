"""What the tests of the commands and of the daemon share."""

import json
import signal
import sys
from dataclasses import dataclass

import pytest

from tests.rig.processes import free_port
from tunefarm.cli.main import main
from tunefarm.core.model import ModelSpec
from tunefarm.core.settings import JobSettings
from tunefarm.farm.jobs.submit import create_job

NETWORK = """[net]
width=16
height=16
channels=3
[convolutional]
filters=18
size=3
pad=1
activation=leaky
[yolo]
mask=0,1,2
anchors=4,4,8,8,16,16
classes=1
num=3
"""
WEIGHTS = bytes([0, 0, 0, 0, 2, 0, 0, 0]) + bytes(12) + b"\0\0\0\x3e" * (18 + 18 * 3 * 9)


@dataclass
class Output:
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working directory with net.cfg, whose results folder is the default one."""
    (tmp_path / "net.cfg").write_text(NETWORK)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TUNEFARM_SERVER", raising=False)
    return tmp_path


@pytest.fixture
def run(here, capsys, monkeypatch):
    """The real command line, in this process, which saves a second a call."""

    def invoke(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tunefarm", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        output = Output(*capsys.readouterr())
        assert ended.value.code == status, output
        return output

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield invoke
    for number, handler in handlers.items():
        signal.signal(number, handler)


def queue_job(database, name="job", **settings):
    """Of net.cfg in the working directory. By default its tracker is a closed port, so it can only wait."""
    return create_job(
        database,
        ModelSpec("net.cfg"),
        JobSettings(**{"key": "k", "tracker": f"127.0.0.1:{free_port()}", **settings}),
        name,
    )
