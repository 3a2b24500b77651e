import sysconfig
from pathlib import Path

import pytest

from tests.conftest import require


@pytest.fixture(autouse=True)
def _no_toolkits(monkeypatch):
    monkeypatch.setenv("TUNEFARM_CUDA_PATH", "")


@pytest.fixture(scope="session")
def wheels():
    """The folder that holds NVIDIA's wheels for CUDA 12."""
    folder = Path(sysconfig.get_path("purelib"))
    parts = ("cuda_nvcc/bin/ptxas", "cuda_nvrtc/include/nvrtc.h", "cuda_runtime/include/cuda.h")
    return require(all((folder / "nvidia" / part).exists() for part in parts) and folder, "NVIDIA's CUDA 12 wheels")


@pytest.fixture
def with_wheels(monkeypatch, wheels):
    monkeypatch.setenv("TUNEFARM_CUDA_PATH", str(wheels))


@pytest.fixture
def with_cuda102(monkeypatch, cuda102, wheels):
    monkeypatch.setenv("TUNEFARM_CUDA_PATH", f"{cuda102}:{wheels}")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
