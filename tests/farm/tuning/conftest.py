from contextlib import ExitStack, closing

import pytest

from tests.farm.real import BuildersHere, RealLab
from tests.rig.farm import Rig
from tunefarm.compiler.variants.space import space_for
from tunefarm.farm.jobs import export
from tunefarm.store.database import Database


@pytest.fixture
def real_lab(tmp_path, monkeypatch, few_turns, quick_polls):
    """`real_lab(env)` starts it, with those variables for the agent."""
    monkeypatch.setattr(export, "LocalBuilders", BuildersHere)
    with ExitStack() as held:
        database, rig = held.enter_context(Database(tmp_path, "create")), held.enter_context(Rig(tmp_path / "rig"))
        yield lambda env=None: held.enter_context(closing(RealLab(database, rig, env)))
    space_for.cache_clear()
