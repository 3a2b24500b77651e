import pytest

from tests.rig import Rig


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path / "rig") as started:
        yield started


@pytest.fixture(scope="session")
def shared_rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig")) as started:
        yield started


@pytest.fixture(scope="session")
def tracker(shared_rig):
    """For tests that do it no harm. Each uses keys of its own."""
    return shared_rig.tracker()


@pytest.fixture(scope="session")
def bundles(tmp_path_factory):
    return tmp_path_factory.mktemp("bundles")
