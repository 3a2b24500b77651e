import pytest

from tests.ptx.gpu import InterpretedGpu


@pytest.fixture(scope="session")
def interpreted(cuda102, wheels):
    with InterpretedGpu() as gpu:
        yield gpu
