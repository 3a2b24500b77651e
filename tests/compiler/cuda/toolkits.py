import pytest


@pytest.fixture(autouse=True)
def _no_toolkits(monkeypatch):
    monkeypatch.setenv("TUNEFARM_CUDA_PATH", "")


@pytest.fixture
def with_wheels(monkeypatch, wheels):
    monkeypatch.setenv("TUNEFARM_CUDA_PATH", str(wheels))


@pytest.fixture
def with_cuda102(monkeypatch, cuda102, wheels):
    monkeypatch.setenv("TUNEFARM_CUDA_PATH", f"{cuda102}:{wheels}")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
