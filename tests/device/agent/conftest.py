import platform
import socket
from contextlib import closing
from pathlib import Path

import pytest

from tests.conftest import TOOLS
from tests.device.agent.rig import TOKEN, Agent
from tunefarm.boards.agent_file import agent_source
from tunefarm.boards.session.keys import with_keys
from tunefarm.core.device import Cpu
from tunefarm.device.shared.settings import Settings
from tunefarm.target import runtime
from tunefarm.target.cross_compiler import cached_shared


@pytest.fixture(scope="session")
def agent_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("agent") / "agent.py"
    path.write_text(agent_source(with_keys(Settings(key="bench", cpu_only=True), TOKEN)))
    return path


@pytest.fixture
def gpu_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFARM_CUDA_PATH", "")
    path = tmp_path / "agent.py"
    path.write_text(agent_source(with_keys(Settings(key="gpu"), TOKEN)))
    return path


@pytest.fixture(scope="session")
def library():
    cpu = Cpu(f"{platform.machine()}-linux-gnu", "generic", 1, "2.27")
    return cached_shared(cpu, [Path(__file__).with_name("kernels.c")], ["-O2", "-w", f"-I{runtime.FOLDER}"])


@pytest.fixture
def free_port():
    def find():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            return probe.getsockname()[1]

    return find


@pytest.fixture
def start(agent_file, tmp_path):
    """Starts agents, under Python 3.6 where that is installed."""
    oldest = TOOLS / "python36" / "bin" / "python3.6"
    default = oldest if oldest.exists() else None
    started = []

    def start_agent(*flags, name=None, python=default, file=agent_file, **options):
        started.append(Agent(python, file, tmp_path / (name or f"board{len(started)}"), *flags, **options))
        return started[-1]

    yield start_agent
    for agent in started:
        agent.stop()


@pytest.fixture
def agent(start):
    return start()


@pytest.fixture
def client(agent):
    with closing(agent.client()) as opened:
        yield opened
